"""This module says whether a module fits on the devices, and how, without allocating anything."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import nn

from balancedp.cli.endings import CommandError
from balancedp.cli.profile.results import Fit, Holder, Shortfall
from balancedp.comm.tensor_list import bytes_of
from balancedp.hardware.devices import CPU
from balancedp.hardware.fitness import why_unfit
from balancedp.hardware.memory import free_memory
from balancedp.planning.placement import HOST, NoPlacementError, Owner, Weight, place
from balancedp.pooling.owners import owned_bytes, weights_of


def fit_of(module: nn.Module, devices: Sequence[torch.device], *, pool_memory: bool) -> Fit:
    """The module may be on the meta device. The devices count as equally fast."""
    if why := why_unfit(devices[0]):
        raise CommandError(f"{devices[0]} cannot be used: {why}. Start --devices with another.")
    buffers = Weight(bytes_of(module.buffers()), 0, trainable=False, stays=True)
    weights, held = [*weights_of(module), buffers], owned_bytes(module)
    places = list(dict.fromkeys([*devices, CPU]))
    free = {d: 0.0 if why_unfit(d) else free_memory(d) + held[d] for d in places}
    pool = [device for k, device in enumerate(places) if device != CPU or not k]
    first, needed = devices[0], sum(weight.cost for weight in weights)

    owners, shortfall = None, None
    try:
        found = place(weights, [Owner(free[device]) for device in pool], free[CPU])
        owners = [CPU if k == HOST else pool[k] for k in found]
    except NoPlacementError as error:
        where = CPU if error.owner == HOST else pool[error.owner]
        shortfall = Shortfall(str(where), str(error), error.needed, error.free)
    if set(devices) == {CPU}:  # its workers have one memory between them
        owners, shortfall = None, Shortfall(str(CPU), "all of that", needed, free[CPU])

    roomy = [device for device in pool if _holds_alone(weights, free[device])]
    verdict = "none" if owners is None else "pooled"
    if first in roomy or (owners is None and needed <= free[first]):
        verdict, shortfall = "first_device", None
        owners = owners if pool_memory and owners else [first] * len(weights)
    own, costs = Counter[torch.device](), Counter[torch.device]()
    for weight, owner in zip(weights, owners or (), strict=False):
        own[owner] += weight.nbytes
        costs[owner] += weight.cost
    return Fit(
        verdict=verdict,
        weight_bytes=sum(weight.nbytes for weight in weights),
        gradient_bytes=sum(weight.nbytes for weight in weights if weight.trainable),
        needed_bytes=needed,
        holders=tuple(Holder(str(d), free[d], own[d], costs[d], d in roomy) for d in places),
        owners=tuple(map(str, owners or ()))[:-1],
        shortfall=shortfall,
    )


def _holds_alone(weights: Sequence[Weight], free: float) -> bool:
    """This asks for as much room for passes as pooling would leave."""
    try:
        place(weights, [Owner(free)], host_free=0)
    except NoPlacementError:
        return False
    return True
