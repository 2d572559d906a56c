"""This module tests whether a sample's rows are the same whatever else is in its piece."""

from collections.abc import Callable

from torch import Tensor

from balancedp.batch.infer import RuleInference
from balancedp.batch.scalars import error_of
from balancedp.batch.tree import walk
from balancedp.probe.advice import mixes_samples, reorders_rows
from balancedp.probe.dry_run import DryRunOutput

_MARGIN = 5  # times a scalar's tolerance, since single elements round more than their mean
_MOST_ELEMENTS = 1 << 20  # of each output


def why_rows_differ(
    inference: RuleInference, tolerance: float, run_union: Callable[..., DryRunOutput]
) -> str | None:
    limit = _MARGIN * tolerance
    for path, apart, together in inference.rows():
        if not together.is_floating_point() or _error(apart, together) <= limit:
            continue
        # Some draws cannot be held still, and those need no warning.
        again = dict(walk(run_union(other_draws=True).trial.value, result=True))[path]
        if again.shape != together.shape or _error(again, together) > limit / _MARGIN:
            continue
        in_order = (t.to_dense().flatten().sort().values for t in (apart, together))
        is_reordered = inference.rules[path].rows > 1 and _error(*in_order) <= 2 * tolerance
        return reorders_rows(path) if is_reordered else mixes_samples(path)
    return None


def _error(actual: Tensor, expected: Tensor) -> float:
    step = expected.numel() // _MOST_ELEMENTS | 1
    return error_of(actual.to_dense().flatten()[::step], expected.to_dense().flatten()[::step])
