"""This is the table of the cards that the benchmarks simulate, and of the rigs made of them."""

from dataclasses import dataclass

PCIE_4, PCIE_3, FOUR_LANES = 22e9, 12e9, 6e9  # bytes a second


@dataclass(frozen=True)
class Card:
    """A card is the rates that it sustains, its memory and its link to the host."""

    name: str
    half_flops: float
    single_flops: float
    bandwidth: float  # of its memory, in bytes a second
    gigabytes: float  # less what the driver and the CUDA context take
    link: float


RTX_5090 = Card("RTX 5090", 190e12, 80e12, 1500e9, 31, PCIE_4)
RTX_4090 = Card("RTX 4090", 140e12, 65e12, 880e9, 23, PCIE_4)
RTX_3090 = Card("RTX 3090", 60e12, 28e12, 800e9, 23, PCIE_4)
RTX_4060_TI = Card("RTX 4060 Ti", 40e12, 19e12, 255e9, 15, PCIE_3)
RTX_3060 = Card("RTX 3060", 23e12, 11e12, 320e9, 11, FOUR_LANES)
RTX_2080_TI = Card("RTX 2080 Ti", 45e12, 11e12, 530e9, 10, PCIE_3)

RIGS: dict[str, tuple[Card, ...]] = {
    "4090+3090": (RTX_4090, RTX_3090),
    "5090+3090": (RTX_5090, RTX_3090),
    "3090+5090": (RTX_3090, RTX_5090),
    "3090+3090": (RTX_3090, RTX_3090),
    "3090+3060": (RTX_3090, RTX_3060),
    "4060ti+3060": (RTX_4060_TI, RTX_3060),
    "four": (RTX_3090, RTX_2080_TI, RTX_2080_TI, RTX_3060),
}
