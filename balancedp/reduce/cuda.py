"""This module runs the CUDA kernel in place of the twin, where it works."""

import math
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from balancedp._torch_compat import raw_cuda_stream

from . import driver, launch, nvrtc, twin
from .errors import KernelError
from .limits import DTYPES, MAX_SOURCES
from .notice import TwinNotice


class CudaDevice:
    """This class holds everything that the kernel asks of torch.cuda about one device."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.device = torch.device("cuda", ordinal)
        properties = torch.cuda.get_device_properties(ordinal)
        self.capability: tuple[int, int] = (properties.major, properties.minor)
        self.multiprocessors: int = properties.multi_processor_count

    def current_stream(self) -> int:
        return raw_cuda_stream(self.ordinal)

    def is_capturing(self) -> bool:
        with torch.cuda.device(self.ordinal):
            return torch.cuda.is_current_stream_capturing()


class CudaKernel:
    """One device's kernel is compiled and checked on first use, and dropped if it fails."""

    def __init__(self, card: CudaDevice) -> None:
        self._card = card
        self._architecture = ""
        self._module: driver.Module | None = None
        self._notice: TwinNotice | None = None
        self._preparing = threading.Lock()

    def path(self) -> str:
        if self._ready_module() is not None:
            return f"compiled CUDA kernel (NVRTC, {self._architecture})"
        return self._notice.path if self._notice else "torch twin (CUDA kernel not checked yet)"

    def try_sum(
        self, tensors: Sequence[Tensor], weights: Sequence[float] | Tensor, out: Tensor | None
    ) -> Tensor | None:
        """This sums what `kernel_can_sum` accepts. None means that nothing was written."""
        module = self._ready_module()
        if module is not None:
            if isinstance(weights, Tensor) and weights.device != self._card.device:
                # From the host they go by value, since an upload would block.
                weights = weights.tolist() if weights.is_cpu else weights.to(self._card.device)
            try:
                return self._launch(module, tensors, weights, out)
            except KernelError as error:
                self._give_up(error)
        if self._notice is not None:
            self._notice.warn_once()
        return None

    def _ready_module(self) -> driver.Module | None:
        # The check waits for the device, which would break a CUDA graph's capture.
        if self._module is None and self._notice is None and not self._card.is_capturing():
            with self._preparing:
                if self._module is None and self._notice is None:
                    self._prepare()
        return self._module

    def _prepare(self) -> None:
        try:
            self._architecture = nvrtc.architecture_for(*self._card.capability)
            module = driver.Module(self._card.ordinal, nvrtc.compile_kernel(self._architecture))
            for dtype in DTYPES:
                self._check(module, dtype)
        except torch.OutOfMemoryError:
            return  # no fault of the kernel's, so the next call tries again
        except Exception as error:  # whatever went wrong, the twin can still serve
            self._give_up(error)
        else:
            self._module = module

    def _give_up(self, error: Exception) -> None:
        self._notice = self._notice or TwinNotice(
            "the CUDA kernel failed", f"the CUDA kernel failed on {self._card.device}: {error}"
        )
        self._module = None

    def _launch(
        self,
        module: driver.Module,
        tensors: Sequence[Tensor],
        weights: Sequence[float] | Tensor,
        out: Tensor | None,
    ) -> Tensor:
        if out is None:
            out = torch.empty_like(tensors[0])
        if isinstance(weights, Tensor):
            # Coefficients inside `out` would change under the kernel. A copy may be freed at
            # once, since only this stream can reuse its memory.
            shared = weights.untyped_storage().data_ptr() == out.untyped_storage().data_ptr()
            weights = weights.to(twin.accumulator_dtype(out.dtype), copy=shared).contiguous()
        module.launch(
            launch.KERNEL_NAMES[out.dtype],
            launch.block_count(out.nbytes, self._card.multiprocessors),
            launch.THREADS_PER_BLOCK,
            self._card.current_stream(),
            launch.pack_argument(tensors, weights, out),
        )
        return out

    def _check(self, module: driver.Module, dtype: torch.dtype) -> None:
        """This compares the kernel with the twin on the host, without using the random state."""
        length = 1032
        steps = torch.arange(MAX_SOURCES * length, dtype=torch.float64, device="cpu")
        rows = (steps.sin() * 100).to(dtype).view(MAX_SOURCES, length)
        rows[0, 5], rows[1, 40], rows[2, 77] = math.inf, -math.inf, math.nan
        factors = (steps[:MAX_SOURCES].cos() / 3).to(twin.accumulator_dtype(dtype))
        device = self._card.device
        copies = rows.to(device, copy=True)
        trials: list[tuple[int, slice, Sequence[float] | Tensor, bool]] = [
            (MAX_SOURCES, slice(None), factors.to(device), False),  # whole packs
            (3, slice(1, None), factors[:3].tolist(), False),  # aligned unlike `out`
            (3, slice(1, -1), factors[:3].tolist(), True),  # a head and a tail, in place
        ]
        for count, part, weights, in_place in trials:
            tensors = copies[:count, part].unbind()
            found = self._launch(module, tensors, weights, tensors[0] if in_place else None).cpu()
            expected = twin.weighted_sum(rows[:count, part].unbind(), factors[:count])
            if not torch.allclose(found, expected, rtol=0, atol=0, equal_nan=True):
                raise KernelError(f"its sum of {count} {dtype} tensors differs from the twin's")
