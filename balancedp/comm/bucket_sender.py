"""This module sends one replica's gradients to their owners, while its backward pass still runs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from balancedp._torch_compat import current_stream_id, subclasses_disabled
from balancedp.comm.buckets import Bucket, is_dense
from balancedp.comm.gradients import Gradients, are_plain
from balancedp.comm.rows import dense_gradient
from balancedp.comm.side_streams import AsyncCopy, time_departures
from balancedp.hardware.timer import Timer


class BucketSender:
    """A sender starts each bucket's copy once it is full. An owner's own buckets stay."""

    def __init__(self, buckets: Sequence[Bucket], device: torch.device) -> None:
        self.device = device
        self._buckets = {k: each for k, each in enumerate(buckets) if each.device != device}
        self._positions = {k: at for at, each in self._buckets.items() for k in each.members}
        self.has_buckets = bool(self._buckets)
        self._stream: int | None = None  # that packs the buckets, during `watching`
        self.discard()

    def discard(self) -> None:
        # These are by the bucket's position.
        self.sent: dict[int, tuple[AsyncCopy, list[int]]] = {}  # with the members that it has
        self.rows: dict[int, tuple[AsyncCopy, AsyncCopy, int]] = {}
        self._casts: dict[int, Tensor] = {}  # by the parameter's position

    def take_cast(self, position: int, grad: Tensor) -> bool:
        """This takes the gradient of a weight's cast, which travels as narrow as it is."""
        at = self._positions.get(position)
        if at is None or at in self.sent or position in self._casts or not are_plain([grad]):
            return False
        if self._stream is not None and current_stream_id(self.device) != self._stream:
            return False
        self._casts[position] = grad
        members = self._buckets[at].members
        if all(k in self._casts for k in reversed(members)):
            self._send(at, [self._casts.pop(k) for k in members], grad.dtype)
        return True

    def take_rows(self, position: int, rows: Tensor, indices: Tensor, padding: int) -> bool:
        """This takes the gradient of the rows that an embedding looked up."""
        at = self._positions.get(position)
        if at is None or at in self.rows or not are_plain([rows]):
            return False
        # Autograd may add to that gradient in place, and the user may reuse the indices.
        copies = (t.clone(memory_format=torch.contiguous_format) for t in (indices, rows))
        indices_sent, rows_sent = (AsyncCopy(t, self._buckets[at].device) for t in copies)
        self.rows[at] = rows_sent, indices_sent, padding
        return True

    @contextlib.contextmanager
    def watching(
        self, leaves: Sequence[Tensor], take: Callable[[Sequence[int]], Gradients | None]
    ) -> Iterator[None]:
        """This context goes around the last backward pass over `leaves`.

        `take` gives up the gradients at some positions, if all of them are there.
        """

        def if_full(position: int, _: Tensor) -> None:
            bucket = self._buckets[position]
            if position not in self.sent and (grads := take(bucket.members)) is not None:
                self._send(position, grads, bucket.dtype)

        with subclasses_disabled():
            # A layer's weight and bias come in either order.
            handles = [
                leaves[k].register_post_accumulate_grad_hook(partial(if_full, position))
                for position, bucket in self._buckets.items()
                for k in bucket.members[-2:]
            ]
        self._stream = current_stream_id(self.device)
        try:
            yield
        finally:
            self._stream = None
            for handle in handles:
                handle.remove()

    def send_full(self, positions: Iterable[int], grads: Gradients) -> None:
        """This takes those of the buckets at `positions` out of `grads` that are full."""
        for position in positions:
            bucket = self._buckets.get(position)
            if bucket is not None and all(grads[k] is not None for k in bucket.members):
                self._send_from(position, grads)

    def send_rest(self, grads: Gradients, timer: Timer | None = None) -> None:
        """Gradients that cannot go this way stay in `grads`. `timer` runs until all have left."""
        for position, bucket in self._buckets.items():
            for k in bucket.members if self._casts else ():
                if k in self._casts:
                    cast, rest = self._casts.pop(k), grads[k]
                    grads[k] = cast if rest is None else rest + cast
            self._send_from(position, grads)
        if timer is not None and (self.sent or self.rows):
            time_departures(timer, self.device)

    def members_sent(self, position: int) -> list[int]:
        if position in self.rows:
            return self._buckets[position].members
        return self.sent[position][1] if position in self.sent else []

    def receive(self, position: int) -> Callable[[], Tensor | None]:
        """This makes the owner wait for a bucket. The result gives it in the parameters' dtype."""
        sent, rows = self.sent.pop(position, None), self.rows.pop(position, None)
        flat = None if sent is None else sent[0].receive()
        lookup = None if rows is None else (rows[0].receive(), rows[1].receive(), rows[2])

        def widened() -> Tensor | None:
            if lookup is None:
                return None if flat is None else flat.to(self._buckets[position].dtype)
            count = self._buckets[position].alone[0][0]
            dense = dense_gradient(lookup[0], lookup[1], count, lookup[2])
            return dense if flat is None else dense.add_(flat)

        return widened

    def _send_from(self, position: int, grads: Gradients) -> None:
        bucket = self._buckets[position]
        own = [grads[k] for k in bucket.members]
        if position not in self.sent and any(g is not None for g in own) and are_plain(own):
            self._send(position, own, bucket.dtype)
            for k in bucket.members:
                grads[k] = None

    def _send(self, position: int, grads: Gradients, dtype: torch.dtype) -> None:
        bucket = self._buckets[position]
        present = {k: g for k, g in zip(bucket.members, grads, strict=True) if g is not None}
        with torch.no_grad():
            if bucket.slots:
                flat = bucket.pack(grads, self.device, dtype)
            else:
                flat = present[bucket.members[0]].to(dtype)
                flat = flat if is_dense(flat) else flat.contiguous()
            self.sent[position] = AsyncCopy(flat, bucket.device), list(present)
