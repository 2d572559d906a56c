"""This module checks the wrapper's arguments."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from balancedp.batch.infer import ReductionOption
from balancedp.batch.split import BatchDims
from balancedp.hardware.devices import CPU, NoAcceleratorError, all_accelerators, parse_device

LossCount = Callable[..., Any] | Mapping[Any, Callable[..., Any]]
_REDUCTIONS = ("auto", "mean", "sum", "gather")


@dataclass(frozen=True)
class Settings:
    """The settings are the wrapper's arguments, checked and put in one form."""

    devices: tuple[torch.device, ...]
    in_place: bool  # the module runs where it is: there is no accelerator, or it spans several
    output_device: torch.device
    dim: int
    loss_fn: Callable[..., Any] | None
    reduction: ReductionOption
    loss_count: LossCount | None
    batch_dims: BatchDims
    shares: tuple[float, ...] | None
    multiple_of: int
    max_micro_batch: tuple[int | None, ...]
    reserve_memory: tuple[int | None, ...]
    sync_batchnorm: bool
    pool_memory: bool = False
    padding_mask: str | None = None  # the name of the mask by which padding is trimmed
    whole_scalars: bool = False  # for adapters: a module's scalar has no entry for each device

    @property
    def first_device(self) -> torch.device:
        """The first device is where the module's own tensors are, unless they are pooled."""
        return self.devices[0]

    @property
    def scalar_entries(self) -> int:
        """A scalar that the module returns comes back with this many entries."""
        return 1 if self.whole_scalars else len(self.devices)

    @property
    def repeatable(self) -> bool:
        """With its pieces fixed, a run is to repeat bit for bit."""
        return self.shares is not None and any(self.max_micro_batch)

    @classmethod
    def check(cls, module: nn.Module, given: Mapping[str, Any], each: str = "device") -> Self:
        """Lists have an entry for `each` device or rank."""
        devices, named = usable_devices(given["device_ids"])
        in_place = not devices
        devices = devices or [CPU]
        output = given["output_device"]
        output = CPU if isinstance(output, int) and output == -1 else output  # as in stock
        loss_fn = given["loss_fn"]
        if loss_fn is not None and (not callable(loss_fn) or isinstance(loss_fn, type)):
            raise TypeError(
                f"loss_fn must be a function or a loss module, got {loss_fn!r}. Pass something "
                "to call as loss_fn(output, target), such as nn.CrossEntropyLoss()."
            )
        for name in ("sync_batchnorm", "pool_memory"):
            if not isinstance(given.get(name, False), bool):
                raise TypeError(f"{name} must be True or False, got {given[name]!r}.")
        step = integer("multiple_of", given["multiple_of"], least=1)
        # Lists that were written for the absent accelerators are still checked against them.
        count = _Count(named if in_place else len(devices), each)
        shares = _shares(given["shares"], count)
        caps = _for_each("max_micro_batch", given["max_micro_batch"], count, least=step)
        reserves = _for_each("reserve_memory", given["reserve_memory"], count, least=0)
        return cls(
            devices=tuple(devices),
            in_place=in_place,
            output_device=(
                devices[0] if output is None or in_place else parse_device(output, "output_device")
            ),
            dim=integer("dim", given["dim"]),
            loss_fn=loss_fn,
            reduction=_reduction(given["reduction"], loss_fn is not None),
            loss_count=_loss_count(given["loss_count"]),
            batch_dims=_batch_dims(given["batch_dims"], module),
            shares=None if in_place else shares,
            multiple_of=step,
            max_micro_batch=caps[: len(devices)],
            reserve_memory=reserves[: len(devices)],
            sync_batchnorm=given["sync_batchnorm"],
            # CPU workers have one memory between them.
            pool_memory=given.get("pool_memory", False) and set(devices) != {CPU},
            padding_mask=_padding_mask(given.get("trim_padding", False)),
            whole_scalars=given.get("whole_scalars", False),
        )


def kept(value: Any) -> Any:
    """The result is a copy, since a later edit of the user's would bypass the checks."""
    if isinstance(value, range | map | filter) or hasattr(value, "__next__"):
        return list(value)
    return value.copy() if type(value) in (list, dict) else value


def check_module(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"module must be an nn.Module, got {module!r}. Wrap a function in a module's forward."
        )


def usable_devices(device_ids: Any) -> tuple[list[torch.device], int | None]:
    """This returns the usable devices, and how many were named."""
    if device_ids is None:
        return all_accelerators(), None
    entries = _listed(device_ids)
    if entries is None:
        raise TypeError(
            f"device_ids must be a list of devices, got {device_ids!r}. Write, for example, "
            '[0, 1] or ["cpu", "cpu"], or None for every accelerator.'
        )
    if not entries and all_accelerators():
        raise ValueError("device_ids is empty. Name a device, or pass None for every accelerator.")
    devices, absent = [], False
    for entry in entries:
        try:
            devices.append(parse_device(entry, "device_ids"))
        except NoAcceleratorError:
            absent = True
    return [] if absent else devices, len(entries) or None


def _listed(value: Any) -> list[Any] | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    unordered = isinstance(value, str | bytes | Mapping | set | frozenset)
    return list(value) if isinstance(value, Iterable) and not unordered else None


def integer(name: str, value: Any, *, least: int | None = None) -> int:
    if isinstance(value, float) and value.is_integer() and name == "reserve_memory":
        value = int(value)  # people write 2e9
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {value!r}. Pass a whole number.")
    if least is not None and int(value) < least:
        why = " (multiple_of)" if name == "max_micro_batch" and least > 1 else ""
        raise ValueError(f"{name} must be at least {least}{why}, got {value}.")
    return int(value)


@dataclass(frozen=True)
class _Count:
    """A count says how many entries a list needs: one for each device, or for each rank."""

    number: int | None
    each: str

    def check(self, name: str, values: list[Any]) -> None:
        if not values or (self.number is not None and len(values) != self.number):
            unit = "entry of device_ids" if self.each == "device" else self.each
            raise ValueError(
                f"{name} has {len(values)} entries, {values}, for {self.number or 1} {self.each}s. "
                f"Give one for each {unit}."
            )


def _for_each(name: str, value: Any, count: _Count, *, least: int) -> tuple[int | None, ...]:
    values = _listed(value)
    if values is None:
        values = [value] * (count.number or 1)
    count.check(name, values)
    return tuple(None if each is None else integer(name, each, least=least) for each in values)


def _shares(shares: Any, count: _Count) -> tuple[float, ...] | None:
    if shares is None:
        return None
    values = _listed(shares)
    if values is None or not all(isinstance(value, numbers.Real) for value in values):
        raise TypeError(
            f"shares must be a list of numbers, got {shares!r}. Write, for example, [3, 1], or "
            "None to balance by speed."
        )
    count.check("shares", values)
    if not all(math.isfinite(value) and value >= 0 for value in values) or not any(values):
        raise ValueError(
            f"shares must be finite and not negative, with at least one above 0, got {values}. "
            "Write, for example, [3, 1], or None to balance by speed."
        )
    return tuple(float(value) for value in values)


def _reduction(reduction: Any, has_loss: bool) -> ReductionOption:
    values = list(reduction.values()) if isinstance(reduction, Mapping) else [reduction]
    for value in values:
        if not isinstance(value, str) or value not in _REDUCTIONS:
            raise ValueError(
                f"reduction must be one of {', '.join(map(repr, _REDUCTIONS))}, or a dict of "
                f"these by output key, got {value!r}. Only the distributed wrapper takes 'ddp', "
                "and only for all outputs."
            )
    if "gather" in values and not has_loss:
        raise ValueError(
            'reduction="gather" runs loss_fn on the gathered outputs, but there is no loss_fn. '
            "Pass one, or compute the loss from what the wrapper returns."
        )
    return dict(reduction) if isinstance(reduction, Mapping) else str(reduction)


def _padding_mask(trim_padding: Any) -> str | None:
    if isinstance(trim_padding, bool):
        return "attention_mask" if trim_padding else None
    if not isinstance(trim_padding, str) or not trim_padding:
        raise TypeError(
            f"trim_padding must be True, False or the name of the mask, got {trim_padding!r}. "
            'Write, for example, trim_padding="batch.mask".'
        )
    return trim_padding


def _loss_count(loss_count: Any) -> LossCount | None:
    if loss_count is None or callable(loss_count):
        return loss_count  # type: ignore[no-any-return]
    if isinstance(loss_count, Mapping) and all(map(callable, loss_count.values())):
        return dict(loss_count)
    raise TypeError(
        f"loss_count must be a function, or a dict of functions by output key, got "
        f"{loss_count!r}. Write, for example, lambda x, target: (target >= 0).sum()."
    )


def _batch_dims(batch_dims: Any, module: nn.Module) -> BatchDims:
    if batch_dims is None:
        return {}
    if not isinstance(batch_dims, Mapping):
        raise TypeError(
            f'batch_dims must be a dict such as {{"hidden": 1}}, got {batch_dims!r}. For one '
            "batch dimension in every argument, use dim."
        )
    names = _parameter_names(module)
    for key, value in batch_dims.items():
        is_dim = isinstance(value, int) and not isinstance(value, bool)
        if not (is_dim or value is None or (isinstance(value, str) and value == "items")):
            raise ValueError(
                f'batch_dims[{key!r}] is {value!r}. Give an int, None to share it, or "items".'
            )
        head = str(key).partition(".")[0]
        known = isinstance(key, str) and (names is None or head in (*names, "target"))
        if not known and not head.isdecimal():
            raise ValueError(
                f"batch_dims has the key {key!r}, which is no argument of forward. Use a "
                f"position, or one of the names {[*(names or []), 'target']}."
            )
    return dict(batch_dims)


def _parameter_names(module: nn.Module) -> list[str] | None:
    """The result is None where any name will do."""
    try:
        parameters = inspect.signature(module.forward).parameters
    except (TypeError, ValueError):
        return None
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return None if takes_any else list(parameters)
