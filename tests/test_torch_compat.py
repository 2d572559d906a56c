"""Each private name of torch still does what the package relies on, and only one module has any."""

import ast
import datetime
import functools
import inspect
import os
import re
import subprocess
import sys
import traceback
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from balancedp import BalancedDistributedDataParallel
from balancedp import _torch_compat as compat

PACKAGE = Path(compat.__file__).parent
TIMEOUT = datetime.timedelta(seconds=77)
# Underscored names that are not torch's: the standard library's, NVML's and the frameworks'.
OTHERS = {"_make", "_fields", "_replace", "_exit", "_id", "_n_gpu", "_accelerator_connector"}
OTHERS |= {"_redirection_through_forward", "_ddp_kwargs", "_profiled_", "_hf_hook"}
OTHERS |= {"_forward_before_redirection", "_full_eval", "_keep_in_fp32_modules", "_MAPPING_NAMES"}
OTHERS |= {"_dataloaders", "_schedulers", "_non_blocking", "_is_accelerate_prepared"}
OTHERS |= {"_prepare_inputs", "_metrics", "_original_forward", "_dataset"}
SUFFIXES = {"_like", "_orig", "_v"}  # of operations, and of parameters that torch documents


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def names_in(node):
    match node:
        case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return [name]
        case ast.Import(names=aliases):
            return [part for alias in aliases for part in alias.name.split(".")]
        case ast.ImportFrom(module=str(module), names=aliases) if module.startswith("torch"):
            return [*module.split("."), *(alias.name for alias in aliases)]
    return []


def defined_in(node):
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.Attribute(attr=name, ctx=ast.Store()) | ast.Name(id=name, ctx=ast.Store()):
            return [name]
        case ast.keyword(arg=str(name)):
            return [name]
    return []


def test_no_other_module_uses_a_private_name_of_torch():
    nodes = {path: list(ast.walk(ast.parse(path.read_text()))) for path in PACKAGE.rglob("*.py")}
    hooks = {n for node in nodes.pop(Path(compat.__file__)) for n in defined_in(node)}
    ours = hooks | {n for own in nodes.values() for node in own for n in defined_in(node)}
    torchs = {*dir(nn.Module()), *dir(torch.Tensor), *dir(DistributedDataParallel)}
    allowed = ours - torchs | OTHERS | SUFFIXES
    found = [
        f"{path.relative_to(PACKAGE)}:{node.lineno} {name}"
        for path, own in nodes.items()
        for node in own
        for name in (defined_in(node) if isinstance(node, ast.FunctionDef) else names_in(node))
        if is_private(name) and name not in allowed
    ]
    assert not found


def test_every_name_in_the_module_has_a_test_here():
    names = [name for node in ast.parse(inspect.getsource(compat)).body for name in top_level(node)]
    tested = set(re.findall(r"compat\.(\w+)", Path(__file__).read_text()))
    assert len(names) > 40
    assert not [name for name in names if name[0] != "_" and name not in {*tested, "F"}]


def top_level(node):
    return defined_in(node.targets[0] if isinstance(node, ast.Assign) else node)


def test_versions_views_and_storages():
    tensor = torch.zeros(4)
    view = tensor[1:]
    view.add_(1)
    assert compat.version_of(tensor) == 1
    assert compat.is_view(view) and not compat.is_view(tensor)
    assert compat.storage_id(view) == compat.storage_id(tensor) != compat.storage_id(tensor + 1)
    assert compat.has_storage(tensor) and not compat.has_storage(tensor.to_sparse())
    assert compat.storage_id(tensor.to_sparse()) == 0
    assert compat.shares_memory(tensor) and not compat.shares_memory(tensor + 1)


def test_untracked_views_and_writes():
    tensor = torch.zeros(4)
    with compat.untracked():
        view = tensor.as_strided((2,), (1,))
        tensor.add_(1)
    view.add_(1)
    assert compat.version_of(tensor) == 0 and tensor.tolist() == [2, 2, 1, 1]


def test_a_subclass_can_be_bypassed():
    tensor = torch.zeros(2).as_subclass(type("Marked", (torch.Tensor,), {}))
    with compat.subclasses_disabled():
        assert type(tensor + 1) is torch.Tensor
    assert type(tensor + 1) is type(tensor)


def test_autocast_can_be_disabled():
    square = torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16), compat.autocast_disabled():
        assert (square @ square).dtype == torch.float32


def test_operations_on_lists():
    tensors = [torch.zeros(1, 2), torch.zeros(1)]
    compat.foreach_copy_(tensors, [torch.ones(1, 2), torch.full((1,), 3.0)])
    compat.foreach_add_(tensors, 1)
    compat.foreach_add_(tensors, tensors)
    compat.foreach_lerp_(tensors, [torch.zeros(1, 2), torch.zeros(1)], [0.5, 0.25])
    compat.foreach_mul_(tensors, torch.tensor(2.0, dtype=torch.float64))
    assert compat.flatten_dense(tensors).tolist() == [4, 4, 12]


def test_an_operation_shows_its_schema_and_its_generator_to_a_mode():
    generator, seen = torch.Generator(), []

    class Mode(compat.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((compat.schema_of(func).name, compat.generator_id(kwargs["generator"])))
            return func(*args, **kwargs)

    with Mode() as mode:
        assert compat.dispatch_modes() == [mode] and compat.is_intercepted()
        assert not compat.is_transformed()
        torch.rand(1, generator=generator)
    assert seen == [("aten::rand", compat.generator_id(generator))]
    assert compat.generator_id(torch.Generator()) != compat.generator_id(generator)
    assert compat.schema_of(torch.ops.higher_order.cond) is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_and_transforms_are_noticed():
    seen = []

    def note(x):
        assert compat.is_transformed() == compat.is_intercepted()
        seen.append(compat.is_intercepted())
        return x + 1

    note(torch.ones(2))
    torch.vmap(note)(torch.ones(2))
    torch.jit.trace(note, torch.ones(2), check_trace=False)
    with forward_ad.dual_level():
        note(torch.ones(2))
    assert seen == [False, True, True, True]


def test_open_caches_of_parametrizations_are_counted():
    with nn.utils.parametrize.cached():
        assert compat.parametrization_caches() == 1
    assert compat.parametrization_caches() == 0


def test_jvp_opens_a_dual_level():
    seen = [compat.dual_level()]
    torch.func.jvp(
        lambda x: seen.append(compat.dual_level()) or x, (torch.ones(1),), (torch.ones(1),)
    )
    assert seen == [-1, 0]


def test_what_a_failed_backward_pass_leaves_can_be_dropped():
    leaf = torch.ones(3, requires_grad=True)
    saved = leaf * 2
    waiting, failing = saved.sin(), leaf.cos()
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (waiting + failing).sum().backward()
    storage = weakref.ref(saved.untyped_storage())
    del saved, waiting
    compat.drop_failed_backward()
    assert storage() is None


def test_fake_tensors_have_no_memory():
    mode = compat.fake_tensor_mode()
    fake, real = mode.from_tensor(torch.ones(1)), torch.ones(1)
    with mode:
        assert (fake.expand(1 << 50) + real).untyped_storage().nbytes() == 4 << 50


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_a_cuda_build_has_the_raw_stream():
    assert callable(torch._C._cuda_getCurrentRawStream)


@pytest.mark.gpu
def test_the_raw_stream_is_the_current_one():
    with torch.cuda.stream(stream := torch.cuda.Stream(0)):
        assert compat.raw_cuda_stream(0) == stream.cuda_stream


def test_hooks_on_a_tensor_are_seen():
    first, second = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    first.register_hook(print)
    second.register_post_accumulate_grad_hook(print)
    assert [compat.has_grad_hook(each) for each in (first, second)] == [True, False]
    assert [compat.has_post_accumulate_hook(each) for each in (first, second)] == [False, True]


def test_a_node_can_be_made_to_run_last():
    leaf, order = torch.ones(1, requires_grad=True), []
    leaf.sin()  # the first node of a thread has the lowest priority already
    early, late = leaf.sin(), leaf.cos()
    for name, tensor in {"early": early, "late": late}.items():
        tensor.grad_fn.register_prehook(lambda _, name=name: order.append(name))
    compat.give_lowest_priority(late.grad_fn)
    (early + late).backward()
    assert order == ["early", "late"]


def test_a_leaf_is_found_from_its_node():
    leaf = torch.ones(1, requires_grad=True)
    node = leaf.sin().grad_fn
    assert compat.leaf_of(node) is None and compat.leaf_of(node.next_functions[0][0]) is leaf


def test_backward_is_noticed_and_takes_a_callback():
    leaf, seen = torch.ones(1, requires_grad=True), []

    def hook(_):
        compat.after_backward(lambda: seen.append(leaf.grad.item()))
        seen.append(compat.in_backward())

    leaf.register_hook(hook)
    (3 * leaf).backward()
    assert seen == [True, 3] and not compat.in_backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_noticed(reentrant):
    seen = []

    def body(x):
        seen.append(compat.in_checkpoint())
        return x.sin()

    leaf = torch.ones(1, requires_grad=True)
    result = checkpoint(body, leaf, use_reentrant=reentrant)
    body(leaf)
    assert seen == [True, False]
    assert compat.is_reentrant_checkpoint(result.grad_fn) == reentrant


def test_saved_tensor_hooks_are_seen():
    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert tuple(compat.saved_tensor_hooks()) == (abs, repr)
    assert compat.saved_tensor_hooks() is None


def test_a_label_reaches_a_running_profiler():
    assert not isinstance(compat.profiler_label("idle"), torch.profiler.record_function)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities) as run, compat.profiler_label("seen"):
        pass
    assert "seen" in [event.name for event in run.events()]


def test_a_modules_tables():
    layer = nn.BatchNorm1d(2)
    layer.child = nn.Tanh()
    tables = compat.parameters_of(layer), compat.buffers_of(layer), compat.children_of(layer)
    assert [next(iter(table)) for table in tables] == ["weight", "running_mean", "child"]
    assert all(vars(layer)[name] is t for name, t in zip(compat.TABLES, tables, strict=True))


def test_the_hook_tables_are_all_that_a_call_reads():
    layer = nn.Tanh()
    layer.register_forward_pre_hook(print, with_kwargs=True)
    layer.register_forward_hook(print, with_kwargs=True, always_call=True)
    layer.register_full_backward_pre_hook(print)
    layer.register_full_backward_hook(print)
    filled = {
        name: table for name, table in vars(layer).items() if isinstance(table, dict) and table
    }
    assert filled.keys() == set(compat.HOOK_TABLES)
    assert [list(filled[name].values()) for name in compat.FORWARD_HOOKS] == [[print]] * 2


def test_a_pre_hook_gets_keywords_until_it_is_removed():
    layer, seen = nn.Tanh(), []
    table, key = compat.add_pre_hook(layer, lambda _, args, kwargs: seen.append(list(kwargs)))
    layer(input=torch.ones(1))
    del table[key]
    layer(input=torch.ones(1))
    assert seen == [["input"]]


def test_torch_marks_its_replicas_and_lists_an_rnns_parameters():
    rnn = nn.GRU(2, 2)
    assert vars(rnn._replicate_for_data_parallel())[compat.IS_REPLICA] is True
    assert list(map(id, vars(rnn)[compat.RNN_PARAMS])) == list(map(id, rnn.parameters()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_module_can_be_replicated():
    original = torch.jit.script(nn.Linear(1, 1))
    replica = compat.replicate_scripted(original)
    replica.weight, replica.bias = torch.full((1, 1), 2.0), torch.ones(1)
    assert replica(torch.ones(1)).item() == 3 != original(torch.ones(1)).item()


def test_every_batch_norm_has_one_base_class_that_checks_its_input():
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.LazyBatchNorm2d
    assert all(issubclass(kind, compat.BatchNormBase) for kind in kinds)
    assert not issubclass(nn.InstanceNorm2d, compat.BatchNormBase)
    with pytest.raises(ValueError, match="expected 4D input"):
        compat.check_batch_norm_input(nn.BatchNorm2d(2), torch.ones(2, 2))


@pytest.mark.filterwarnings("ignore:size_average")
def test_a_losss_deprecated_arguments():
    pairs = (True, None), (False, None), (None, False)
    assert [compat.legacy_reduction(*pair) for pair in pairs] == ["mean", "sum", "none"]


def test_a_state_dicts_versions_decide_how_it_loads():
    layer = nn.BatchNorm1d(2)
    state = layer.state_dict()
    assert compat.module_versions(state)[""]["version"] == 2
    del state["num_batches_tracked"]
    layer.load_state_dict(compat.with_module_versions(state, {"": {"version": 1}}))
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        layer.load_state_dict(compat.with_module_versions(state, {"": {"version": 2}}))


def test_torch_reaches_a_hooked_modules_hooks():
    seen = []

    class Hooked(compat.HookedModule):
        def forward(self):
            seen.append("forward")

        def _after_conversion(self):
            seen.append("converted")

        def _before_loading(self, state_dict, prefix):
            seen.append(state_dict.pop(f"{prefix}extra"))

    parent = nn.Sequential(Hooked())
    parent.double().load_state_dict({"0.extra": "loaded"})
    parent[0].register_forward_pre_hook(lambda *_: seen.append("hook"))
    parent[0].compile(backend=lambda *_: pytest.fail("it was compiled"))
    parent[0]._call_uncompiled()
    assert seen == ["converted", "loaded", "hook", "forward"]


def test_compiled_functions_are_told_from_their_wrappers():
    def function():
        pass

    compiled = torch.compile(function, backend="eager")
    assert compat.uncompiled(compiled) is function
    assert compat.uncompiled(functools.wraps(compiled)(lambda: None)) is None
    assert compat.uncompiled(function) is None


AFTER_A_THREAD_HAS_COMPILED = """
import threading, torch
from balancedp import _torch_compat as compat

entered = compat._enter_fake_mode_once.cache_info
torch.compiler.disable(abs)
compat.prepare_compiler_for_threads()
assert entered().misses == 0
for function in (lambda x: x + 1, lambda x: x * 2, lambda x: x - 3):
    compiled = torch.compile(function, backend="eager")
    compat.prepare_compiler_for_threads()
    thread = threading.Thread(target=compiled, args=[torch.ones(1)])
    thread.start()
    thread.join()
assert entered().misses == 1
"""


def test_compiling_outlives_the_first_thread_that_did_it():
    subprocess.run([sys.executable, "-c", AFTER_A_THREAD_HAS_COMPILED], check=True)


def test_a_function_can_be_hidden_from_the_compiler():
    hidden = compat.never_compiled(lambda: torch.compiler.is_compiling())

    def function(x):
        return x + torch.compiler.is_compiling(), hidden()

    assert torch.compile(function, backend="eager")(torch.zeros(1)) == (1, False)


def test_a_function_can_be_a_constant_to_the_compiler():
    @compat.constant_when_compiled
    def name_of(function):
        return function.__name__.strip("_")

    def function(x):
        return x + len(name_of(torch.Tensor.__add__))

    assert torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(1)) == 3


def test_a_function_can_be_compiled_only_as_a_part_of_others():
    @compat.compiled_only_inline
    def inner(x):
        return x + torch.compiler.is_compiling()

    assert torch.compile(lambda x: inner(x), backend="eager")(torch.zeros(1)) == 1
    unfollowed = torch.compiler.disable(lambda x: inner(x), recursive=False)
    assert torch.compile(lambda x: unfollowed(x), backend="eager")(torch.zeros(1)) == 0


def test_a_mode_sees_a_cross_entropy_loss_that_compiled_code_makes():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return 2 * result if func is torch.nn.functional.cross_entropy else result

    def function(x, y):
        return nn.CrossEntropyLoss(None, ignore_index=1, reduction="sum")(x, y)

    compat.let_modes_see_cross_entropy()
    x, y, compiled = (
        torch.randn(4, 3),
        torch.arange(4) % 3,
        torch.compile(function, backend="aot_eager"),
    )
    torch.testing.assert_close(compiled(x, y), function(x, y))
    with Doubling():
        doubled = compiled(x, y)
    torch.testing.assert_close(doubled, 2 * function(x, y))


def test_the_compilers_stance_and_limit():
    with torch.compiler.set_stance("force_eager"):
        assert compat.compiler_stance() == "force_eager"
    assert compat.compiler_stance() == "default"
    usual = torch.compiler.config.recompile_limit
    with compat.recompile_limit_times(3):
        assert torch.compiler.config.recompile_limit == 3 * usual


@pytest.fixture
def one_rank():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group(
            "gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=TIMEOUT
        )
        yield
        dist.destroy_process_group()


def test_ddp_reaches_its_subclasss_hooks(one_rank):
    seen = []

    class Hooked(compat.HookedDDP):
        def _call_module(self, args, kwargs, *, nested):
            seen.append(nested)
            return self.module(*args, **kwargs)

        def _around_buffer_broadcast(self):
            seen.append("broadcast")
            return torch.no_grad()

    outer = Hooked(
        nn.Sequential(Hooked(nn.Linear(2, 2)), Hooked(nn.Linear(2, 2)), nn.BatchNorm1d(2))
    )
    outer(torch.rand(3, 2))
    assert seen == ["broadcast", False, True, True] and not outer._is_nested()


def test_a_ddp_that_bypasses_the_hook_raises_before_any_gradient(one_rank, monkeypatch):
    model = BalancedDistributedDataParallel(nn.Linear(2, 2))
    model(torch.rand(3, 2)).sum().backward()
    monkeypatch.setattr(DistributedDataParallel, "forward", lambda self, x: self.module(x))
    with pytest.raises(RuntimeError, match="would not be weighted"):
        model(torch.rand(3, 2))


def test_which_parameters_ddp_reduces(one_rank):
    net = nn.Sequential(nn.Embedding(2, 2, sparse=True), nn.Linear(2, 2))
    late = {"delay_all_reduce_named_params": [("1.bias", net[1].bias)]}
    ddp = DistributedDataParallel(net, **late, param_to_hook_all_reduce=net[1].bias)
    params, sparse = compat.reduced_params(ddp)
    assert list(map(id, params)) == [id(net[0].weight), id(net[1].weight)]
    assert sparse == [True, False]
    assert list(map(id, compat.delayed_params(ddp))) == [id(net[1].bias)]
    assert not compat.delays_every_param(ddp) and compat.python_reducer_setting(ddp) is None


def test_ddps_other_reducers_are_noticed(one_rank):
    net = nn.Sequential(nn.Linear(2, 2))
    net[0].weight.requires_grad_(False)
    late = {"delay_all_reduce_named_params": [("0.bias", net[0].bias)]}
    ddp = DistributedDataParallel(net, **late, param_to_hook_all_reduce=net[0].bias)
    assert compat.delays_every_param(ddp)
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        ddp = DistributedDataParallel(nn.Linear(2, 2))
        assert "python_reducer" in compat.python_reducer_setting(ddp)


def test_ddp_can_forget_a_backward_pass(one_rank):
    ddp, x = DistributedDataParallel(nn.Linear(2, 2)), torch.ones(1, 2)
    ddp(x)
    ddp.module.bias.sum().backward()  # the weight gets no gradient
    with pytest.raises(RuntimeError, match="finished reduction"):
        ddp(x)
    compat.reset_reducer(ddp)
    ddp(x).sum().backward()


def test_a_groups_timeout(one_rank):
    assert compat.timeout_of(dist.group.WORLD, torch.device("cpu")) == TIMEOUT


@pytest.mark.parametrize(("workers", "ahead"), [(0, 0), (1, 2)])
def test_a_sampler_can_tell_when_a_loader_prefetches(workers, ahead):
    seen = []

    def batches():
        for index in range(4):
            stack = traceback.walk_stack(sys._getframe())
            seen.append(compat.loader_activity(frame for frame, _ in stack))
            yield [index]

    list(DataLoader(range(4), batch_sampler=batches(), num_workers=workers))
    list(batches())
    assert seen == [(True, True)] * ahead + [(True, False)] * (4 - ahead) + [(False, False)] * 4


def test_a_tensor_without_storage_is_cast_through_the_dispatcher():
    seen = []

    class Hollow(torch.Tensor):
        __torch_function__ = nn.Parameter.__torch_function__

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return torch.ones(3, 2, dtype=kwargs["dtype"])

    weight = compat.without_storage(Hollow, torch.empty(2, 3).T, torch.device("cpu"))
    assert (weight.shape, weight.stride()) == ((3, 2), (1, 3))
    with torch.autocast("cpu"):
        assert torch.mm(torch.ones(1, 3), weight).tolist() == [[3, 3]]
    assert seen == [compat.CAST]
    with pytest.raises(RuntimeError):
        weight.data_ptr()


def test_a_node_of_the_highest_priority_runs_first():
    order = []
    early, late = (torch.ones(1, requires_grad=True) * 2 for _ in range(2))
    early.register_hook(lambda _: order.append("early"))
    late.register_hook(lambda _: order.append("late"))
    compat.give_highest_priority(early.grad_fn)
    (early + late).backward()
    assert order == ["early", "late"]


def test_a_backward_pass_inside_another_has_its_own_id():
    ids = []

    def note(_):
        ids.append(compat.backward_pass_id())

    def inner(x):
        result = x * 2
        if result.requires_grad:
            result.register_hook(note)
        return result

    x = torch.ones(1, requires_grad=True)
    middle = x * 2
    middle.register_hook(note)
    result = checkpoint(inner, middle, use_reentrant=True)
    result.register_hook(note)
    result.backward()
    assert ids[0] == ids[2] != ids[1]


def test_the_current_streams_id():
    device = torch.device("sim", 1)
    with torch.Stream(device) as stream:
        assert compat.current_stream_id(device) == stream.stream_id
    assert compat.current_stream_id(device) != stream.stream_id


def test_a_compiled_function_is_seen_while_it_runs_eagerly():
    with torch.compiler.set_stance("force_eager"):
        assert torch.compile(lambda: compat.in_compiled_function())()
    assert not compat.in_compiled_function()


def test_a_pass_that_names_its_inputs_is_told_from_a_whole_one():
    leaf, seen = torch.ones(1, requires_grad=True), []
    first = leaf * 2
    second = first * 3
    last = second * 4
    assert compat.node_age(first.grad_fn) < compat.node_age(second.grad_fn)
    nodes = first.grad_fn, second.grad_fn
    last.register_hook(
        lambda _: seen.append([compat.is_partial_backward(), *map(compat.will_reach, nodes)])
    )
    torch.autograd.grad(last, second, retain_graph=True)
    last.backward()
    assert seen == [[True, False, True], [False, True, True]]


def test_the_compiler_around_a_call_can_be_applied_to_a_module():
    graphs = []

    class Outer(nn.Module):
        @compat.compiled_with_its_module
        @compat.never_compiled
        def compiler(self):
            return compat.compiler_around()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    class Inner(nn.Module):
        def forward(self, x):
            return x + 1

    outer, inner = Outer(), Inner()
    assert outer.compiler() is None
    assert (
        torch.compile(lambda: torch.compiler.disable(outer.compiler)(), backend="eager")() is None
    )
    compiler = torch.compile(outer, backend=backend).compiler()
    inner(torch.ones(1))
    assert not graphs
    with compat.called_as(inner, compat.compiled_call(inner, compiler)):
        inner(torch.ones(1))
    assert len(graphs) == 1 and vars(inner).keys() == vars(Inner()).keys()


@pytest.mark.parametrize("address", [{}, {"hostname": "127.0.0.1"}, {"interface": "lo"}])
def test_a_gloo_group_takes_an_address(address):
    group = compat.gloo_group(dist.HashStore(), 0, 1, datetime.timedelta(seconds=7), address)
    assert group.options._timeout.seconds == 7 and len(group.options._devices) == 1


def test_a_sampler_can_put_its_loader_in_order():
    def batches():
        while True:
            stack = traceback.walk_stack(inspect.currentframe())
            changed.append(compat.put_loader_in_order(frame for frame, _ in stack))
            yield [0]

    changed = []
    loading = iter(DataLoader([1], batch_sampler=batches(), num_workers=1, in_order=False))
    assert changed == [True, False] and loading._in_order


def test_the_innermost_function_mode():
    with torch.overrides.BaseTorchFunctionMode(), torch.overrides.BaseTorchFunctionMode() as inner:
        assert compat.innermost_function_mode() is inner
    assert compat.innermost_function_mode() is None


@pytest.mark.parametrize(
    "edit", [lambda d: d.update(a=[]), lambda d: d.update(b=1), lambda d: d.pop("a"), dict.clear]
)
def test_a_dicts_version_follows_its_entries(edit):
    dicts = [{"a": []}, {"a": []}]
    before = compat.dict_versions(dicts)
    edit(dicts[1])
    after = compat.dict_versions(dicts)
    assert after[0] == before[0] and after[1] != before[1]
