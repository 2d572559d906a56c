"""This module refuses what the host has no memory for, before it is allocated.

An accelerator's allocator refuses by itself. The host's promises the memory, and the system then
kills the process.
"""

import copy
import itertools
import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from balancedp._torch_compat import fake_tensor_mode
from balancedp.batch.tree import map_tensors
from balancedp.cli.endings import CommandError
from balancedp.hardware.devices import CPU
from balancedp.hardware.memory import format_bytes, free_memory

_MOST = 0.5  # of the free memory, since a step copies what it is given
_UNKNOWN = 1 << 40  # bytes, where the system does not tell


def check_host_room(size: float, what: str, advice: str) -> None:
    free = free_memory(CPU)
    if size > _MOST * min(free, _UNKNOWN):
        amount = format_bytes(size) if size < 1 << 60 else "more than an exbibyte"
        raise CommandError(
            f"{what} would take {amount}, and this machine's free memory is {format_bytes(free)}, "
            f"of which at most {_MOST:.0%} may go to that. {advice}"
        )


def activation_bytes(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """This counts what a forward pass saves for backward, in a dry run that allocates nothing.

    The result is a lower bound if the module cannot run to its end without data.
    """
    mode = fake_tensor_mode()
    storages: dict[int, torch.UntypedStorage] = {}
    params: set[int] = set()

    def note(tensor: Tensor) -> None:
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

    logging.disable(logging.CRITICAL)  # torch logs a traceback for an op that fails here
    try:
        own = itertools.chain(module.parameters(), module.buffers())
        fakes = {id(tensor): mode.from_tensor(tensor) for tensor in own if not is_lazy(tensor)}
        params = {id(fake.untyped_storage()) for fake in fakes.values()}
        stand_in = copy.deepcopy(module, dict(fakes))  # forward may keep what it makes
        args, kwargs = map_tensors((args, kwargs), mode.from_tensor)
        hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0))
        with mode, hooks, torch.compiler.set_stance("force_eager"):
            stand_in(*args, **kwargs)
    except Exception:  # a real fault shows in the real pass
        pass
    finally:
        logging.disable(logging.NOTSET)
    return sum(storage.nbytes() for key, storage in storages.items() if key not in params)
