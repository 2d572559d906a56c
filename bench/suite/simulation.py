"""A simulation is a rig of simgpu's cards at full scale, none of which has peer access."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from common.cards import Card
from common.simulator import simgpu
from common.workload import Workload
from torch import nn

from suite.machines import Machine

_UNLIMITED = 2**50  # bytes
_NO_WAIT = 1e-3  # a dilation at which the cards are always ahead of the host


class Simulation(Machine):
    """The cards and links run `dilation` times slower than life, and times are divided by that."""

    steps_in_turn, lead_in = 1, False
    no_ddp = "the simulator's collectives block, so it is no fair baseline"

    def __init__(self, cards: Sequence[Card]) -> None:
        simgpu.install(len(cards))
        simgpu.full_scale(True)
        simgpu.enable_stock_data_parallel()
        self._cards, self._limited = cards, True
        devices = [torch.device("sim", index) for index in range(len(cards))]
        super().__init__(devices, [card.name for card in cards])

    def prepare(self, workload: Workload) -> None:
        self._dilate(workload.dilation)

    def _dilate(self, dilation: float) -> None:
        self.dilation = dilation
        for index, card in enumerate(self._cards):
            simgpu.configure(
                index,
                name=card.name,
                slowdown=dilation,
                rates=simgpu.Rates(card.half_flops, card.single_flops, card.bandwidth),
                link_bytes_per_s=card.link / dilation,
                peer_access=False,
            )

    @contextlib.contextmanager
    def ideal(self) -> Iterator[None]:
        dilation, self._limited = self.dilation, False
        self._dilate(_NO_WAIT)
        try:
            yield
        finally:
            self._limited = True
            self._dilate(dilation)

    def discount(self, others: Sequence[int]) -> None:
        """Each contender has exactly a card's memory, whatever the others keep on it."""
        for index, (card, kept) in enumerate(zip(self._cards, others, strict=True)):
            memory = card.gigabytes * 2**30 + kept if self._limited else _UNLIMITED
            simgpu.configure(index, memory=memory)

    def build_on_host(self, workload: Workload) -> tuple[nn.Module, torch.optim.Optimizer]:
        """The host's memory for the weights is never written, so it need not exist."""
        simgpu.configure(0, memory=_UNLIMITED, slowdown=0)
        module, optimizer = workload.build(self.devices[0])
        for weight in module.parameters():
            weight.data = torch.empty_like(weight, device="cpu")
        self._dilate(self.dilation)
        return module.cpu(), optimizer

    def crowded(self) -> bool:
        return False

    @contextlib.contextmanager
    def sending_weights(self, model: nn.Module, sizes: Callable[[], list[int]]) -> Iterator[None]:
        """Hollow weights never change, so a wrapper that sent only changes would seem too fast."""
        before = [simgpu.stats(device.index).bytes_in for device in self.devices]
        yield
        trained = sum(p.nbytes for p in model.parameters() if p.requires_grad)
        for index, size in enumerate(sizes()):
            if index and size and simgpu.stats(index).bytes_in - before[index] < trained / 5:
                raise RuntimeError(f"sim:{index} ran a step without receiving the new weights")

    def busy_seconds(self) -> list[float]:
        return [simgpu.stats(device.index).busy_seconds / self.dilation for device in self.devices]
