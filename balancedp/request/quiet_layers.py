"""This module spares all pieces but the first the tracer, in layers that never make a scalar.

A mode can double the host's time for an op. A scalar that starts to come from such a layer is one
of unknown origin, which sends the call back to the probe.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import nn

from balancedp._torch_compat import innermost_function_mode
from balancedp.batch.tracing import ScalarTracer
from balancedp.replica.snapshot import ModuleSnapshot

_LEAST_MODULES = 8  # in a layer; for fewer, its hooks would cost more than they save


def eventful_positions(modules: Sequence[nn.Module], ids: Collection[int]) -> frozenset[int]:
    """The root always counts, since an empty result would say that nothing is known."""
    return frozenset(k for k, module in enumerate(modules) if not k or id(module) in ids)


def quiet_layers(snapshot: ModuleSnapshot, eventful: Collection[int]) -> list[int]:
    """These are the largest modules with nothing `eventful` in them. All go by their positions."""
    positions = {id(module): k for k, module in enumerate(snapshot.modules)}
    children = [
        [positions[id(child)] for child in record.children.values() if child is not None]
        for record in snapshot.records
    ]
    found, pending, seen = [], [0], set[int]()
    while pending:
        inside = _reach(k := pending.pop(), children)
        if len(inside) < _LEAST_MODULES or k in seen or snapshot.records[k].scripted:
            continue
        seen.add(k)
        is_called = type(snapshot.modules[k]).forward is not nn.Module.forward
        if k and is_called and inside.isdisjoint(eventful):
            found.append(k)
        else:
            pending += children[k]
    return found


def _reach(start: int, children: Sequence[Sequence[int]]) -> set[int]:
    found, new = set[int](), {start}
    while new:
        found |= new
        new = {child for k in new for child in children[k]} - found
    return found


@contextlib.contextmanager
def untraced(tracer: ScalarTracer, layers: Sequence[nn.Module]) -> Iterator[None]:
    """Inside this context, `tracer` steps aside while one of `layers` runs."""
    paused: list[nn.Module] = []

    def pause(layer: nn.Module, _: object) -> None:
        if not (paused or torch.compiler.is_compiling()) and innermost_function_mode() is tracer:
            paused.append(layer)
            tracer.__exit__(None, None, None)

    def resume(layer: nn.Module, *_: object) -> None:
        if paused and paused[0] is layer:
            paused.clear()
            tracer.__enter__()  # type: ignore[no-untyped-call]

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(pause))
            stack.enter_context(layer.register_forward_hook(resume, prepend=True, always_call=True))
            stack.callback(resume, layer)  # those hooks do not run after a BaseException
        yield
