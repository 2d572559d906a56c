"""This module lets a spread module run without the wrapper, from the first device.

Pickles of a pooled module name `fetching_forward`, so it must stay here and keep its arguments.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from balancedp._torch_compat import IS_REPLICA, never_compiled, parameters_of, uncompiled
from balancedp.batch.tree import map_tensors, tensors_in
from balancedp.comm.buckets import is_dense
from balancedp.comm.copies import send
from balancedp.comm.fetched_weight import FetchedWeight, WeightAccess, tied_stand_in, with_memory
from balancedp.comm.fetcher import Fetcher
from balancedp.replica.flattening import FlatWeights
from balancedp.replica.quantized import flatten

_thread = threading.local()


def fetch_in_forward(module: nn.Module, device: torch.device | None) -> None:
    """Any submodule may be called first, as `generate` calls an encoder. None undoes this."""
    for layer in module.modules():
        own = vars(layer).get("forward")
        if isinstance(own, functools.partial) and own.func is fetching_forward:
            del vars(layer)["forward"]
            if own.args[1] != layer.forward:
                vars(layer)["forward"] = own.args[1]
        runs = type(layer).forward is not nn.Module.forward or "forward" in vars(layer)
        if device is None or not runs or isinstance(layer, torch.jit.ScriptModule):
            continue
        compiled = uncompiled(layer.forward) is not None  # a snapshot must find it as it is
        if not compiled and any(param.device != device for param in layer.parameters()):
            forward = functools.partial(fetching_forward, layer, layer.forward, device)
            vars(layer)["forward"] = functools.update_wrapper(forward, layer.forward, updated=())


def fetching_forward(
    module: nn.Module,
    forward: Callable[..., Any],
    device: torch.device,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if IS_REPLICA in vars(module) or id(module) in vars(_thread).get("covered", ()):
        return forward(*args, **kwargs)
    return _run_fetching(module, forward, device, args, kwargs)


@never_compiled
def _run_fetching(
    module: nn.Module, forward: Callable[..., Any], device: torch.device, args: Any, kwargs: Any
) -> Any:
    devices = {tensor.device for tensor in tensors_in([args, kwargs])}
    # A library sends inputs to the first parameter, which may have had no room on `device`.
    leader = next((param.device for param in module.parameters()), device)
    if (devices and device not in devices) or leader in devices - {device}:
        if device not in devices and devices >= {
            param.device for param in module.parameters()
        }:  # it was moved since
            return forward(*args, **kwargs)
        args, kwargs = map_tensors([args, kwargs], lambda tensor: send(tensor, device))
    with fetching(module, device):
        result = forward(*args, **kwargs)
    if any(isinstance(tensor, FetchedWeight) for tensor in tensors_in(result, result=True)):
        return map_tensors(result, with_memory, result=True)
    return result


@contextlib.contextmanager
def fetching(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Inside, the module has stand-ins on `device` for the parameters that are elsewhere."""
    layers = [m for m in module.modules() if not isinstance(m, torch.jit.ScriptModule)]
    stand_ins = _stand_ins(layers, device)
    tables = [table for layer in layers for table in (parameters_of(layer), vars(layer))]
    swaps = [(t, k, old) for t in tables for k, old in t.items() if id(old) in stand_ins]
    covered = vars(_thread).get("covered", frozenset())
    try:
        _thread.covered = covered | set(map(id, layers))
        for table, name, old in swaps:
            table[name] = stand_ins[id(old)]
        yield
    finally:
        _thread.covered = covered
        for table, name, old in swaps:
            if table.get(name) is stand_ins[id(old)]:
                table[name] = old


def _stand_ins(layers: list[nn.Module], device: torch.device) -> dict[int, Any]:
    """They are by the ids of the weights, and of the objects that hold their scales."""
    flat, parts = FlatWeights(), dict[int, Tensor]()
    for layer in layers:
        for weight in parameters_of(layer).values():
            if weight is not None and weight.device != device and not flatten(weight, layer, flat):
                parts[id(weight)] = weight
    parts |= flat.parts
    access = WeightAccess(Fetcher(device, parts), bare=True)
    found: dict[int, Any] = {
        key: tied_stand_in(access, key) if is_dense(part) else send(part, device)
        for key, part in parts.items()
    }
    return found | dict(zip(map(id, flat.originals), flat.rebuild(found), strict=True))
