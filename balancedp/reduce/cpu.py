"""This module calls the C++ kernel through ctypes, which releases the GIL."""

import ctypes
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from .limits import DTYPES, MAX_SOURCES
from .notice import TwinNotice

LIBRARY = Path(__file__).with_name(f"weighted_sum.cpu.{'dll' if sys.platform == 'win32' else 'so'}")
# These two follow csrc/weighted_sum.h.
INTERFACE_VERSION = 1
INSTRUCTION_SETS = ("portable", "AVX2", "AVX-512")

# Starting a thread pays only when it has about this much to read.
BYTES_PER_THREAD = 4 << 20

_POINTERS = [struct.Struct(f"{count}P") for count in range(MAX_SOURCES + 1)]
_WEIGHTS = [struct.Struct(f"{count}d") for count in range(MAX_SOURCES + 1)]


class CpuKernel:
    """The CPU kernel loads the compiled library, or keeps the reason why it could not."""

    def __init__(self, path: Path = LIBRARY) -> None:
        self._notice: TwinNotice | None = None
        self.instruction_set = 0
        try:
            self._load(path)
        except (OSError, AttributeError) as error:
            summary, cause = "no compiled library", "no C++ compiler worked when it was installed"
            if path.exists():
                summary, cause = "unusable library", f"its compiled library is unusable ({error})"
            self._notice = TwinNotice(
                summary,
                f"{cause}. For the CPU kernel, install a C++17 compiler and reinstall balancedp "
                "with pip's --no-cache-dir.",
            )

    def _load(self, path: Path) -> None:
        library = ctypes.CDLL(str(path))
        version = library.balancedp_interface_version()
        if version != INTERFACE_VERSION:
            raise OSError(f"{path} has interface version {version}, not {INTERFACE_VERSION}")
        self.instruction_set = library.balancedp_best_instruction_set()
        self._sum = library.balancedp_weighted_sum
        pointer, integer = ctypes.c_void_p, ctypes.c_int
        self._sum.argtypes = [*[pointer] * 3, integer, ctypes.c_int64, *[integer] * 3]

    def path(self) -> str:
        if self._notice is not None:
            return self._notice.path
        return f"compiled C++ kernel ({INSTRUCTION_SETS[self.instruction_set]})"

    def try_sum(
        self, tensors: Sequence[Tensor], weights: Sequence[float] | Tensor, out: Tensor | None
    ) -> Tensor | None:
        """This sums what `kernel_can_sum` accepts. None means that nothing was written."""
        if self._notice is not None:
            self._notice.warn_once()
            return None
        if out is None:
            out = torch.empty_like(tensors[0])
        count = len(tensors)
        wanted = count * out.nbytes // BYTES_PER_THREAD
        status = self._sum(
            out.data_ptr(),
            _POINTERS[count].pack(*map(Tensor.data_ptr, tensors)),
            _WEIGHTS[count].pack(*(weights.tolist() if isinstance(weights, Tensor) else weights)),
            count,
            out.numel(),
            DTYPES.index(out.dtype),
            self.instruction_set,
            min(wanted, torch.get_num_threads()) if wanted > 1 else 1,
        )
        if status != 0:
            raise RuntimeError(f"The {self.path()} refused its arguments, with status {status}.")
        return out
