"""This module tests whether a sample's rows are the same whatever else is in its piece."""

from typing import Any

from torch import Tensor

from balancedp.batch.infer import RuleInference
from balancedp.batch.scalars import error_of
from balancedp.batch.tree import tensors_in
from balancedp.probe.advice import mixes_samples, reorders_rows

MARGIN = 5  # times a mean's tolerance, since single elements round more
_MOST_ELEMENTS = 1 << 20  # of each output


def why_rows_differ(inference: RuleInference, tolerance: float) -> str | None:
    for path, apart, together in inference.rows():
        if together.is_floating_point() and _error(apart, together) > MARGIN * tolerance:
            in_order = (t.to_dense().flatten().sort().values for t in (apart, together))
            is_reordered = inference.rules[path].rows > 1 and _error(*in_order) <= 2 * tolerance
            return reorders_rows(path) if is_reordered else mixes_samples(path)
    return None


def difference(first: Any, second: Any) -> float:
    """This is the largest relative error among two results' floating-point tensors."""
    pairs = zip(tensors_in(first, result=True), tensors_in(second, result=True), strict=False)
    errors = [_error(a, b) for a, b in pairs if a.shape == b.shape and a.is_floating_point()]
    return max(errors, default=0.0)


def _error(actual: Tensor, expected: Tensor) -> float:
    step = expected.numel() // _MOST_ELEMENTS | 1
    return error_of(actual.to_dense().flatten()[::step], expected.to_dense().flatten()[::step])
