"""This module names the torch functions that losses are made of, in all their spellings."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from balancedp._torch_compat import constant_when_compiled

LABEL_LOSSES = frozenset({"cross_entropy", "nll_loss", "linear_cross_entropy"})
ROW_LOSSES = frozenset(
    {
        *("cosine_embedding_loss", "multi_margin_loss", "multilabel_margin_loss"),
        *("multilabel_soft_margin_loss", "triplet_margin_loss"),
        "triplet_margin_with_distance_loss",
    }
)
SUMS = frozenset({"sum", "nansum", "count_nonzero", "dot"})
SELECTIONS = frozenset({"topk", "kthvalue", "sort", "argsort"})
# Along the batch, these make one sample's result depend on the others.
ALONG_A_DIMENSION = SELECTIONS | {
    *("median", "nanmedian", "quantile", "nanquantile", "sum", "mean", "std", "var"),
    *("std_mean", "var_mean", "logsumexp", "cumsum", "softmax", "log_softmax"),
}
# These often do so too. They are no proof, but one that is new calls for a probe.
REARRANGING = frozenset({"bincount", "histc", "unique", "roll", "flip", "cdist", "pdist"})
ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "rdiv", "compare", "clamp", "maximum"})

_SPELLINGS = {
    "add": "radd iadd",
    "sub": "subtract isub",
    "mul": "multiply rmul imul",
    "div": "divide true_divide truediv idiv itruediv",
    "rdiv": "rtruediv",
    "neg": "negative",
    "compare": "gt ge lt le",
    "clamp": "clip clamp_min",
    "maximum": "max",
    "stack": "cat concat hstack",
    "copy": "clone detach to type type_as float double half bfloat16 int long cpu cuda contiguous "
    "view view_as reshape flatten squeeze unsqueeze",
}
_OPS = {name: op for op, names in _SPELLINGS.items() for name in names.split()}
_AUGMENTED = frozenset({"iadd", "isub", "imul", "idiv", "itruediv", "ipow", "setitem"})


@constant_when_compiled
def identify(func: Callable[..., Any]) -> tuple[str, bool, tuple[str, ...]]:
    """The result has an op's name, and whether it overwrites its first operand.

    For a loss of torch's, it ends with the names of the parameters.
    """
    name = getattr(func, "__name__", "")
    return _identify(name, getattr(F, name, None) is func)


@functools.cache
def _identify(name: str, functional: bool) -> tuple[str, bool, tuple[str, ...]]:
    bare, parameters = name.strip("_"), tuple[str, ...]()
    if functional and inspect.isfunction(function := getattr(F, name)):
        parameters = tuple(inspect.signature(function).parameters)
    op = "fresh" if bare.startswith("new_") or bare.endswith("_like") else _OPS.get(bare, bare)
    in_place = bare in _AUGMENTED or (name == f"{bare}_" and bare != "requires_grad")
    return op, in_place, parameters if "reduction" in parameters else ()


def dimensions(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """These are the dimensions of a float tensor that an op of `ALONG_A_DIMENSION` runs along.

    Integers are sorted and counted to route samples, which leaves their results alone.
    """
    first = args[0] if args else None
    if not (isinstance(first, Tensor) and first.dim() > 0 and first.is_floating_point()):
        return []
    position = 2 if op in ("topk", "kthvalue", "quantile", "nanquantile") else 1
    default = args[position] if len(args) > position else -1 if op in SELECTIONS else None
    given = kwargs.get("dim", kwargs.get("axis", default))
    dims = list(range(first.dim())) if given is None or isinstance(given, bool) else given
    dims = dims if isinstance(dims, list | tuple) else [dims]
    if op in ("sum", "mean") and len(dims) == first.dim() and not kwargs.get("keepdim"):
        return []  # that is how a loss ends
    return [dim % first.dim() for dim in dims]
