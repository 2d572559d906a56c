"""This check forces the route through pinned memory, from the card to itself.

Cards without peer access exchange weights and gradients that way, but the wrapper never does so on
one card. The producer runs behind a sleep, so a copy that does not wait for it reads old values.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from balancedp.comm.side_streams import AsyncCopy, Broadcast, BroadcastQueue
from gpu.checks.backends import Backend
from gpu.figures import Recorder

_VALUES = 3_000_001  # in a tensor of 11 MiB, which the host allocator rounds up
_FEW, _MANY = 4, 96  # tensors
_MOST_PINNED = 600 << 20  # twice what may be in flight, and about half of the large copy
_SLEEP = 0.5  # seconds

Route = Callable[[Sequence[Tensor], torch.device], list[Tensor]]


def _as_weights(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    # Without its index the source counts as another device, and no card is its own peer.
    queue = BroadcastQueue()
    copies = queue.add(Broadcast(torch.device(device.type), tensors, [device])).copies[device]
    queue.make_ready()
    queue.start()
    queue.finish()
    return copies


def _as_gradients(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    in_flight = [AsyncCopy(tensor, device) for tensor in tensors]
    return [copy.receive() for copy in in_flight]


def copy_through_host(backend: Backend, record: Recorder) -> None:
    # The first copy allocates, which may wait for the card and so hide a race.
    rounds = {"first": _FEW, "second": _FEW} | ({} if backend.simulated else {"large": _MANY})
    for name, route in (("weights", _as_weights), ("gradients", _as_gradients)):
        for label, count in rounds.items():
            size = f"{count * _VALUES * 4 / 2**20:.0f} MiB"
            wrong, early = _copy(backend, route, count)
            seen = f"{wrong} wrong values; queued {'before' if early else 'after'} the sleep ended"
            record.expect(f"{name}, {label} copy of {size}", seen, ok=not wrong)
        if (pinned := backend.pinned_bytes()) is not None:
            seen = f"{pinned / 2**20:.0f} MiB, of {_MOST_PINNED >> 20} allowed"
            record.expect(f"pinned after the {name}", seen, ok=0 < pinned <= _MOST_PINNED)
    if (races := backend.races()) is not None:
        record.expect("races between streams", "; ".join(races) or "none", ok=not races)


def _copy(backend: Backend, route: Route, count: int) -> tuple[int, bool]:
    """The wrong values, and whether the host had queued everything while the card still slept."""
    device = backend.device
    # They are new in each round, since a copy that does nothing leaves what recycled memory held.
    expected = [torch.rand(_VALUES, device=device) for _ in range(count)]
    tensors = [torch.zeros_like(tensor) for tensor in expected]
    torch.accelerator.synchronize(device)
    backend.sleep(_SLEEP)
    awake = torch.accelerator.current_stream(device).record_event()
    for tensor, values in zip(tensors, expected, strict=True):
        tensor.copy_(values)
    copies = route(tensors, device)
    wrong = sum((copy != values).sum() for copy, values in zip(copies, expected, strict=True))
    early = not awake.query()
    return int(wrong), early
