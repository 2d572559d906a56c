"""This module runs a batch both split and whole on a replica, and compares the two."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from balancedp._torch_compat import buffers_of
from balancedp.batch.graph import leaves_behind
from balancedp.batch.rules import find_loss, output_name
from balancedp.batch.tree import Path, map_tensors, walk
from balancedp.batchnorm.interception import variance_floor
from balancedp.batchnorm.pooling import uses_batch_statistics
from balancedp.hardware.randomness import RandomState
from balancedp.planning.plan import Plan
from balancedp.pooling.bare import fetching
from balancedp.probe.monitor import OpMonitor
from balancedp.probe.sandbox import Sandbox
from balancedp.probe.side_effects import SideEffects
from balancedp.replica.changes import was_rebuilt
from balancedp.replica.imprint import Imprint, put
from balancedp.replica.replica import Replica
from balancedp.replica.snapshot import ModuleSnapshot
from balancedp.request.request import Goal, Request

# It runs the batch split on the replica, and gives the result, the plan, and any warnings.
RunSplit = Callable[[Replica, tuple[Any, ...], dict[str, Any]], tuple[Any, Plan, list[str]]]
_MOST_SCALARS = 4  # that each get a backward pass of their own
_CAUSES = (
    "Usual causes: forward mixes the samples of a batch; a mean has a denominator that the "
    'wrapper cannot see (pass loss_count, or reduction="gather"); an argument is cut that '
    "should be shared, or the reverse (pass batch_dims)."
)


@dataclass(frozen=True)
class Verdict:
    """A verdict says whether the split batch matched the whole one.

    Errors are relative, in the Euclidean norm.
    """

    ok: bool
    gradient_error: float
    output_error: float
    explanation: str

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.explanation


def held_still() -> OpMonitor:
    return OpMonitor((), SideEffects(), still=True)


def compare(request: Request, size: int, run_split: RunSplit) -> Verdict:
    """The comparison uses the first `size` samples."""
    batch, settings, effects = request.batch, request.settings, SideEffects()
    sandbox = Sandbox(request, settings.first_device, effects, spread=settings.pool_memory)
    whole_leaves = batch.leaves if batch.layout.doubt else batch.shard(0, 0, size)
    replica = sandbox.replica(private=True)
    with contextlib.ExitStack() as stack:
        stack.callback(replica.release)
        for device in set(settings.devices):
            stack.callback(RandomState(device, host=True).restore)
        with sandbox.watched(still=True) as monitor, contextlib.ExitStack() as unsplit:
            if request.snapshot.batch_norm:
                _freeze_batchnorm(request, replica, sandbox.inputs(whole_leaves))
            restore = _saved(request.snapshot, replica)
            unsplit.enter_context(_fetching(request, replica))
            leaves = map_tensors(sandbox.inputs(whole_leaves), Tensor.clone)
            result, target = request.forward(replica.module, leaves)
            if request.goal is Goal.LOSS:
                result = replica.loss_fn(result, *target)
            expected = _floats(result)
            objectives = _objectives(expected, result if request.goal is Goal.LOSS else None)
            stack.enter_context(_gradients_kept(expected))
            wanted = [_gradients(request, replica, expected, each) for each in objectives]
        expected = {path: tensor.detach() for path, tensor in expected.items()}
        del result, leaves, target
        buffers = _buffer_values(request.snapshot, replica)
        restore()
        before = _buffer_values(request.snapshot, replica)
        for position in effects.written:
            replica.params[position].data = replica.params[position].detach().clone()

        def cut_off(tensor: Tensor) -> Tensor:
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)

        arguments = batch.arguments(map_tensors(batch.piece(batch.leaves, 0, size), cut_off))
        result, plan, notes = run_split(replica, *arguments)
        actual = {
            path: _as_one(tensor, expected[path])
            for path, tensor in _floats(result).items()
            if path in expected
        }
        errors = {p: _error([actual.get(p)], [tensor]) for p, tensor in expected.items()}
        after = _buffer_values(request.snapshot, replica)
        differing = {
            name: _update_error(before.get(name), after.get(name), whole)
            for name, whole in buffers.items()
        }
        gradient_error = math.inf
        if all(p in actual and actual[p].shape == t.shape for p, t in expected.items()):
            with held_still():
                found = [_gradients(request, replica, actual, each) for each in objectives]
            gradient_error = max(map(_error, found, wanted), default=0.0)
    tolerance = _tolerance(monitor.epsilon)
    return _verdict(request, effects, plan, errors, gradient_error, differing, tolerance, notes)


def _fetching(request: Request, replica: Replica) -> contextlib.AbstractContextManager[Any]:
    if not request.settings.pool_memory:
        return contextlib.nullcontext()
    modules = [each for each in (replica.module, replica.loss_fn) if isinstance(each, nn.Module)]
    return fetching(nn.ModuleList(modules), request.settings.first_device)


def _saved(snapshot: ModuleSnapshot, replica: Replica) -> Callable[[], None]:
    """The result puts the replica's buffers, attributes and containers back."""
    values = [tensor.clone() for tensor in replica.buffers]
    modules = [replica.modules[k] for k in snapshot.unscripted]
    containers = [own for _, _, own in replica.containers]
    imprint = Imprint([*map(vars, modules), *map(buffers_of, modules), *containers])

    def restore() -> None:
        rebuilt = was_rebuilt(snapshot, replica)
        for k, key, old, new in imprint.edits():
            if not (rebuilt and isinstance(new, bool)):  # it may stand for the hooks, which stay
                put(imprint.containers[k], key, old)
        for tensor, value in zip(replica.buffers, values, strict=True):
            tensor.data = value

    return restore


def _buffer_values(snapshot: ModuleSnapshot, replica: Replica) -> dict[str, Tensor]:
    """These are copies on the host, by name, and include plain attributes that replicas copy."""
    found = dict(zip(snapshot.buffer_names, replica.buffers, strict=True))
    for prefix, module in zip(snapshot.prefixes, replica.modules, strict=True):
        plain = {name: value for name, value in vars(module).items() if prefix + name in found}
        found |= {prefix + k: value for k, value in (*plain.items(), *buffers_of(module).items())}
    return {name: t.detach().to("cpu", copy=True) for name, t in found.items() if type(t) is Tensor}


def _update_error(before: Tensor | None, split: Tensor | None, whole: Tensor) -> float:
    """The error is relative to the update, which a slow average makes far less than the value."""
    if split is None or whole.is_quantized:
        return 0.0  # it is a stored result, which warns when it is read
    error = _error([split], [whole])
    rounding = 4 * torch.finfo(whole.dtype).eps if whole.is_floating_point() else 0.0
    if error <= rounding or before is None:
        return error
    return error / min(1.0, _error([before], [whole]) or 1.0)


def _freeze_batchnorm(request: Request, replica: Replica, leaves: list[Any]) -> None:
    """The layers keep this batch's statistics: fresh running ones can overflow a deep network."""
    layers: list[Any] = [module for module in replica.modules if uses_batch_statistics(module)]
    for layer in layers:
        like = layer.weight if layer.weight is not None else next(iter(replica.params), None)
        blank = torch.ones(layer.num_features, device=request.settings.first_device)
        if layer.running_mean is None:
            layer.running_mean = blank.to(blank.dtype if like is None else like.dtype)
            layer.running_var = layer.running_mean.clone()
        layer.training, layer.track_running_stats, layer.momentum = True, True, 1.0
    with torch.no_grad(), _fetching(request, replica):
        request.forward(replica.module, leaves)
    for layer in layers:
        layer.training = False
        layer.running_var += variance_floor(layer.running_mean)


def _floats(result: Any) -> dict[Path, Tensor]:
    tensors = ((p, leaf) for p, leaf in walk(result, result=True) if isinstance(leaf, Tensor))
    return {p: t for p, t in tensors if t.is_floating_point() or t.is_complex()}


def _objectives(outputs: dict[Path, Tensor], loss_result: Any) -> list[list[Path]]:
    """Scalars go apart: beside a large output, a loss's gradient would not show."""
    tracked = [path for path, tensor in outputs.items() if tensor.requires_grad]
    with contextlib.suppress(ValueError):
        path = find_loss(loss_result, "loss_fn")[0]
        return [[path]] if path in tracked else []
    scalars = [path for path in tracked if outputs[path].numel() == 1][:_MOST_SCALARS]
    others = [path for path in tracked if path not in scalars]
    return [[path] for path in scalars] + ([others] if others else [])


@contextlib.contextmanager
def _gradients_kept(outputs: dict[Path, Tensor]) -> Iterator[None]:
    """A loss may reach tensors of the user's that have no stand-in."""
    roots = [tensor for tensor in outputs.values() if tensor.requires_grad]
    kept = [(leaf, leaf.grad) for leaf in leaves_behind(roots)]
    del outputs, roots
    for leaf, _ in kept:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, grad in kept:
            leaf.grad = grad


def _gradients(
    request: Request, replica: Replica, outputs: dict[Path, Tensor], paths: list[Path]
) -> list[Tensor | None]:
    roots = [outputs[path] for path in paths if outputs[path].requires_grad]
    # Any fixed pattern will do that differs from sample to sample.
    seeds = [
        torch.arange(r.numel(), device=r.device).cos().view(r.shape).to(r.dtype) for r in roots
    ]
    with request.caller.autocast(enabled=False):
        torch.autograd.backward(roots, seeds, retain_graph=True)
    grads = [None if param.grad is None else param.grad.cpu() for param in replica.params]
    for param in replica.params:
        param.grad = None
    return grads


def _as_one(split: Tensor, whole: Tensor) -> Tensor:
    """The user would average or add the devices' parts, so this does whichever is right."""
    if split.shape == whole.shape or not whole.numel() or split.numel() % whole.numel():
        return split
    rows = split.reshape(-1, *whole.shape)
    return min(rows.mean(0), rows.sum(0), key=lambda total: _error([total], [whole]))


def _error(actual: list[Tensor | None], expected: list[Tensor | None]) -> float:
    difference = size = 0.0
    for pair in zip(actual, expected, strict=True):
        found = [t.detach().cpu().to_dense() for t in pair if t is not None]
        if not found:
            continue
        wide = torch.promote_types(found[0].dtype, torch.float64)
        ours, theirs = (found.pop(0).to(wide) if t is not None else None for t in pair)
        if ours is None or theirs is None:
            known = theirs if ours is None else ours
            assert known is not None
            ours, theirs = (torch.zeros_like(known) if t is None else t for t in (ours, theirs))
        if ours.shape != theirs.shape:
            return math.inf
        # Masked logits are infinite in both.
        agree = (ours == theirs) | (ours.isnan() & theirs.isnan())
        difference += float((ours - theirs).masked_fill(agree, 0).abs().square().sum())
        size += float(theirs[theirs.isfinite()].abs().square().sum())
    error = math.sqrt(difference / size) if size else math.inf if difference else 0.0
    return math.inf if math.isnan(error) else error


def _tolerance(epsilon: float) -> float:
    if epsilon > torch.finfo(torch.float32).eps:
        return max(1e-2, 8 * epsilon)
    if epsilon > torch.finfo(torch.float64).eps:
        return 5e-4
    return 1e-8


def _verdict(
    request: Request,
    effects: SideEffects,
    plan: Plan,
    errors: dict[Path, float],
    gradient_error: float,
    buffer_errors: dict[str, float],
    tolerance: float,
    notes: list[str],
) -> Verdict:
    output_error = max(errors.values(), default=0.0)
    buffers = [name for name, error in buffer_errors.items() if error > tolerance]
    results_match = max(output_error, gradient_error) <= tolerance
    ok = results_match and not buffers
    pieces = [size for sizes in plan.micro_batches for size in sizes]
    lines = [
        f"{'OK' if ok else 'Not OK'}: {sum(pieces)} of {request.batch.size} samples, in pieces of "
        f"{pieces}, {'match' if ok else 'do not match'} one pass on one device.",
        f"Relative error: gradients {gradient_error:.1e}, outputs {output_error:.1e}; the "
        f"tolerance at this precision is {tolerance:.0e}.",
    ]
    if len(pieces) < 2:
        lines.append("The batch ran as one piece, so this says nothing about splitting it.")
    lines += [f"It differs in {output_name(p)}." for p, e in errors.items() if e > tolerance][:3]
    lines += [] if results_match else [_CAUSES]
    lines += [f"It leaves other values in buffer {name!r}." for name in buffers[:3]]
    if effects.draws_on_device or effects.draws_on_host or effects.dropout:
        lines.append("Random draws were held still. In training each piece draws its own.")
    if request.snapshot.batch_norm:
        over = (
            "the whole batch" if request.synchronised else "each piece, unless sync_batchnorm=True"
        )
        lines.append(f"BatchNorm was frozen. In training it normalises over {over}.")
    return Verdict(ok, gradient_error, output_error, "\n".join(lines + notes))
