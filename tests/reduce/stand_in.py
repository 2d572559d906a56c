"""A card whose memory is the host's, to go with native/stand_in_driver.cpp."""

import ctypes

import torch


class HostCard:
    device = torch.device("cpu")

    def __init__(self, ordinal=0, capability=(9, 0)):
        self.ordinal = ordinal
        self.capability = capability
        self.multiprocessors = 1
        self.stream = 0
        self.capturing = False

    def current_stream(self):
        return self.stream

    def is_capturing(self):
        return self.capturing


def open_controls(path):
    controls = ctypes.CDLL(str(path))
    for name in ("primary_context", "new_context", "current_context", "last_context"):
        getattr(controls, name).restype = ctypes.c_void_p
    controls.new_stream.restype = controls.last_stream.restype = ctypes.c_void_p
    for name in ("new_stream", "make_current", "recreate_at_same_address"):
        getattr(controls, name).argtypes = [ctypes.c_void_p]
    return controls
