"""This module synchronises BatchNorm: the replicas share their statistics at each layer.

The exchange is made of differentiable copies, so one ordinary backward pass serves all replicas,
and no thread waits for another inside it.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from balancedp._torch_compat import in_checkpoint, untracked
from balancedp.batchnorm.interception import BatchNormMode, NormCall
from balancedp.comm.copies import send
from balancedp.hardware.timer import Timer
from balancedp.reduce import weighted_sum

_Offer = tuple[int | None, int, Tensor]  # the layer, its values for each channel, their moments


class BarrierAbandonedError(RuntimeError):
    """This error says that another replica did not reach this layer.

    If that one failed, its error says why.
    """

    def __init__(self) -> None:
        super().__init__(
            "sync_batchnorm=True needs every replica to run the same BatchNorm layers in the "
            "same order, but one skipped a layer. Run the layer on every piece, or pass "
            "sync_batchnorm=False."
        )


class SyncBatchNormBarrier:
    """A barrier makes several replicas wait for each other at each layer of one forward pass."""

    def __init__(self, replicas: int) -> None:
        self._replicas = replicas
        self._changed = threading.Condition()
        self._offers: dict[int, _Offer] = {}
        self._left = False

    def leave(self) -> None:
        """A replica has finished or failed, so nobody may wait for it."""
        with self._changed:
            self._left = True
            self._changed.notify_all()

    @contextlib.contextmanager
    def attend(self, device_index: int, tensors: Sequence[Tensor], busy: Timer) -> Iterator[None]:
        """`tensors` are the replica's, in the same order in each; they identify the layers."""
        positions = {id(tensor): position for position, tensor in enumerate(tensors)}
        recorded = torch.is_grad_enabled()

        def moments_for(call: NormCall) -> Tensor:
            if recorded and in_checkpoint():
                raise RuntimeError(
                    "sync_batchnorm=True cannot serve a BatchNorm layer inside a checkpoint, "
                    "whose recomputation would see one piece only. Move the layer out of the "
                    "checkpoint, or pass sync_batchnorm=False."
                )
            layer = positions.get(id(call.running_mean), positions.get(id(call.weight)))
            offer = layer, call.count, call.moments()
            busy.stop()  # waiting for slower devices is not this one's work
            offers = self._exchange(device_index, offer)
            moments = [send(each[2], call.input.device) for each in offers]
            busy.start()
            return _combine(call, [each[1] for each in offers], moments)

        with BatchNormMode(moments_for):
            yield

    def _exchange(self, device_index: int, offer: _Offer) -> list[_Offer]:
        with self._changed:
            offers = self._offers
            offers[device_index] = offer
            if len(offers) == self._replicas:
                self._offers = {}
                self._changed.notify_all()
            self._changed.wait_for(lambda: len(offers) == self._replicas or self._left)
        layers = {(layer, moments.shape) for layer, _, moments in list(offers.values())}
        if len(offers) < self._replicas or len(layers) > 1:
            raise BarrierAbandonedError
        return [offers[key] for key in sorted(offers)]


def _combine(call: NormCall, counts: list[int], moments: list[Tensor]) -> Tensor:
    total = sum(counts)
    if total < 2:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size "
            f"{call.input.shape}"
        )
    present = [each for each, count in zip(moments, counts, strict=True) if count]
    shares = [count / total for count in counts if count]
    mean = weighted_sum([each[0] for each in present], shares)
    variance = weighted_sum([each[1] + (each[0] - mean).square() for each in present], shares)
    if call.running_mean is not None and call.running_var is not None:
        unbiased = variance.detach() * (total / (total - 1))
        for running, new in ((call.running_mean, mean.detach()), (call.running_var, unbiased)):
            with untracked():  # as in the layer's kernel
                running.lerp_(new.to(running.dtype), call.momentum)
    return torch.stack([mean, variance])
