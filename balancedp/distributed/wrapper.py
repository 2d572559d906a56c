"""This module defines the wrapper for one process on each device."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from balancedp._torch_compat import (
    FORWARD_HOOKS,
    HookedDDP,
    compiled_with_its_module,
    never_compiled,
)
from balancedp.batch.window import Window, window_of
from balancedp.distributed import options
from balancedp.distributed.backward import BackwardMonitor
from balancedp.distributed.by_length import Layout, check_lengths
from balancedp.distributed.channel import OutOfStepError, channel_of
from balancedp.distributed.coordinator import SamplerCoordinator
from balancedp.distributed.group_state import RankGroupState
from balancedp.distributed.order import EpochOrder
from balancedp.distributed.report import describe_ranks, rank_figures
from balancedp.distributed.runtime import RankRuntime
from balancedp.distributed.sampler import BalancedBatchSampler
from balancedp.distributed.shares import RankShares
from balancedp.planning.plan import Plan
from balancedp.probe.monitor import refuse_in_probe
from balancedp.request.indexing import IndexesModule
from balancedp.request.interrupts import uninterrupted
from balancedp.request.scaling import ScaleLoss, loss_scaling
from balancedp.request.settings import LossCount, check_module, kept
from balancedp.request.stock_prepare import warn_if_prepared


class BalancedDistributedDataParallel(IndexesModule, HookedDDP):
    """This is `DistributedDataParallel` for ranks of unequal speed and memory.

    The all-reduced gradient is that of the loss over the global batch, however it is divided.
    `batch_sampler` divides it so that the ranks finish together.

    It takes DDP's arguments, and these as `BalancedDataParallel` does: `loss_fn`, `reduction`,
    `loss_count`, `batch_dims`, `shares`, `multiple_of`, `max_micro_batch`, `reserve_memory` and
    `trim_padding`. A list has an entry for each rank. `pool_memory` must be False.

    With `reduction="ddp"` the script normalises its loss across the ranks itself. The wrapper then
    adds no weight, and DDP's plain average applies.
    """

    _unprobed: str | None = None  # for a subclass whose module must not be probed
    _scale: ScaleLoss | None = None  # carries forward_backward's request through the hooks

    def __init__(
        self,
        module: nn.Module,
        *args: Any,
        loss_fn: Callable[..., Any] | None = None,
        reduction: str | Mapping[Any, str] = "auto",
        loss_count: LossCount | None = None,
        batch_dims: Mapping[Any, int | str | None] | None = None,
        shares: Sequence[float] | None = None,
        multiple_of: int = 1,
        max_micro_batch: int | Sequence[int | None] | None = None,
        reserve_memory: int | Sequence[int | None] | None = None,
        pool_memory: bool = False,
        trim_padding: bool | str = False,
        **kwargs: Any,
    ) -> None:
        options.refuse_pooling(pool_memory)
        given = {
            "loss_fn": loss_fn,
            "reduction": kept(reduction),
            "loss_count": kept(loss_count),
            "batch_dims": kept(batch_dims),
            "shares": kept(shares),
            "multiple_of": multiple_of,
            "max_micro_batch": kept(max_micro_batch),
            "reserve_memory": kept(reserve_memory),
            "trim_padding": trim_padding,
        }
        check_module(module)
        super().__init__(module, *args, **kwargs)
        options.refuse_other_reducers(self)
        self._options = given
        channel = channel_of(self.process_group, self.device)
        with channel.sharing_errors():
            options.check_alike(
                options.check(module, given, channel.size), channel, as_ddp=options.is_as_ddp(given)
            )
        group = self._running().group
        if kwargs.get("init_sync", True):
            group.backward.broadcast_loss()

    @never_compiled
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """The result is this rank's outputs.

        With `loss_fn` and `target=`, it is the loss of the global batch.
        """
        group, together = self._running().group, not self._is_local(kwargs)
        if not together:
            with self._running().compiling(self.module):
                return super().forward(*args, **kwargs)
        refuse_in_probe()
        group.channel.settle()
        group.backward.check_last()
        if self._is_nested():
            return super().forward(*args, **kwargs)
        try:
            with (
                uninterrupted(),
                group.channel.sharing_errors(),
                self._running().compiling(self.module),
            ):
                return super().forward(*args, **kwargs)
        except OutOfStepError as error:
            group.backward.release_others(error)
            raise

    @compiled_with_its_module
    @never_compiled
    def forward_backward(
        self,
        /,
        *args: Any,
        scaler: torch.amp.GradScaler | None = None,
        loss_scale: float | Tensor = 1.0,
        **kwargs: Any,
    ) -> Any:
        """This does what `(loss * loss_scale).backward()` does, in as many passes as needed.

        Memory decides how many. It returns the detached, unscaled result of `loss_fn` or, without
        one, the module's own loss, for the global batch.
        """
        scale = loss_scaling(scaler, loss_scale)
        return self._with_backward(partial(self, *args, **kwargs), scale)

    @compiled_with_its_module
    @never_compiled
    def forward_backward_many(
        self,
        batches: Iterable[Any],
        *,
        scaler: torch.amp.GradScaler | None = None,
        loss_scale: float | Tensor = 1.0,
    ) -> Any:
        """This is `forward_backward` for one accumulation window, with one all-reduce.

        Each rank passes its own batches, in any number. Each is a mapping of keywords, or a tuple
        of arguments whose last is the target if there is a `loss_fn`. The loss is the mean over
        all ranks' batches, weighted as in one batch.
        """
        runtime, own_forward = self._running(), BalancedDistributedDataParallel.forward
        has_loss_fn = self._options["loss_fn"] is not None
        try:
            scale = loss_scaling(scaler, loss_scale)
            window = _Sealed(window_of(batches, has_loss_fn=has_loss_fn, may_be_empty=True))
        except Exception as error:
            # The others broadcast buffers before they can hear of it.
            scale, window = None, _Sealed(error)
        if any(vars(self)[name] for name in FORWARD_HOOKS) or type(self).forward is not own_forward:
            runtime.local.warn(
                "window hooks",
                "forward_backward_many does not run the wrapper's own hooks, or an override of "
                "its forward. Move them to the module, or to loss_fn.",
            )
        return self._with_backward(partial(own_forward, self, window), scale)

    def batch_sampler(
        self,
        dataset: Sized,
        global_batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        lengths: Iterable[int] | None = None,
    ) -> BalancedBatchSampler:
        """The result is a DataLoader's `batch_sampler`.

        Every rank calls this with the whole dataset. With `lengths`, one for each sample, the same
        global batches are divided by what their samples cost.
        """
        group = self._running().group
        with group.channel.sharing_errors():
            order = EpochOrder.check(dataset, global_batch_size, shuffle, seed, drop_last)
            known = None if lengths is None else check_lengths(lengths, order.dataset_length)
            return group.coordinator.new_sampler(order, group.channel, known)

    @property
    def plan(self) -> Plan | None:
        """The plan says how the last global batch was divided, by rank.

        It is None before the first.
        """
        return self._running().group.plan

    def report(self) -> str:
        """The report gives each rank's share, speed and idle time, and the reasons.

        One rank may call it alone.
        """
        runtime = self._running()
        return describe_ranks(runtime.group, runtime.local.settings)

    def report_dict(self) -> dict[str, float]:
        """The keys, such as "rank1/share", name the numbers of `report()`. It never waits."""
        return rank_figures(self._running().group)

    def join_hook(self, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "join() cannot stand in for a rank, whose weight the others wait for. Use "
            "model.batch_sampler, which gives every rank the same number of steps, or pass an "
            "empty batch on a rank that has run out."
        )

    def _with_backward(self, forward: Callable[[], Any], scale: ScaleLoss | None) -> Any:
        with uninterrupted():  # after the exchange, the others count on this rank's gradients
            self._scale = scale
            try:
                box = [forward()]
            finally:
                self._scale = None
            return self._running().backward(box)

    def _call_module(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, nested: bool) -> Any:
        runtime = self._running()
        if args and isinstance(args[0], _Sealed):
            return runtime.run_together(self.module, (args[0].opened(),), {}, self._scale)
        if nested:
            return runtime.run_nested(self.module, args, kwargs)
        if self._is_local(kwargs):
            return runtime.run_alone(self.module, args, kwargs)
        return runtime.run_together(self.module, args, kwargs, self._scale)

    def _around_buffer_broadcast(self) -> AbstractContextManager[Any]:
        return self._running().group.channel.collective()

    def _is_local(self, kwargs: Mapping[str, Any]) -> bool:
        has_loss = self._options["loss_fn"] is not None and "target" in kwargs
        return not (torch.is_grad_enabled() or has_loss)

    def _running(self) -> RankRuntime:
        if "_runtime" not in vars(self):  # a copy starts afresh
            channel = channel_of(self.process_group, self.device)
            everyones = options.check(self.module, self._options, channel.size)
            settings = options.narrowed(everyones, self, channel.rank)
            granularity = options.granularity_of(self.module, settings)
            layout = Layout.PADDED if settings.padding_mask is None else Layout.TRIMMED
            group = RankGroupState(
                channel,
                SamplerCoordinator(
                    RankShares(channel.rank, channel.size, everyones.shares, granularity, layout)
                ),
                BackwardMonitor(self, channel, settings.loss_fn),
                self._unprobed or options.why_unprobed(self, settings),
                options.is_synchronised(self.module),
                options.is_as_ddp(self._options),
            )
            self._runtime = RankRuntime(settings, group)
        return self._runtime

    def _after_conversion(self) -> None:
        if "_runtime" in vars(self):
            self._runtime.local.release(self.module)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            warn_if_prepared(self, name)
            if name not in vars(self).get("_options", ()):
                raise
            return kept(self._options[name])

    def __setattr__(self, name: str, value: Any) -> None:
        given = vars(self).get("_options", {})
        if name in given and repr(value) != repr(given[name]):
            warnings.warn(
                f"Assigning {name}={value!r} has no effect on the wrapper, which keeps "
                f"{given[name]!r}. Pass it to the constructor, on every rank.",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_runtime", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._options = {"trim_padding": False} | self._options  # the first release had none


@dataclass(frozen=True)
class _Sealed:
    """This carries a window past DDP, which would move all of its batches to the device at once."""

    content: Window | Exception

    def opened(self) -> Window:
        if isinstance(self.content, Exception):
            raise self.content
        return self.content
