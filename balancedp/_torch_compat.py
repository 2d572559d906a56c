"""This module holds every private name of torch that the package uses.

torch may move any of them in a release. `tests/test_torch_compat.py` checks what each one does,
and that no other module uses one.
"""

import contextlib
import functools
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from types import FrameType, MethodType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.utils import _python_dispatch
from torch.utils.data.dataloader import _BaseDataLoaderIter

F = TypeVar("F", bound=Callable[..., Any])
_thread = threading.local()

# Tensors

# Inside it a view is a tensor with a version counter of its own, and a write counts for none.
untracked = torch._C._AutoDispatchBelowADInplaceOrView
autocast_disabled = torch._C._DisableAutocast
subclasses_disabled = torch._C.DisableTorchFunctionSubclass  # their __torch_function__
has_storage = torch._C._has_storage  # False for sparse and batched tensors
flatten_dense = torch._C._nn.flatten_dense_tensors
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
CAST = torch.ops.aten._to_copy.default  # what autocast's casts reach the dispatcher as


def without_storage(
    kind: type[Tensor], like: Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> Any:
    """The result is of a subclass that serves every operation itself. Raw access to it raises."""
    tensor = Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=dtype or like.dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def version_of(tensor: Tensor) -> int:
    """The version counts a tensor's in-place writes, except those through `.data`."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def storage_id(tensor: Tensor) -> int:
    """The id is the same for tensors that share memory, and 0 for one with none of its own."""
    return tensor.untyped_storage()._cdata if has_storage(tensor) else 0


def shares_memory(tensor: Tensor) -> bool:
    """This is true if another tensor, such as a view, has the same storage."""
    # The tensor holds one reference, and the storage's Python object another.
    return has_storage(tensor) and torch._C._storage_Use_Count(storage_id(tensor)) > 2


def generator_id(generator: torch.Generator) -> int:
    """The id is the same for all Python objects that wrap one generator."""
    return generator._cdata  # type: ignore[attr-defined,no-any-return]


def current_stream_id(device: torch.device) -> int:
    """This costs a tenth of what `current_stream` does."""
    return torch._C._accelerator_getStream(device.index).stream_id


def raw_cuda_stream(ordinal: int) -> int:
    """The result is the driver's handle of the current stream."""
    return torch._C._cuda_getCurrentRawStream(ordinal)


# Autograd


def has_grad_hook(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def has_post_accumulate_hook(tensor: Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def give_lowest_priority(node: Any) -> None:
    """Autograd will run the node after any other that is ready on the same thread."""
    node._set_sequence_nr(0)


def give_highest_priority(node: Any) -> None:
    """Autograd will run the node as soon as it is ready."""
    node._set_sequence_nr(1 << 62)


def drop_failed_backward() -> None:
    """A backward pass that fails leaves its ready nodes, and their tensors, in the thread's queue.

    A pass of the lowest priority goes through them all.
    """
    with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
        root = torch.zeros((), device="cpu", requires_grad=True).clone()
        give_lowest_priority(root.grad_fn)
        root.backward()


def leaf_of(node: Any) -> Tensor | None:
    """The result is the leaf whose gradient the node accumulates, if it is such a node."""
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_pass_id() -> int:
    """Each backward pass has its own id, also one inside another."""
    return torch._C._current_graph_task_id()


def is_partial_backward() -> bool:
    """This is true in `autograd.grad`, and in a `backward` that names its inputs."""
    return not torch.autograd._is_checkpoint_valid()


def will_reach(node: Any) -> bool:
    """This is true if the running backward pass needs the gradient of the node's results."""
    return torch._C._will_engine_execute_node(node)


def node_age(node: Any) -> int:
    """A thread's later nodes have higher numbers."""
    return node._sequence_nr()  # type: ignore[no-any-return]


def after_backward(callback: Callable[[], None]) -> None:
    """The backward pass that is running calls `callback` as it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The result is the innermost pair of `saved_tensors_hooks`, if any are in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def in_checkpoint() -> bool:
    """This is true under torch.utils.checkpoint, which will run the code again in backward."""
    if torch.is_inference_mode_enabled():
        return False
    hooks = saved_tensor_hooks()
    if hooks is not None and "checkpoint" in getattr(hooks[0], "__module__", ""):
        return True
    return not torch._C._is_fwd_grad_enabled()  # as in the reentrant kind's forward


def is_reentrant_checkpoint(node: Any) -> bool:
    return "CheckpointFunction" in node.name()


def profiler_label(name: str) -> contextlib.AbstractContextManager[Any]:
    """The label is made only while a profiler runs, since making one is itself an operation."""
    running = torch.autograd.profiler._is_profiler_enabled
    return torch.profiler.record_function(name) if running else contextlib.nullcontext()


# The dispatcher

DispatchMode = _python_dispatch.TorchDispatchMode


def dispatch_modes() -> list[Any]:
    return _python_dispatch._get_current_dispatch_mode_stack()


def innermost_function_mode() -> Any:
    return torch.overrides._get_current_function_mode()


def is_intercepted() -> bool:
    """This is true while a tracer, transform or mode needs to see each operation."""
    return is_transformed() or torch._C._len_torch_dispatch_stack() > 0


def is_transformed() -> bool:
    """This is true under a tracer or a transform, which cannot follow every custom function."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or dual_level() >= 0
    )


def parametrization_caches() -> int:
    """This counts the open `parametrize.cached()` contexts, whose one cache all threads share."""
    return parametrize._cache_enabled


def dual_level() -> int:
    """All threads share this level of forward-mode AD. It is -1 outside any."""
    return forward_ad._current_level


def schema_of(operation: Any) -> torch.FunctionSchema | None:
    """A higher-order operator has no schema."""
    return operation._schema if isinstance(operation, torch._ops.OpOverload) else None


def fake_tensor_mode() -> Any:
    """The mode's tensors have shapes and no memory."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


# Modules

BatchNormBase = _BatchNorm
TABLES = ("_parameters", "_buffers", "_modules")
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
HOOK_TABLES = (
    *FORWARD_HOOKS,
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_hooks",
    "_backward_pre_hooks",
)
IS_REPLICA = "_is_replica"  # an attribute that nn.DataParallel sets, and some modules read
RNN_PARAMS = "_flat_weights"  # an RNN's list of its own parameters


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The result is the module's own table, so writing to it bypasses `__setattr__`."""
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def replicate_scripted(module: nn.Module) -> nn.Module:
    """The copy of a TorchScript module has its code, and waits for tensors and children."""
    return module._replicate_for_data_parallel()  # type: ignore[no-any-return]


def add_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> tuple[dict[Any, Any], int]:
    """The hook takes keywords too, and goes when the returned key leaves the returned table.

    The key is always the same, so that torch.compile's guards hold from replica to replica.
    """
    module._forward_pre_hooks[-1], module._forward_pre_hooks_with_kwargs[-1] = hook, True
    return module._forward_pre_hooks, -1


def check_batch_norm_input(layer: Any, input: Tensor) -> None:
    layer._check_input_dim(input)


def legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    """The result is the `reduction` that a loss's deprecated arguments stand for."""
    return torch.nn._reduction.legacy_get_string(size_average, reduce)


def module_versions(state_dict: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """A state dict notes the version of each module's format, by the module's path."""
    return getattr(state_dict, "_metadata", None)


def with_module_versions(
    state_dict: Mapping[str, Any], versions: Mapping[str, Any]
) -> Mapping[str, Any]:
    copy = OrderedDict(state_dict)
    copy._metadata = versions  # type: ignore[attr-defined]
    return copy


class HookedModule(nn.Module):
    """This base class turns the private methods that a wrapper must override into hooks."""

    def _after_conversion(self) -> None:
        """This hook runs after `to`, `half`, `cuda` and the like."""

    def _before_loading(self, state_dict: dict[str, Any], prefix: str) -> None:
        """This hook may edit torch's copy of a state dict. It also runs in a child module."""

    def _call_uncompiled(self, /, *args: Any, **kwargs: Any) -> Any:
        """This calls the module with its hooks, past whatever `compile()` put around it."""
        return self._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._after_conversion()
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        self._before_loading(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


# The compiler


def uncompiled(value: Any) -> Any | None:
    """The result is what `value` wraps, if torch.compile made it."""
    attributes = getattr(value, "__dict__", {}) if callable(value) else {}
    # functools.wraps hands these attributes on to other decorators, but the id tells them apart.
    is_own = attributes.get("_torchdynamo_wrapper_id", id(value)) == id(value)
    if not is_own or "get_compiler_config" not in attributes:
        return None
    return attributes.get("_torchdynamo_orig_callable")


def prepare_compiler_for_threads() -> None:
    """This must run on a lasting thread before one that may end compiles anything.

    With no GPU, torch 2.11 keeps a process-wide device guard in the first thread that makes fake
    tensors, and any compilation after that thread has ended crashes.
    """
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    if dynamo is not None and any(list(dynamo.cached_backends.values())):
        _enter_fake_mode_once()


@functools.cache
def _enter_fake_mode_once() -> None:
    with torch._subclasses.fake_tensor.FakeTensorMode():
        pass


def in_compiled_function() -> bool:
    """This is true under a function that torch.compile has wrapped, even if it runs eagerly."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame is not None


def compiler_around() -> Any | None:
    """The result is the decorator of the innermost `torch.compile` that this thread is under."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    frame: FrameType | None = sys._getframe() if dynamo else None
    while frame is not None and (caller := frame.f_back) is not None:
        if frame.f_globals is vars(dynamo):
            if frame.f_code.co_name == "compile_wrapper":
                return frame.f_locals["self"]
            is_ours = caller.f_globals is vars(torch._compile)  # from never_compiled
            if frame.f_code.co_name == "_fn" and not is_ours:  # torch.compiler.disable
                return None
        frame = caller
    return None


def compiled_call(module: nn.Module, compiler: Any) -> Any:
    """The result is what `module.compile()` would make."""
    # torch 2.11 starts no graph in its own layers, such as a Sequential, without a frame around.
    return compiler(torch._dynamo.external_utils.wrap_inline(module._call_impl))


@contextlib.contextmanager
def called_as(module: nn.Module, call: Any) -> Iterator[None]:
    """In this context a `compiled_call` serves the module, unless that is compiled already."""
    attributes = vars(module)
    if attributes.get("_compiled_call_impl") or "dynamo_ctx" in attributes:
        yield
        return
    attributes["_compiled_call_impl"] = call
    try:
        yield
    finally:
        del attributes["_compiled_call_impl"]


def compiled_with_its_module(method: F) -> F:
    """`torch.compile(module).method` then runs under that compiler, as a call of it would."""
    return cast(F, _CompiledWithItsModule(method))


class _CompiledWithItsModule:
    """This descriptor sees whether it is read through the module that torch.compile returns."""

    def __init__(self, method: Any) -> None:
        self._method = method

    @torch._compile._disable_dynamo
    def __get__(self, module: Any, kind: type | None = None) -> Any:
        if module is None:
            return self._method
        bound, frame = MethodType(self._method, module), sys._getframe().f_back
        while frame is not None and frame.f_code.co_name in ("inner", "_fn"):
            frame = frame.f_back
        if frame is None or frame.f_code.co_qualname != "OptimizedModule.__getattr__":
            return bound
        return frame.f_locals["self"].dynamo_ctx(bound)


def never_compiled(function: F) -> F:
    """This does what `torch.compiler.disable` does, without importing the compiler at once."""
    return cast(F, torch._compile._disable_dynamo(function))


def dict_versions(dicts: Sequence[dict[Any, Any]]) -> list[int]:
    """A version follows every edit, except, from Python 3.12 on, an empty dict's `update`."""
    return list(map(torch._C._dynamo.guards.dict_version, dicts))


def compiled_only_inline(function: F) -> F:
    """The compiler follows `function` from compiled code, but never starts a graph in it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


def constant_when_compiled(function: F) -> F:
    """This is `torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@functools.cache
def let_modes_see_cross_entropy() -> None:
    """The compiler has a shortcut for a `CrossEntropyLoss` made in forward, which skips modes.

    From now on it takes that shortcut only while no mode is active.
    """
    from torch._dynamo import variables

    classes: Any = variables.UserDefinedClassVariable
    shortcut = classes._call_cross_entropy_loss

    def construct(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if not tx.symbolic_torch_function_state.in_torch_function_mode():
            return shortcut(self, tx, args, kwargs)
        function = variables.UserFunctionVariable(cast(Any, _cross_entropy_loss))
        return tx.inline_user_function_return(function, args, kwargs)

    classes._call_cross_entropy_loss = construct


def _cross_entropy_loss(*args: Any, **kwargs: Any) -> Callable[[Tensor, Tensor], Tensor]:
    def loss(input: Tensor, target: Tensor) -> Tensor:
        return nn.functional.cross_entropy(input, target, *args, **kwargs)

    return loss


def compiler_stance() -> str | None:
    """The stance is None until something has imported the compiler."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return None if dynamo is None else dynamo._stance.stance


def recompile_limit_times(factor: int) -> contextlib.AbstractContextManager[Any]:
    config = torch._dynamo.config
    patch: contextlib.AbstractContextManager[Any] = config.patch(
        recompile_limit=config.recompile_limit * factor
    )
    return patch


# DistributedDataParallel


class HookedDDP(HookedModule, DistributedDataParallel):
    """This DDP hands the call of its module, and its broadcast of buffers, to a subclass."""

    def _call_module(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, nested: bool) -> Any:
        """This hook takes the place of `self.module(*args, **kwargs)`."""
        raise NotImplementedError

    def _around_buffer_broadcast(self) -> contextlib.AbstractContextManager[Any]:
        raise NotImplementedError

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        calls = getattr(_thread, "module_calls", 0)
        output = super().forward(*args, **kwargs)  # type: ignore[no-untyped-call]
        if getattr(_thread, "module_calls", 0) == calls:
            raise RuntimeError(
                f"DistributedDataParallel in torch {torch.__version__} ran the module without "
                "calling _run_ddp_forward, so the ranks' gradients would not be weighted. Upgrade "
                "balancedp, or install an earlier torch."
            )
        return output

    def _is_nested(self) -> bool:
        """This is true inside the module of another wrapper of this class."""
        return isinstance(DistributedDataParallel._active_ddp_module, HookedDDP)

    def _run_ddp_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        nested, outer = self._is_nested(), DistributedDataParallel._active_ddp_module
        _thread.module_calls = getattr(_thread, "module_calls", 0) + 1
        try:
            with self._inside_ddp_forward():
                return self._call_module(args, kwargs, nested=nested)
        finally:
            DistributedDataParallel._active_ddp_module = outer  # torch 2.11 leaves None

    def _sync_buffers(self) -> None:
        with self._around_buffer_broadcast():
            super()._sync_buffers()  # type: ignore[no-untyped-call]


def reduced_params(ddp: DistributedDataParallel) -> tuple[list[Tensor], list[bool]]:
    """The result has the parameters in DDP's buckets, and whether each gradient is sparse."""
    params, sparse = ddp._build_params_for_reducer()
    return params, sparse


def delayed_params(ddp: DistributedDataParallel) -> Sequence[Tensor]:
    """These are the parameters in `delay_all_reduce_named_params`."""
    return ddp._delay_all_reduce_params


def delays_every_param(ddp: DistributedDataParallel) -> bool:
    return ddp._delay_all_reduce_all_params


def python_reducer_setting(ddp: DistributedDataParallel) -> str | None:
    """The result quotes the setting that replaced DDP's reducer, if one did."""
    if not ddp._use_python_reducer:
        return None
    return f"torch._dynamo.config.optimize_ddp is {torch._dynamo.config.optimize_ddp!r}"


def reset_reducer(ddp: DistributedDataParallel) -> None:
    """DDP forgets a backward pass that did not finish."""
    ddp.reducer._reset_state()


def timeout_of(group: Any, device: torch.device) -> timedelta:
    """The result is the timeout of the process group's collectives on `device`."""
    served = [each for each in group._device_types if each.type == device.type]
    timeout: timedelta = group._get_backend((served or group._device_types)[0]).options._timeout
    return timeout


def gloo_group(
    store: Any, rank: int, size: int, timeout: timedelta, address: Mapping[str, str]
) -> Any:
    """It listens at `address`, which has a "hostname" or an "interface", or else at the default."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    if not address:
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(**address)], timeout
    return gloo(store, rank, size, options)


# DataLoader


def put_loader_in_order(frames: Iterator[FrameType]) -> bool:
    """The DataLoader that is asking will keep its batches in order. True means that it did not."""
    for frame in frames:
        if frame.f_code is _BaseDataLoaderIter._next_index.__code__:
            loader = frame.f_locals["self"]
            was_in_order, loader._in_order = getattr(loader, "_in_order", True), True
            return not was_in_order
    return False


def loader_activity(frames: Iterator[FrameType]) -> tuple[bool, bool]:
    """The stack shows whether a DataLoader is asking, and whether it is filling its queue."""
    asking = False
    for frame in frames:
        if asking and frame.f_code.co_name == "_reset":
            return True, True
        asking |= frame.f_code is _BaseDataLoaderIter._next_index.__code__
    return asking, False
