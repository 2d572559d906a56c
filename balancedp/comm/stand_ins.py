"""This module has what the tensors that stand in for a weight, and have no memory, all need."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# Autocast casts every floating argument of these.
CASTING = frozenset(
    [F.linear, F.conv1d, F.conv2d, F.conv3d, Tensor.__matmul__]
    + [F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d]
    + [getattr(owner, name) for owner in (torch, Tensor) for name in ("addmm", "matmul", "mm")]
)
# These need the weight's memory, or make a tensor that may outlive the pass.
RAW = frozenset(
    {"data_ptr", "const_data_ptr", "untyped_storage", "storage", "tolist", "numpy", "record_stream"}
    | {"detach", "__reduce_ex__", "__repr__", "__format__", "__dlpack__", "__array__"}
)
# These want to see the weight's gradient.
WATCHING = frozenset(
    {"grad", "backward", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"}
)
_NO_STORAGE = re.compile("data is not allocated|data pointer|storage", re.IGNORECASE)


def lacked_storage(error: BaseException) -> bool:
    """This is true if compiled code, such as an extension's kernel, may have met a stand-in."""
    return isinstance(error, RuntimeError) and bool(_NO_STORAGE.search(str(error)))


def changed_too_soon(original: Tensor) -> RuntimeError:
    return RuntimeError(
        f"a parameter of shape {tuple(original.shape)} was changed in place "
        "after the call that needs it. Step the optimizer after backward."
    )


def replaced(kind: type[Tensor], convert: Callable[[Any], Any], value: Any) -> Any:
    """The result is an operation's arguments, with each tensor of `kind` converted."""
    if type(value) in (list, tuple):
        return type(value)([replaced(kind, convert, each) for each in value])
    if type(value) is dict:
        return {key: replaced(kind, convert, each) for key, each in value.items()}
    return convert(value) if isinstance(value, kind) else value
