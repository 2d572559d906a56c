"""This module switches TF32 off around a comparison.

A library picks its kernel by the batch size, and under TF32 two kernels' gradients can differ by
percents. The settings belong to the process, so the last comparison to end puts them back.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

_backends: Any = torch.backends
_lock = threading.Lock()
_holders: set[object] = set()
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Inside it, no backend computes float32 in a narrower type."""
    holder = object()
    try:
        with _lock:
            _holders.add(holder)
            if len(_holders) == 1:
                _switch_all_off()
        yield
    finally:
        with _lock:
            _holders.discard(holder)
            if not _holders:
                _undo.close()


def _switch_all_off() -> None:
    """torch's older flags change too: `cudnn.flags`, for one, raises if old and new disagree."""
    cudnn, mkldnn = _backends.cudnn, _backends.mkldnn
    read, write = partial(getattr, cudnn, "allow_tf32"), partial(setattr, cudnn, "allow_tf32")
    _switch_off([cudnn.conv, cudnn.rnn], (read, write, False))
    read_matmul = torch.get_float32_matmul_precision
    matmuls = [_backends.cuda.matmul, mkldnn.matmul]
    _switch_off(matmuls, (read_matmul, torch.set_float32_matmul_precision, "highest"))
    _switch_off([mkldnn.conv, mkldnn.rnn])


def _switch_off(
    settings: list[Any], flag: tuple[Callable[[], Any], Callable[[Any], None], Any] | None = None
) -> None:
    """`flag` is the older one that overwrites these settings: its getter, setter and off value."""
    if all(setting.fp32_precision in ("ieee", "none") for setting in settings):
        return
    for setting in settings:
        _undo.callback(_put_back, setting, setting.fp32_precision, _is_inherited(setting))
    if flag is not None:
        read, write, off = flag
        with contextlib.suppress(RuntimeError):  # the user has left it behind for the new settings
            _undo.callback(write, read())
            write(off)
    for setting in settings:
        setting.fp32_precision = "ieee"


def _is_inherited(setting: Any) -> bool:
    """A setting that follows its backend's, or the global one, reads as if it had been set."""
    value = setting.fp32_precision
    other = "none" if value == "ieee" else "ieee"
    with _set_to(_backends, "none"), _set_to(_backends.cudnn, "none"), _set_to(_backends, other):
        return bool(setting.fp32_precision != value)


@contextlib.contextmanager
def _set_to(setting: Any, value: str) -> Iterator[None]:
    before, setting.fp32_precision = setting.fp32_precision, value
    try:
        yield
    finally:
        setting.fp32_precision = before


def _put_back(setting: Any, value: str, inherited: bool) -> None:
    setting.fp32_precision = "none" if inherited else value
    if setting.fp32_precision != value:  # cuDNN's initial default, which no setter can name
        setting.fp32_precision = value
