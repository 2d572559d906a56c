"""This module lets a probe run the user's code, notes its side effects, and leaves no trace."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import (
    DispatchMode,
    dispatch_modes,
    generator_id,
    in_checkpoint,
    schema_of,
    storage_id,
)
from balancedp.batch.split import Leaves
from balancedp.batch.tree import map_tensors, tensors_in
from balancedp.comm.copies import send
from balancedp.comm.flat_buffers import FlatBuffers, send_all
from balancedp.hardware.devices import CPU
from balancedp.hardware.randomness import RandomState
from balancedp.probe.side_effects import SideEffects
from balancedp.replica.replica import Replica
from balancedp.replica.snapshot import ModuleSnapshot

# What each random operation gives while randomness is held still.
_STILL = {"bernoulli": 1, "normal": 0.5, "randn": 0.5, "rand": 0.5, "exponential": 1}
_MOST_DRAWS = 5000  # held still; beyond that it is a rejection loop, which would never end


class OpMonitor(DispatchMode):
    """A monitor sees every operation. With `still`, random ones give constants."""

    supports_higher_order_operators = True

    def __init__(
        self,
        params: Sequence[Tensor],
        effects: SideEffects,
        *,
        still: bool,
        own: set[int] | None = None,
    ) -> None:
        """Writes to any storage but the `own` ones, which grow, are noted for `undo`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.epsilon = 0.0  # of the coarsest floating-point type in use
        self.wrote_outside = False  # to something that is not a parameter
        self._effects, self._own = effects, own
        self._draws_left = _MOST_DRAWS if still else 0
        self._owners: dict[int, list[int]] = {}
        for position, param in enumerate(params):
            self._owners.setdefault(storage_id(param), []).append(position)
        self._saved: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}

    def undo(self) -> None:
        with torch.inference_mode():  # it may write any tensor
            for tensor, saved in reversed(self._saved.values()):
                tensor.data.copy_(saved)
        for generator, state in self._generators.values():
            generator.set_state(state)

    def refuse_collective(self) -> None:
        """The other processes are not probing, so it would hang or meet the wrong partner."""
        self._effects.collective = True
        raise RuntimeError("it communicates with other processes, which a probe cannot do")

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if "c10d" in getattr(func, "namespace", ""):
            self.refuse_collective()
        names, writes, random, allocates = _describe(func)
        named = {**dict(zip(names, args, strict=False)), **kwargs} if writes or random else {}
        if writes and self._own is not None and named.get("training", True):
            for tensor in tensors_in([named.get(name) for name in writes]):
                self._save(tensor, self._own)
        result = self._draw(func, named) if random else func(*args, **kwargs)
        for tensor in [result] if isinstance(result, Tensor) else tensors_in(result):
            if tensor.is_floating_point():
                self.epsilon = max(self.epsilon, torch.finfo(tensor.dtype).eps)
            if allocates and self._own is not None:
                self._own.add(storage_id(tensor))
        return result

    def _save(self, tensor: Tensor, own: set[int]) -> None:
        storage = storage_id(tensor)
        if not storage or not tensor.numel() or (storage in own and storage not in self._owners):
            return
        self._effects.written.update(self._owners.get(storage, ()))
        self.wrote_outside |= storage not in self._owners
        key = storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        if key not in self._saved:
            self._saved[key] = tensor, tensor.detach().clone()

    def _draw(self, func: Any, named: dict[str, Any]) -> Any:
        generator = named.get("generator")
        if generator is not None:
            self._generators.setdefault(generator_id(generator), (generator, generator.get_state()))
            self._effects.generators[generator_id(generator)] = generator
            self._effects.draws_on_host = True
        name = func.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
        still, self._draws_left = self._draws_left > 0, self._draws_left - 1
        for rate in ("dropout_p", "dropout", "p" if "dropout" in name else ""):
            self._effects.dropout |= bool(named.get(rate))
            if still and rate in named:
                named[rate] = 0.0
        positional = [named.pop("self")] if "self" in named else []
        result = func(*positional, **named)
        if in_checkpoint():
            self._effects.draws_in_checkpoint.add(tensors_in(result)[0].device.type)
        if not still:
            return result
        if name in _STILL:
            result.fill_(_STILL[name])
        elif name == "uniform":
            result.fill_((named.get("from", 0) + named.get("to", 1)) / 2)
        elif name in ("randint", "random"):
            result.fill_(named.get("low", named.get("from", 0)))
        elif name == "randperm":
            result.copy_(result.sort().values)
        elif name == "multinomial":
            count = 1 if named.get("replacement") else result.shape[-1]
            result.copy_(positional[0].topk(count).indices)
        return result


def refuse_in_probe() -> None:
    """This guards communication that an `OpMonitor` cannot see."""
    for mode in dispatch_modes():
        if isinstance(mode, OpMonitor):
            mode.refuse_collective()


@functools.cache
def _describe(func: Any) -> tuple[list[str], list[str], bool, bool]:
    """This gives an operation's arguments, those it writes, and whether it draws and allocates."""
    schema = schema_of(func)
    if schema is None:
        return [], [], False, True
    names = [p.name for p in schema.arguments]
    writes = [
        p.name for p in schema.arguments if p.alias_info is not None and p.alias_info.is_write
    ]
    if torch.Tag.inplace_view in func.tags:
        writes = []  # it changes a handle, and no data
    if "batch_norm" in schema.name and "training" in names and "backward" not in schema.name:
        writes += ["running_mean", "running_var"]  # the schemas do not admit it
    fresh = "lift_fresh" in schema.name or all(r.alias_info is None for r in schema.returns)
    return names, writes, torch.Tag.nondeterministic_seeded in func.tags, fresh


class Sandbox:
    """A sandbox makes throwaway replicas on one device."""

    def __init__(
        self, snapshot: ModuleSnapshot, device: torch.device, effects: SideEffects
    ) -> None:
        self.device, self._snapshot, self._effects = device, snapshot, effects
        self._params = send_all(snapshot.params, device)
        self._state = FlatBuffers.pack(snapshot.buffers).to(device)
        self._own: set[int] = set()  # storages that nobody else has
        self._handed: list[Tensor] = []  # the latest replica's parameters

    def replica(self) -> Replica:
        pairs = zip(self._params, self._snapshot.params, strict=True)
        params = [copy.data.requires_grad_(original.requires_grad) for copy, original in pairs]
        buffers = self._state.to(self.device, copy=True).unpack()
        self._own.update(map(storage_id, buffers))
        self._handed = params
        return Replica(self._snapshot, params, buffers)

    def inputs(self, leaves: Leaves) -> Leaves:
        """The results are copies that are cut off from the user's graph."""

        def copy(tensor: Tensor) -> Tensor:
            moved = send(tensor.detach(), self.device).clone()
            self._own.add(storage_id(moved))
            return moved.requires_grad_(tensor.requires_grad)

        copies: Leaves = map_tensors(leaves, copy)
        return copies

    @contextlib.contextmanager
    def watched(self, *, still: bool, in_loss: bool = False) -> Iterator[OpMonitor]:
        """Afterwards the user's tensors and the random state are as they were."""
        monitor = OpMonitor(self._params, self._effects, still=still, own=self._own)
        state = RandomState(self.device, host=True)
        try:
            with monitor:
                yield monitor
        finally:
            drew = state.device_has_drawn()
            self._effects.draws_on_device |= drew
            self._effects.draws_on_host |= state.host_has_drawn() or (drew and self.device == CPU)
            self._effects.loss_writes_outside |= in_loss and monitor.wrote_outside
            self._effects.written.update(self._rebound())
            state.restore()
            monitor.undo()

    def _rebound(self) -> list[int]:
        """These parameters were given other data, as in `p.data = ...`, which is no operation."""
        pairs = enumerate(zip(self._handed, self._params, strict=False))
        moved = [k for k, (now, before) in pairs if storage_id(now) != storage_id(before)]
        # cuDNN moves an RNN's parameters into one block, with their values unchanged.
        rnns = [m for m in self._snapshot.modules if moved and isinstance(m, torch.nn.RNNBase)]
        flattened = {id(param) for rnn in rnns for param in rnn.parameters()}
        return [k for k in moved if id(self._snapshot.params[k]) not in flattened]
