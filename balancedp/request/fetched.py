"""This module says which parameters stay with their owners under pool_memory, to be fetched."""

from collections.abc import Iterable

import torch
from torch import nn

from balancedp.comm.buckets import is_dense
from balancedp.comm.tensor_list import bytes_of
from balancedp.planning.placement import largest_copied
from balancedp.replica.snapshot import ModuleSnapshot


def fetched_positions(snapshot: ModuleSnapshot) -> frozenset[int]:
    """Each device gets a copy of the others, as it does without pool_memory."""
    params, excluded = snapshot.params, never_fetched(snapshot.modules)
    small = largest_copied([bytes_of([param]) for param in params])
    return frozenset(
        k
        for k, param in enumerate(params)
        if is_dense(param) and param.is_leaf and param.nbytes > small and id(param) not in excluded
    )


def never_fetched(modules: Iterable[nn.Module]) -> set[int]:
    """The result has the ids of the parameters that cuDNN or TorchScript must find in memory."""
    layers = (m for m in modules if isinstance(m, nn.RNNBase | torch.jit.ScriptModule))
    return {id(param) for layer in layers for param in layer.parameters()}
