"""This module runs micro-batches under an ordinary backward, which computes each one again."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.rules import Piece
from balancedp.batch.tree import tensors_in, with_tensors
from balancedp.comm.copies import send
from balancedp.comm.gradients import Gradients
from balancedp.comm.incoming import IncomingParams
from balancedp.hardware.devices import CPU
from balancedp.hardware.randomness import RandomState
from balancedp.request.request import OutputSpec, Request
from balancedp.runtime.device_step import DeviceStep, forward_piece
from balancedp.runtime.replay_check import ReplayCheck, different_results, fingerprint
from balancedp.runtime.shard import GradAccumulator, Shard
from balancedp.runtime.workers import blame

_HOST_GENERATORS = threading.RLock()  # autograd's device threads replay at the same time


@dataclass(frozen=True)
class _Record:
    """A record has what it takes to run one piece again, and to check its results."""

    start: int
    size: int
    random: RandomState
    tracked: list[int]  # which of the result's tensors take a gradient
    shapes: list[torch.Size]
    fingerprints: dict[int, Tensor]  # of the tracked ones


def forward_for_recompute(step: DeviceStep) -> list[Piece]:
    """This runs the shard's pieces, and gives their results a backward with no saved graph."""
    shard, effects = step.shard, step.call.effects

    def run(start: int, size: int) -> tuple[Piece, _Record]:
        generators = list(effects.generators.values())
        random = RandomState(shard.device, host=effects.draws_on_host, others=generators)
        random.restore()  # this reseeds cuDNN's RNN dropout, as it will before the replay
        piece, replica, accept = step.forward(shard, start, size)
        replica.release()
        tensors = tensors_in(piece.value, result=True)
        tracked = [k for k, tensor in enumerate(tensors) if tensor.requires_grad]
        shapes = [tensor.shape for tensor in tensors]
        record = _Record(
            start, size, random, tracked, shapes, {k: fingerprint(tensors[k]) for k in tracked}
        )
        piece.value = step.detached(piece.value)
        accept()
        return piece, record

    outcomes = step.each_piece(run, elastic=True)
    results = [tensors_in(piece.value, result=True) for piece, _ in outcomes]
    records = [record for _, record in outcomes]
    loose = [row[k] for row, record in zip(results, records, strict=True) for k in record.tracked]
    if loose:
        sources = shard.sources
        # The sources are saved with the node instead, so that backward frees them.
        emptied = shard.with_sources([torch.empty(0)] * len(sources))
        emptied = replace(emptied, incoming=IncomingParams([]))
        shared = effects.draws_on_host or effects.forward_ad or shard.device == CPU
        request, spec = step.call.request, replace(step.schedule.spec, mixing=None)
        alone = effects.race_in_backward(request.settings.devices)
        request = replace(request, snapshot=request.snapshot.pinned())
        replay = _Replay(request, spec, emptied, records, shared, effects.external, alone)
        # The node must run even if no source needs a gradient.
        anchor = torch.empty(0, requires_grad=effects.external)
        tied = iter(_Recompute.apply(replay, loose, anchor, *sources))
        for (piece, record), row in zip(outcomes, results, strict=True):
            for k in record.tracked:
                row[k] = next(tied)
            piece.value = with_tensors(piece.value, row, result=True)
    return [piece for piece, _ in outcomes]


@dataclass(frozen=True)
class _Replay:
    """A replay computes a shard's pieces again, one at a time, and sums their gradients."""

    request: Request
    spec: OutputSpec
    shard: Shard
    records: list[_Record]
    shared: bool  # it uses generators, or a dual level, that other devices' replays use too
    external: bool
    alone: bool  # its backward passes set those generators too

    def gradients(self, sources: Sequence[Tensor], grads: Sequence[Tensor | None]) -> Gradients:
        needed = [source.requires_grad for source in sources]
        if torch.is_grad_enabled():
            return self._differentiable(sources, needed, grads)
        accumulator = GradAccumulator(sources, needed)
        for roots, seeds in self._passes(accumulator.leaves, grads):
            # An external tensor may have a graph of its own, which every piece goes through.
            torch.autograd.backward(roots, seeds, retain_graph=self.external)
            accumulator.keep()
        return accumulator.sums

    def _differentiable(
        self, sources: Sequence[Tensor], needed: list[bool], grads: Sequence[Tensor | None]
    ) -> Gradients:
        """Under create_graph, every piece's graph stays alive."""
        handles = [source.view_as(source) if source.requires_grad else source for source in sources]
        wanted = [k for k, need in enumerate(needed) if need]
        sums: Gradients = [None] * len(sources)
        for roots, seeds in self._passes(handles, grads) if wanted else ():
            inputs = [handles[k] for k in wanted]
            found = torch.autograd.grad(roots, inputs, seeds, create_graph=True, allow_unused=True)
            for k, grad in zip(wanted, found, strict=True):
                total = sums[k]
                sums[k] = grad if total is None else total if grad is None else total + grad
        return sums

    def _passes(
        self, sources: Sequence[Tensor], grads: Sequence[Tensor | None]
    ) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Each piece that has a gradient runs again, and yields its results and their gradients."""
        shard, remaining = self.shard.with_sources(sources), iter(grads)
        check, wanted = ReplayCheck(self.request, shard.device), []
        for record in self.records:
            pairs = [(k, grad) for k in record.tracked if (grad := next(remaining)) is not None]
            wanted += [(record, pairs)] if pairs else []
        for record, pairs in wanted:
            lock = _HOST_GENERATORS if self.shared else contextlib.nullcontext()
            with lock, record.random.replayed(), torch.enable_grad():
                piece, replica = forward_piece(
                    self.request, self.spec, shard, record.start, record.size
                )
            tensors = tensors_in(piece.value, result=True)
            if [tensor.shape for tensor in tensors] != record.shapes:
                raise different_results("shapes")
            for k, _ in pairs:
                check.add(k, record.fingerprints[k], tensors[k])
            if self.external or record is wanted[-1][0]:
                check.send()
            if self.external:  # such a tensor gets its gradient from each piece at once
                check.conclude()
            roots = [tensors[k] for k, _ in pairs]
            yield roots, [send(grad, tensors[k].device) for k, grad in pairs]
            replica.release()
            roots.clear()
            del piece, replica, tensors  # before the next piece needs the room
        check.conclude()


class _Recompute(torch.autograd.Function):
    """This node stands in for the graphs of a shard's pieces. Its backward runs their replay."""

    @staticmethod
    def forward(
        ctx: Any, replay: _Replay, results: list[Tensor], anchor: Tensor, *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.replay = replay
        ctx.save_for_backward(*sources)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        replay: _Replay = ctx.replay
        device = replay.shard.device
        try:
            with (
                _HOST_GENERATORS if replay.alone else contextlib.nullcontext(),
                replay.request.caller.streams.entered(device),
                replay.request.caller.default_device(device),
                torch.autograd.set_multithreading_enabled(False),
            ):
                return None, None, None, *replay.gradients(ctx.saved_tensors, grads)
        except Exception as error:
            blame(error, f"{device}, device_ids[{replay.shard.device_index}]")
            raise
