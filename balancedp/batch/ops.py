"""This module names the torch functions that losses are made of, in all their spellings."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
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
NORMS = frozenset({"norm", "linalg_norm", "linalg_vector_norm", "normalize"})
PRODUCTS = frozenset({"matmul", "mm"})
# Along the batch, these make one sample's result depend on the others.
ALONG_A_DIMENSION = SELECTIONS | {
    *("median", "nanmedian", "quantile", "nanquantile", "sum", "mean", "std", "var"),
    *("std_mean", "var_mean", "logsumexp", "cumsum", "softmax", "log_softmax"),
    *("amax", "amin", "maximum", "min", "prod", "cumprod", "logcumsumexp"),
    *NORMS,
}
# These often do so too. They are no proof, but one that is new calls for a probe.
REARRANGING = frozenset(
    {
        *("bincount", "histc", "unique", "roll", "flip", "cdist", "pdist"),
        *("searchsorted", "repeat_interleave", "segment_reduce"),
    }
)
ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "rdiv", "compare", "clamp", "maximum"})

_TO_A_SCALAR = NORMS - {"normalize"} | {"sum", "mean", "amax", "amin", "maximum", "min", "prod"}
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


@functools.lru_cache(maxsize=4096)
def is_uneventful(name: str) -> bool:
    """This is true of an op that matters only if it takes or gives a scalar."""
    op = _identify(name, False)[0]
    kinds = ALONG_A_DIMENSION, REARRANGING, PRODUCTS, LABEL_LOSSES, ("stack",)
    return not any(op in kind for kind in kinds)


def may_mix(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """This is true if the op could make one sample's result depend on another's."""
    if op in ALONG_A_DIMENSION:
        return 0 in dimensions(op, args, kwargs)
    return op in REARRANGING or pairs_rows(op, args)


def pairs_rows(op: str, args: tuple[Any, ...]) -> bool:
    """This is true of `a @ b.T`, which has an entry for each pair of rows."""
    if op not in PRODUCTS or len(args) != 2 or not isinstance(args[1], Tensor):
        return False
    return args[1].dim() == 2 and args[1].layout == torch.strided and args[1].stride(0) == 1


def dimensions(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """These are the dimensions of a float tensor that an op of `ALONG_A_DIMENSION` runs along.

    Integers are sorted and counted to route samples, which leaves their results alone.
    """
    first = args[0] if args else None
    if not (isinstance(first, Tensor) and first.dim() > 0 and first.is_floating_point()):
        return []
    position = 2 if op in NORMS or op in ("topk", "kthvalue", "quantile", "nanquantile") else 1
    default = args[position] if len(args) > position else -1 if op in SELECTIONS else None
    given = kwargs.get("dim", kwargs.get("axis", default))
    if isinstance(given, Tensor):  # the larger or the smaller of two
        return []
    dims = list(range(first.dim())) if given is None or isinstance(given, bool) else given
    dims = dims if isinstance(dims, list | tuple) else [dims]
    if op in _TO_A_SCALAR and len(dims) == first.dim() and not kwargs.get("keepdim"):
        return []  # what is done with that scalar decides
    return [dim % first.dim() for dim in dims]
