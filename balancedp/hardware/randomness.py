"""This module saves and restores the generators that a forward pass may draw from."""

import contextlib
import pickle
import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from balancedp._torch_compat import generator_id
from balancedp.hardware.devices import CPU


class RandomState:
    """A random state is a saved copy of a device's generator, and of `others`.

    With `host`, it has torch's, Python's and NumPy's too.
    """

    def __init__(
        self, device: torch.device, *, host: bool, others: Sequence[torch.Generator] = ()
    ) -> None:
        self._device, self._host, self._others = device, host, others
        self._own = _state_of(device)
        self._torch = torch.get_rng_state() if host and device != CPU else None
        self._libraries = (random.getstate(), np.random.get_state()) if host else None
        self._other_states = [generator.get_state() for generator in others]

    def restore(self) -> None:
        if self._device == CPU:
            torch.set_rng_state(self._own)
        else:
            torch.get_device_module(self._device).set_rng_state(self._own, self._device)
        if self._torch is not None:
            torch.set_rng_state(self._torch)
        if self._libraries is not None:
            random.setstate(self._libraries[0])
            np.random.set_state(self._libraries[1])
        for generator, state in zip(self._others, self._other_states, strict=True):
            generator.set_state(state)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """This context draws the same numbers again, then carries on where the generators were."""
        now = RandomState(self._device, host=self._host, others=self._others)
        self.restore()
        try:
            yield
        finally:
            now.restore()

    def device_has_drawn(self) -> bool:
        return not torch.equal(self._own, _state_of(self._device))

    def host_has_drawn(self) -> bool:
        now = RandomState(self._device, host=True)
        if pickle.dumps(self._libraries) != pickle.dumps(now._libraries):
            return True
        return self._torch is not None and not torch.equal(self._torch, torch.get_rng_state())


def is_device_default(generator: torch.Generator) -> bool:
    """cuDNN's RNN names its device's generator, which is no draw from one that workers share."""
    defaults = getattr(torch.get_device_module(generator.device), "default_generators", ())
    return generator_id(generator) in map(generator_id, defaults)


def _state_of(device: torch.device) -> torch.Tensor:
    if device == CPU:
        return torch.get_rng_state()
    state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
    return state
