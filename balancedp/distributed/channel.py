"""This module passes small messages between ranks, on a gloo group apart from the gradients'."""

import contextlib
import io
import pickle
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from balancedp._torch_compat import gloo_group, timeout_of
from balancedp.distributed.address import gloo_address, master_of
from balancedp.hardware.memory import is_out_of_memory

T = TypeVar("T")
_FIRST_ROUND = 2048  # bytes from each rank; a longer message takes a second round
_HEADER = 8
_GRACE = 5.0  # seconds for which a rank that has failed waits to tell the others
_TOO_LATE = (
    "this rank failed after it had told the others that its backward pass was complete, so their "
    "weights may no longer be the same as its own. Restart from a checkpoint."
)
_channels: "weakref.WeakKeyDictionary[dist.ProcessGroup, Channel]" = weakref.WeakKeyDictionary()


def channel_of(group: dist.ProcessGroup, device: torch.device) -> "Channel":
    """All wrappers share one, so that ranks which call different wrappers find out."""
    if group not in _channels:
        _channels[group] = Channel(group, device)
    return _channels[group]


class OutOfStepError(RuntimeError):
    """This error says that the ranks are doing different things, which `topics` name."""

    topics: frozenset[str] = frozenset()


class Channel:
    """A channel gathers a small Python object from every rank, or the news that one has failed."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._timeout = timeout_of(group, device)
        # Not by new_group, which ranks outside `group` would have to call too.
        store = dist.PrefixStore("balancedp/", group.get_group_store())  # type: ignore[attr-defined]
        address = gloo_address(store, self.rank, self.size, master_of(store))
        # NCCL's watchdog ends the process at its timeout, so an error must come before that.
        self._timeout *= 0.9 if device.type == "cuda" and "nccl" in dist.get_backend(group) else 1
        self._gloo = gloo_group(store, self.rank, self.size, self._timeout, address)
        self._group = weakref.ref(group)
        self._telling: threading.Thread | None = None  # the others, of this rank's failure
        self._lost: str | None = None
        self._owed = False
        self._posted: tuple[bytes, _Round] | None = None
        self.unfinished = weakref.WeakSet[object]()  # whoever may exchange after the next backward

    @property
    def group(self) -> dist.ProcessGroup | None:
        """This group carries the gradients."""
        return self._group()

    def settle(self) -> None:
        """This waits until the others have heard of a failure, so that no call pairs with it."""
        if self._telling is not None:
            self._telling.join()
            self._telling = None
        if self._lost is not None:
            raise RuntimeError(self._lost)

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """The others wait for an exchange in here, so an error before it is sent in its place."""
        outer, self._owed = self._owed, True
        try:
            yield
        except BaseException as error:
            if self._owed:
                self.fail(error)
            raise
        finally:
            self._owed = outer

    def expect_exchange(self) -> None:
        """Within a `sharing_errors`, this says that another exchange is to follow."""
        self._owed = True

    def post(self, topic: str, message: Any) -> None:
        """This begins the `exchange` that must come next, so it travels during another wait."""
        if self._posted is None and self._lost is None and self._telling is None:
            data = _encode((topic, None, message))
            self._posted = data, _Round(self._gloo, data[:_FIRST_ROUND], _FIRST_ROUND)

    def exchange(self, topic: str, message: T) -> list[T]:
        """This returns every rank's message.

        It raises if a rank has failed, is gone, or is doing something else. `topic` completes the
        sentence "This rank is ...".
        """
        data = _encode((topic, None, message))
        if self._posted is not None and self._posted[0] != data:
            self._lost = self._lost or _TOO_LATE
        self.settle()
        self._owed = False
        envelopes = self._gather(data)
        for rank, (_, failure, _) in enumerate(envelopes):
            if failure is not None:
                memory, text = failure
                kind = torch.OutOfMemoryError if memory else RuntimeError
                raise kind(f"rank {rank} failed, so every rank gives up this step. {text}")
        for rank, (other, _, _) in enumerate(envelopes):
            if other != envelopes[0][0]:
                error = OutOfStepError(
                    f"the ranks are out of step: rank 0 is {envelopes[0][0]}, while rank {rank} is "
                    f"{other}. Every rank must make the same calls in the same order. For a call "
                    "on one rank alone, use model.module."
                )
                error.topics = frozenset(each[0] for each in envelopes)
                raise error
        return [each for _, _, each in envelopes]

    def check_alike(self, topic: str, values: Mapping[str, Any], fix: str) -> None:
        everyone = self.exchange(topic, values)
        for name, first in everyone[0].items():
            for rank, other in enumerate(everyone):
                if other[name] != first:
                    raise ValueError(
                        f"the ranks disagree on {name}: it is {first} on rank 0 and {other[name]} "
                        f"on rank {rank}. {fix}"
                    )

    def fail(self, error: BaseException) -> None:
        """This takes the place of an `exchange`, which then raises on the other ranks.

        They may be in a collective of their own and never come, so the wait is short.
        """
        if self._posted is not None:
            self._lost = _TOO_LATE
        if self._lost is not None:
            return
        text = f"{type(error).__name__}: {str(error)[:1500]}"
        data, earlier = _encode(("", (is_out_of_memory(error), text), None)), self._telling

        def tell() -> None:
            if earlier is not None:
                earlier.join()
            with contextlib.suppress(RuntimeError):  # the next call reports a lost rank
                self._gather(data)

        self._owed, self._telling = False, threading.Thread(target=tell, daemon=True)
        self._telling.start()
        self._telling.join(min(_GRACE, self._timeout.total_seconds() / 4))
        if self._telling.is_alive():
            error.add_note(
                "The other ranks have not heard of this yet. If they wait for this one in a "
                "collective of the module's or the script's own, end the job."
            )

    @contextlib.contextmanager
    def collective(self) -> Iterator[None]:
        """This explains the failure of a collective, after which no other is worth waiting for."""
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error) or self._lost is not None:
                raise
            self._lost = (
                f"rank {self.rank} has lost another rank, which has died or has not answered "
                f"within the group's timeout of {self._timeout.total_seconds():g} s. See the other "
                "ranks' logs, and restart from a checkpoint. If a rank is only slow, pass a longer "
                "timeout= to init_process_group."
            )
            raise RuntimeError(self._lost) from error

    def _gather(self, data: bytes) -> list[Any]:
        posted, self._posted = self._posted, None
        with self.collective():
            first = posted[1] if posted else _Round(self._gloo, data[:_FIRST_ROUND], _FIRST_ROUND)
            rows = first.wait()
            longest = _HEADER + max(int.from_bytes(row[:_HEADER], "little") for row in rows)
            if longest > _FIRST_ROUND:
                rows = _Round(self._gloo, data, longest).wait()
        return [pickle.loads(row[_HEADER:]) for row in rows]


class _Round:
    """A round sends one message straight to each rank, and receives one from each.

    An all-gather would go round a ring, and through another thread.
    """

    def __init__(self, gloo: Any, data: bytes, width: int) -> None:
        own, size = gloo.rank(), gloo.size()
        self._table = np.zeros((size, width), np.uint8)
        self._table[own, : len(data)] = np.frombuffer(data, np.uint8)
        rows = list(map(torch.from_numpy, self._table))
        self._transfers: list[Any] = []
        self._errors: list[RuntimeError] = []
        for rank in ((own + hop) % size for hop in range(1, size)):
            try:
                # A receive draws an answer, on which gloo's thread spins if a send holds the lock.
                self._transfers.append(gloo.send([rows[own]], rank, 0))
                self._transfers.append(gloo.recv([rows[rank]], rank, 0))
            except RuntimeError as error:  # the living must not be left waiting for this rank
                self._errors.append(error)

    def wait(self) -> list[memoryview]:
        if self._errors:
            raise self._errors[0]
        for transfer in self._transfers:
            transfer.wait()
        return [row.data for row in self._table]


def _encode(envelope: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(envelope)
    return stream.tell().to_bytes(_HEADER, "little") + stream.getvalue()


class _Pickler(pickle.Pickler):
    """This pickler sends tensors detached and on the host, without the rest of their storage."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        dense = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
        flat = dense.reshape(-1).clone(memory_format=torch.contiguous_format)
        return _tensor, (flat.view(torch.uint8).numpy().tobytes(), value.dtype, tuple(value.shape))


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
