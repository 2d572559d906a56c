"""This module gives each of a module's parameters an owner, and moves it there."""

import gc
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from balancedp._torch_compat import buffers_of, storage_id
from balancedp.comm.buckets import is_dense
from balancedp.comm.copies import send
from balancedp.comm.tensor_list import bytes_of
from balancedp.hardware.devices import CPU
from balancedp.hardware.fitness import why_unfit
from balancedp.hardware.memory import format_bytes, free_memory, release_cache
from balancedp.planning.placement import HOST, NoPlacementError, Owner, Weight, place
from balancedp.pooling.bare import fetch_in_forward
from balancedp.pooling.device_map import offloaded, remove_hooks
from balancedp.pooling.survey import SURVEY_BYTES, speed_and_link
from balancedp.replica.quantized import move_in_place, parts_of
from balancedp.request.fetched import never_fetched
from balancedp.request.settings import Settings

_WORTH_A_SURVEY = 1 << 30  # bytes; for less, the devices count as alike


@dataclass(frozen=True)
class _Parameter:
    """This record has a parameter, its layer, and what placement needs to know of it."""

    tensor: Tensor
    layer: nn.Module
    weight: Weight

    @property
    def nbytes(self) -> int:
        """These are the bytes that move with it."""
        grad = self.tensor.grad if self.tensor.is_leaf else None
        return self.weight.nbytes + (0 if grad is None else bytes_of([grad]))


def spread(module: nn.Module, settings: Settings) -> None:
    """Nothing changes if the module cannot fit."""
    _check_values(module)
    gc.collect()  # a pooled module refers to itself, so a deleted one may still hold memory
    params = _listed(module)
    owners = _survey(settings, params, module)
    targets = _targets(module, params, owners)
    if torch.__version__ < "2.14":  # it warns, once, of any gradient that comes from another card
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    fetch_in_forward(module, None)
    remove_hooks(module)
    if [id(p.tensor) for p in _listed(module)] != [id(p.tensor) for p in params]:
        params = _listed(module)  # some are tied again
        targets = _targets(module, params, owners)
    try:
        _move(params, targets)
        _move_buffers(module, settings.first_device)
    finally:
        fetch_in_forward(module, settings.first_device)


def weights_of(module: nn.Module) -> list[Weight]:
    """The module may be on the meta device."""
    return [param.weight for param in _listed(module)]


def owned_bytes(module: nn.Module) -> Counter[torch.device]:
    """These are the bytes of the parameters on each device."""
    found = Counter[torch.device]()
    for param in _listed(module):
        found[param.tensor.device] += param.weight.nbytes
    return found


def _check_values(module: nn.Module) -> None:
    recoverable = offloaded(module)
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"pool_memory=True needs the size of {name}, which is lazy. Run one batch through "
                "the module before wrapping it."
            )
        if tensor.is_meta and id(tensor) not in recoverable:
            raise ValueError(
                f"pool_memory=True cannot place {name}, which is on the meta device and has no "
                "values. Load the module on the CPU, or with a device_map."
            )


def _listed(module: nn.Module) -> list[_Parameter]:
    staying = never_fetched(module.modules()) | _overlapping(module)
    found: dict[int, _Parameter] = {}
    for layer in module.modules():
        for tensor in layer.parameters(recurse=False):
            parts = parts_of(tensor, layer)
            stays = id(tensor) in staying or not (tensor.is_leaf and all(map(is_dense, parts)))
            weight = Weight(bytes_of(parts), tensor.numel(), tensor.requires_grad, stays)
            found.setdefault(id(tensor), _Parameter(tensor, layer, weight))
    return list(found.values())


def _overlapping(module: nn.Module) -> set[int]:
    """These are the ids of parameters that share memory, which a move would part."""
    sized = (p for p in module.parameters() if not nn.parameter.is_lazy(p) and not p.is_meta)
    plain = (p for p in sized if is_dense(p) and p.numel())
    spans = sorted((storage_id(p), p.storage_offset() * p.itemsize, p.nbytes, id(p)) for p in plain)
    found, reach = set[int](), (0, 0, 0)  # a storage, the furthest end in it, and whose that is
    for storage, start, size, key in spans:
        if storage == reach[0] and start < reach[1]:
            found |= {key, reach[2]}
        reach = max(reach, (storage, int(start + size), key))
    return found


def _survey(
    settings: Settings, params: Sequence[_Parameter], module: nn.Module
) -> dict[torch.device, Owner]:
    """The host comes last, unless it is the first device."""
    held = Counter[torch.device]()
    for param in params:
        held[param.tensor.device] += param.nbytes
    for buffer in module.buffers():
        held[buffer.device] += bytes_of([buffer])
    large = sum(param.weight.cost for param in params) >= _WORTH_A_SURVEY
    shares, found = settings.shares or [1.0] * len(settings.devices), {}
    for device in dict.fromkeys([*settings.devices, CPU]):
        own = [k for k, each in enumerate(settings.devices) if each == device]
        now = 0.0 if why_unfit(device) else free_memory(device)
        free = now + held[device] - max((settings.reserve_memory[k] or 0 for k in own), default=0)
        surveyed = large and device != CPU and now >= SURVEY_BYTES
        found[device] = (
            free,
            sum(shares[k] for k in own),
            speed_and_link(device) if surveyed else None,
        )
    measured = [figures for *_, figures in found.values() if figures is not None]
    usual = measured[0] if measured else (1.0, 1.0)
    return {
        device: Owner(free, share if settings.shares else (own or usual)[0], (own or usual)[1])
        for device, (free, share, own) in found.items()
    }


def _targets(
    module: nn.Module, params: Sequence[_Parameter], owners: dict[torch.device, Owner]
) -> list[torch.device]:
    devices = [device for k, device in enumerate(owners) if device != CPU or not k]
    weights = [param.weight for param in params]
    buffers = Weight(bytes_of(module.buffers()), 0, trainable=False, stays=True)
    try:
        found = place([*weights, buffers], [owners[d] for d in devices], owners[CPU].free)
    except NoPlacementError as error:
        where = "the host" if error.owner == HOST else devices[error.owner]
        free = ", ".join(f"{format_bytes(max(0, own.free))} on {d}" for d, own in owners.items())
        total = format_bytes(sum(weight.cost for weight in weights))
        raise torch.OutOfMemoryError(
            f"pool_memory=True cannot fit the module: {where} needs {format_bytes(error.needed)} "
            f"for {error}, and has {format_bytes(error.free)} free for that. The weights, with "
            f"their gradients and Adam's state, need {total} in all, and there is {free}. "
            "Freeze or quantize some weights, free some memory, or add a device."
        ) from None
    return [CPU if k == HOST else devices[k] for k in found[:-1]]


def _move(params: Sequence[_Parameter], targets: Sequence[torch.device]) -> None:
    """The roomiest device receives next, so that a full one has given up its weights by then."""
    queues: dict[torch.device, deque[_Parameter]] = {}
    for param, target in zip(params, targets, strict=True):
        if param.tensor.device != target:
            queues.setdefault(target, deque()).append(param)
    sources = {param.tensor.device for queue in queues.values() for param in queue}
    room = {device: free_memory(device) for device in {*queues, *sources, CPU}}

    def move(param: _Parameter, target: torch.device) -> None:
        room[param.tensor.device] += param.nbytes
        room[target] -= param.nbytes
        move_in_place(param.tensor, target, param.layer)

    while queues:
        target = max(queues, key=lambda device: room[device] - queues[device][0].nbytes)
        leaving = (p for queue in queues.values() for p in queue if p.tensor.device == target)
        full = target != CPU and room[target] < queues[target][0].nbytes
        if full and (other := next(leaving, None)) is not None:
            move(other, CPU)  # all are full, so one waits on the host
            continue
        move(queues[target].popleft(), target)
        if not queues[target]:
            del queues[target]
    for device in sources:
        release_cache(device)


def _move_buffers(module: nn.Module, device: torch.device) -> None:
    for layer in module.modules():
        for _, buffer in buffers_of(layer).items():
            if buffer is not None and buffer.device != device:
                buffer.data = send(buffer.detach(), device)
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()
