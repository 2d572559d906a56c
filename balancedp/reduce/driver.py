"""This module makes the few calls to the CUDA driver that a launch needs, and checks each one."""

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_uint, c_ulonglong, c_void_p

import torch

from .errors import KernelError

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

# By the names that the library exports, which cuda.h hides behind macros for the _v2 ones.
_ARGUMENT_TYPES: dict[str, list[type]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, c_void_p],
    "cuDeviceGet": [c_void_p, c_int],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuCtxGetCurrent": [c_void_p],
    "cuCtxGetDevice": [c_void_p],
    "cuCtxGetId": [c_void_p, c_void_p],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [c_void_p],
    "cuStreamGetCtx": [c_void_p, c_void_p],
    "cuModuleLoadData": [c_void_p, c_void_p],
    "cuModuleGetFunction": [c_void_p, c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
}
# The null, legacy and per-thread streams mean whichever context is current.
_DEFAULT_STREAMS = (0, 1, 2)
_OUT_OF_MEMORY = 2


class Module:
    """A module is a cubin for one device, loaded once into each of its contexts that uses it."""

    def __init__(self, ordinal: int, cubin: bytes) -> None:
        self._cubin = cubin
        self._handles: dict[int, c_void_p] = {}
        self._functions: dict[tuple[int, str], c_void_p] = {}
        library = ctypes.CDLL(LIBRARY)
        self._api = {name: library[name] for name in _ARGUMENT_TYPES}
        for name, function in self._api.items():
            function.argtypes = _ARGUMENT_TYPES[name]
        self._device, self._primary = c_int(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(self._device), ordinal)
        # This is torch's own context, which lasts as long as the process, so it is never released.
        self._call("cuDevicePrimaryCtxRetain", byref(self._primary), self._device)

    def launch(self, name: str, blocks: int, threads: int, stream: int, argument: bytes) -> None:
        """This queues a kernel of one argument. After a `KernelError`, nothing has been queued."""
        context = self._context_for(stream)
        # The device guard. torch's would leave a new thread with no context on device 0.
        self._call("cuCtxPushCurrent_v2", context)
        try:
            function, shape = self._function(context, name), (blocks, 1, 1, threads, 1, 1)
            self._call("cuLaunchKernel", function, *shape, 0, stream, byref(c_char_p(argument)), 0)
        finally:
            # Not a KernelError: the twin must not repeat a sum that has been queued in place.
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()), error=RuntimeError)

    def _context_for(self, stream: int) -> c_void_p:
        """This is the context that torch's own kernels would use: the primary, or a green one."""
        context, device = c_void_p(), c_int()
        if stream not in _DEFAULT_STREAMS:
            self._call("cuStreamGetCtx", stream, byref(context))
            return context
        self._call("cuCtxGetCurrent", byref(context))
        if not context:
            return self._primary
        self._call("cuCtxGetDevice", byref(device))
        return context if device.value == self._device.value else self._primary

    def _function(self, context: c_void_p, name: str) -> c_void_p:
        # A destroyed context's address can be reused, but never its id.
        identity = c_ulonglong()
        self._call("cuCtxGetId", context, byref(identity))
        function = self._functions.get((identity.value, name))
        if function is None:
            module = self._handles.get(identity.value)
            if module is None:
                module = c_void_p()
                self._call("cuModuleLoadData", byref(module), self._cubin)
                self._handles[identity.value] = module
            function = c_void_p()
            self._call("cuModuleGetFunction", byref(function), module, name.encode())
            self._functions[identity.value, name] = function
        return function

    def _call(self, name: str, *arguments: object, error: type[Exception] = KernelError) -> None:
        status = self._api[name](*arguments)
        if status == _OUT_OF_MEMORY:  # the driver cannot reach the idle blocks in torch's cache
            torch.cuda.empty_cache()
            status = self._api[name](*arguments)
        if status != 0:
            text = c_char_p()
            self._api["cuGetErrorName"](status, byref(text))  # leaves null for an unknown code
            raise error(f"{name} returned {text.value.decode() if text.value else status}")
