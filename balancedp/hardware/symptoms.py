"""This module puts into words what slows a card down."""

from balancedp.hardware.nvml import Reading

_IDLE, _POWER_CAP = 0x1, 0x4
_THROTTLES = (
    (_POWER_CAP, "its power cap"),
    (0x8, "a hardware slowdown"),
    (0x20 | 0x40, "heat"),
    (0x80, "the power supply's brake"),
)
_NARROW = 4  # lanes. NVML's maximum counts the slot, so it does not show what the card could do.


def throttle_causes(reading: Reading) -> list[str]:
    return [cause for bits, cause in _THROTTLES if (reading.throttle_bits or 0) & bits]


def working_clock(reading: Reading) -> int | None:
    """The result is the clock under load, in MHz. An idle card's clock says nothing."""
    throttled = throttle_causes(reading) and not _is_idle(reading)
    return (reading.clock_mhz if throttled else None) or reading.max_clock_mhz


def symptoms(reading: Reading) -> list[str]:
    """Each symptom continues a sentence that starts with the device."""
    found = []
    if causes := throttle_causes(reading):
        clocks = ""
        if reading.clock_mhz and reading.max_clock_mhz:
            clocks = f", at {reading.clock_mhz} of {reading.max_clock_mhz} MHz"
        found.append(f"is throttled by {' and '.join(causes)}{clocks}")
    width, most = reading.pcie_width, reading.max_pcie_width
    if width and most and width < most:
        caveat = " (it is idle, and some cards widen the link under load)" * _is_idle(reading)
        found.append(f"has a narrow PCIe link: x{width} of x{most}{caveat}")
    elif (lanes := most or width) and lanes <= _NARROW:
        found.append(f"has a narrow PCIe link: x{lanes}")
    # The current generation drops whenever a card rests, so only the maximum tells of the slot.
    slot, card = reading.max_pcie_generation, reading.card_pcie_generation
    if slot and card and slot < card:
        found.append(f"is a PCIe {card} card in a PCIe {slot} slot")
    return found


def _is_idle(reading: Reading) -> bool:
    return bool((reading.throttle_bits or 0) & _IDLE)
