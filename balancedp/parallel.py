"""This module defines the wrapper for one process."""

import numbers
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from balancedp._torch_compat import (
    FORWARD_HOOKS,
    IS_REPLICA,
    TABLES,
    HookedModule,
    children_of,
    module_versions,
    never_compiled,
    with_module_versions,
)
from balancedp.batch.tree import tensors_in
from balancedp.batch.window import window_of
from balancedp.diagnostics.comparison import Verdict
from balancedp.diagnostics.report import call_figures, describe_call
from balancedp.diagnostics.verify import verify
from balancedp.hardware.devices import CPU, DeviceLike
from balancedp.planning.plan import Plan
from balancedp.pooling.bare import fetch_in_forward
from balancedp.pooling.owners import spread
from balancedp.request.indexing import IndexesModule
from balancedp.request.scaling import ScaleLoss, loss_scaling
from balancedp.request.settings import LossCount, Settings, check_module, kept
from balancedp.request.stock_prepare import warn_if_prepared
from balancedp.runtime.direct import call_unsplit
from balancedp.runtime.runtime import Runtime

M = TypeVar("M", bound=nn.Module)
_BYPASSED = ("scatter", "replicate", "parallel_apply", "gather")
_thread = threading.local()  # carries forward_backward's call through the wrapper's own hooks


class BalancedDataParallel(IndexesModule, HookedModule, nn.DataParallel[M], Generic[M]):
    """This is `nn.DataParallel` for unequal devices: each gets the share that it can handle.

    Outputs, loss and gradients equal those of `module` on one device with the whole batch.

    Args:
        module: The module, on the first device. With `pool_memory` it may be anywhere.
        device_ids: Ints, strings or `torch.device`s. Kinds may be mixed and a device may repeat.
            None means every accelerator; with none, the module runs where it is.
        output_device: Where results go. By default, the first device.
        dim: The batch dimension of the arguments.
        loss_fn: Called as `loss_fn(output, target)` on each piece, when the call has `target=`.
        reduction: What a scalar computed on a piece is: "mean", "sum", "gather" (`loss_fn` needs
            the whole batch) or "auto". Also a dict by output key.
        loss_count: Called with a piece's arguments; returns how many terms its mean runs over.
            Also a dict by output key.
        batch_dims: By argument name, position or dotted path: the batch dimension, None to share
            the argument, or "items" for a list with one item for each sample.
        shares: Fixed proportions, one for each device. They turn balancing off.
        multiple_of: Every piece has a multiple of this many samples; one takes any remainder.
        max_micro_batch: The most samples in one pass: an int, or one for each device.
        reserve_memory: Bytes to leave free: an int, or one for each device.
        sync_batchnorm: Whether BatchNorm normalises over the whole batch, not over each piece.
        pool_memory: Whether the parameters are spread over the devices, and the host if need be,
            so that their memory adds up. Gradients and the optimizer's state follow them.
        trim_padding: True, or the name of the mask if that is not "attention_mask". Samples are
            then dealt by length, and each piece loses the columns at its end that are all padding.
    """

    def __init__(
        self,
        module: M,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        dim: int = 0,
        *,
        loss_fn: Callable[..., Any] | None = None,
        reduction: str | Mapping[Any, str] = "auto",
        loss_count: LossCount | None = None,
        batch_dims: Mapping[Any, int | str | None] | None = None,
        shares: Sequence[float] | None = None,
        multiple_of: int = 1,
        max_micro_batch: int | Sequence[int | None] | None = None,
        reserve_memory: int | Sequence[int | None] | None = None,
        sync_batchnorm: bool = False,
        pool_memory: bool = False,
        trim_padding: bool | str = False,
    ) -> None:
        # Stock's constructor knows only one kind of device, and advises dropping the slower card.
        nn.Module.__init__(self)
        _check_module(module, device_ids)
        self._check_not_bypassed()
        self.module = module
        self._configure(
            device_ids=device_ids,
            output_device=output_device,
            dim=dim,
            loss_fn=loss_fn,
            reduction=reduction,
            loss_count=loss_count,
            batch_dims=batch_dims,
            shares=shares,
            multiple_of=multiple_of,
            max_micro_batch=max_micro_batch,
            reserve_memory=reserve_memory,
            sync_batchnorm=sync_batchnorm,
            pool_memory=pool_memory,
            trim_padding=trim_padding,
        )
        settings = self._running().settings
        if settings.in_place and self._options["device_ids"]:
            self._running().warn(
                "no accelerator",
                f"device_ids is {self._options['device_ids']}, but this machine has no usable "
                'accelerator, so the module runs where it is. For CPU workers, use "cpu" entries.',
            )
        elif len(settings.devices) == 1 and not (settings.in_place or settings.pool_memory):
            module.to(settings.first_device)  # as stock does

    @never_compiled
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """The result is the module's output for the whole batch.

        With `loss_fn` and `target=`, it is the whole batch's loss.
        """
        if vars(self).get(IS_REPLICA):  # inside another wrapper, which has split the batch
            return call_unsplit(self.module, self._options["loss_fn"], args, kwargs)
        self._check_not_bypassed()
        run_with_backward = vars(_thread).get("pending", {}).pop(id(self), None)
        if run_with_backward is not None:  # forward_backward has called this
            return run_with_backward(args, kwargs)
        return self._run(args, kwargs, None)

    @never_compiled
    def forward_backward(
        self,
        /,
        *args: Any,
        scaler: torch.amp.GradScaler | None = None,
        loss_scale: float | Tensor = 1.0,
        **kwargs: Any,
    ) -> Any:
        """This does what `(loss * loss_scale).backward()` does, with no wait between the passes.

        It returns the detached, unscaled result of `loss_fn` or, without one, the module's own
        loss.
        """
        scale, results = loss_scaling(scaler, loss_scale), []

        def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            results.append(self._run(args, kwargs, scale))
            return results[0]

        pending = vars(_thread).setdefault("pending", {})
        try:
            pending[id(self)] = run
            value = self._call_uncompiled(*args, **kwargs)
        finally:
            pending.pop(id(self), None)
        if not results:
            raise TypeError(
                "forward is overridden and did not call BalancedDataParallel.forward, so "
                "forward_backward computed no gradients. Call super().forward(...) in it."
            )
        if list(map(id, tensors_in(value))) != list(map(id, tensors_in(results[0]))):
            self._running().warn(
                "late change",
                "A forward hook on the wrapper, or an override of its forward, changed the result "
                "of forward_backward after the gradients were computed. If the change should "
                "reach them, move it into loss_fn.",
            )
        return value

    @never_compiled
    def forward_backward_many(
        self,
        batches: Iterable[Any],
        *,
        scaler: torch.amp.GradScaler | None = None,
        loss_scale: float | Tensor = 1.0,
    ) -> Any:
        """This is `forward_backward` for one accumulation window, whose batches are dealt whole.

        Each batch is a mapping of keywords, or a tuple of arguments whose last is the target if
        there is a `loss_fn`. The loss is the mean over all of them, weighted as in one batch.
        With `trim_padding`, batches of text share passes where that gives the same result.
        """
        scale, runtime = loss_scaling(scaler, loss_scale), self._running()
        self._check_not_bypassed()
        window = window_of(batches, has_loss_fn=self._options["loss_fn"] is not None)
        if (
            any(vars(self)[name] for name in FORWARD_HOOKS)
            or type(self).forward is not BalancedDataParallel.forward
        ):
            runtime.warn(
                "window hooks",
                "forward_backward_many does not run the wrapper's own hooks, or an override of "
                "its forward. Move them to the module, or to loss_fn.",
            )
        return self._run((window,), {}, scale)

    @never_compiled
    def verify(self, /, *args: Any, **kwargs: Any) -> Verdict:
        """This runs as much of a batch as fits, both split and whole, and compares the two.

        Dropout and BatchNorm are neutralised, and nothing is changed. The result has `ok` and
        `gradient_error`, and prints as an explanation.
        """
        return verify(self._running(), self.module, args, kwargs)

    @property
    def plan(self) -> Plan | None:
        """The plan says how the last call was divided. It is None before the first."""
        last = self._running().steps.last
        return None if last is None else last.schedule.plan

    def report(self) -> str:
        """The report gives each device's share, speed, idle time and memory in the last call.

        It also gives the reasons for them.
        """
        return describe_call(self._running().settings, self._running().steps.last, self.module)

    def report_dict(self) -> dict[str, float]:
        """The keys, such as "cuda:1/share", name the numbers of `report()`.

        It never makes the host wait, so speeds come from the latest step that has finished.
        """
        return call_figures(self._running().settings, self._running().steps)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], scale: ScaleLoss | None) -> Any:
        """Every kind of call passes through here, so an adapter can surround them all."""
        return self._running().run(self.module, args, kwargs, scale)

    def _configure(self, **changes: Any) -> None:
        options = {**vars(self).get("_options", {}), **{k: kept(v) for k, v in changes.items()}}
        settings = Settings.check(self.module, options)
        # Nothing else moves parameters, since an optimizer's state would stay behind.
        if "pool_memory" in changes and settings.pool_memory:
            spread(self.module, settings)
        vars(self).update(_runtime=Runtime(settings), _options=options)

    def _running(self) -> Runtime:
        if "_runtime" not in vars(self):  # a copy starts afresh, on the machine where it is
            self._configure()
        runtime: Runtime = vars(self)["_runtime"]
        return runtime

    def _after_conversion(self) -> None:
        """Whoever moves or replaces the module expects its memory back."""
        pooled = vars(self).get("_options", {}).get("pool_memory")
        if pooled and len({param.device for param in self.module.parameters()}) == 1:
            fetch_in_forward(self.module, None)
        if "_runtime" in vars(self):
            self._running().release(self.module)

    def _check_not_bypassed(self) -> None:
        for name in _BYPASSED:
            if name in vars(self) or getattr(type(self), name) is not _STOCK[name]:
                raise TypeError(
                    f"{name} is overridden or patched, but BalancedDataParallel never calls it. "
                    "Remove it: shares= sets the sizes, batch_dims= says how arguments are split, "
                    "and loss_fn= keeps outputs on their devices."
                )

    def __getattr__(self, name: str) -> Any:
        warn_if_prepared(self, name)
        if name in ("device_ids", "output_device", "src_device_obj") and "_options" in vars(self):
            settings = self._running().settings
            ids = [device if device == CPU else device.index for device in settings.devices]
            if name == "device_ids":
                return [] if settings.in_place else ids
            if name == "src_device_obj":
                return settings.first_device
            output = settings.output_device
            return output if output == CPU else output.index
        if name in vars(self).get("_options", ()):
            value = vars(self)["_options"][name]
            # An option that was left out does not hide the module's attribute of that name.
            return getattr(self.module, name, None) if value is None else kept(value)
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_options", ()):
            self._configure(**{name: value})
        elif name != "module" and _is_registered(children_of(self).get("module"), name):
            setattr(self.module, name, value)  # reading it falls through, so writing must too
        else:
            super().__setattr__(name, value)
            if name == "module":
                self._after_conversion()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_runtime", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        newer = {"pool_memory": False, "trim_padding": False}  # than the first release's pickles
        vars(self)["_options"] = newer | state["_options"]

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """This takes a checkpoint of the bare module too."""
        versions = module_versions(state_dict)
        if versions and self._is_bare(list(state_dict)):
            renamed = {f"module.{path}".rstrip("."): entry for path, entry in versions.items()}
            state_dict = with_module_versions(state_dict, renamed)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def _before_loading(self, state_dict: dict[str, Any], prefix: str) -> None:
        keys = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        if self._is_bare(keys):
            values = [state_dict.pop(prefix + key) for key in keys]
            state_dict.update({f"{prefix}module.{k}": v for k, v in zip(keys, values, strict=True)})

    def _is_bare(self, keys: Sequence[str]) -> bool:
        own = self.module.state_dict().keys()
        as_wrapped = sum(key.startswith("module.") and key[7:] in own for key in keys)
        return sum(key in own for key in keys) > as_wrapped


_STOCK = {name: getattr(nn.DataParallel, name) for name in _BYPASSED}


def _check_module(module: Any, second: Any) -> None:
    if isinstance(module, numbers.Integral) and isinstance(second, nn.Module):
        raise TypeError(
            f"BalancedDataParallel({module}, module) is Transformer-XL's signature. Here the "
            "module comes first, and the sizes are found for you: BalancedDataParallel(module). "
            f"To fix them, pass each device's size, as in shares=[{module}, 32]."
        )
    check_module(module)


def _is_registered(module: nn.Module | None, name: str) -> bool:
    return module is not None and any(name in getattr(module, table) for table in TABLES)
