"""This module words what the user is told where a split may not give the whole batch's result.

No advice here may silence a warning while the result stays wrong.
"""

from balancedp.batch.formula import Scaling
from balancedp.batch.rules import output_name
from balancedp.batch.tree import Path

_IN_LOSS_FN = 'compute it in loss_fn, which can take the whole batch (reduction="gather")'
_ARGUMENTS = "if an argument must not be cut, pass batch_dims"


def unknown_coefficient(path: Path) -> str:
    return (
        f"{output_name(path)} is not seen to be a row for each sample, a mean or a sum. If it "
        f"depends on the batch as a whole, {_IN_LOSS_FN}; if it is a mean, give its denominator "
        f"with loss_count; {_ARGUMENTS}."
    )


def unchecked(path: Path, scaling: Scaling) -> str:
    name = output_name(path)
    if scaling is Scaling.CONSTANT:
        return (
            f"The pieces of the batch make {name} with other numbers, perhaps random ones, so it "
            f"is averaged by samples. Draw them before the call, or {_IN_LOSS_FN}."
        )
    if scaling is Scaling.OPAQUE:
        return (
            f"The denominator of {name} cannot be seen. It fitted a few samples, but a mask or "
            f"padding could make it wrong. Give it with loss_count, or {_IN_LOSS_FN}."
        )
    return (
        f"A part of {name} is no mean or sum over the samples, as with a top-k, a statistic of the "
        "batch or a function of a mean. Each piece computes its own, so the result can differ "
        f"from the whole batch's. Return what it is made from, and {_IN_LOSS_FN}."
    )


def fails_on_a_few(error: str) -> str:
    return (
        f"the module fails on a few samples ({error}). If it needs them in groups, pass "
        f"multiple_of; {_ARGUMENTS}."
    )


def fails_on_pieces(error: str) -> str:
    return (
        f"the module fails on the pieces that were planned ({error}). If it needs samples in "
        f"groups, pass multiple_of; {_ARGUMENTS}."
    )


def mixes_samples(path: Path) -> str:
    return (
        f"the rows of {output_name(path)} change with the other samples in the piece, so they "
        "differ from the whole batch's. If an argument that all samples share was cut, pass "
        "batch_dims; if forward mixes samples, move that into loss_fn, or give the size of its "
        "groups with multiple_of."
    )


def reorders_rows(path: Path) -> str:
    return (
        f"the rows of {output_name(path)} do not go sample by sample, so they come back in another "
        "order than the whole batch's. Do not flatten the batch into an earlier dimension in "
        "forward; flatten the result instead."
    )
