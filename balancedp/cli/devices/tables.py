"""This module prints the survey for people."""

from balancedp.cli.devices.survey import Device, Machine
from balancedp.cli.output import print_line, print_table
from balancedp.hardware.memory import format_bytes

_HEADER = ("device", "name", "arch", "free", "total", "MHz", "PCIe")


def print_machine(machine: Machine) -> None:
    print_line(", ".join(f"{name} {value or 'none'}" for name, value in machine.versions.items()))
    for name, value in machine.environment.items():
        print_line(f"{name}={value}")
    print_line()
    print_table(_HEADER, map(_row, machine.devices), right=("free", "total", "MHz"))
    problems = [f"{d.device} {problem}." for d in machine.devices for problem in d.problems]
    print_line()
    for line in [*problems, *machine.notes] or ["Nothing wrong was found."]:
        print_line(line)


def _row(entry: Device) -> list[str]:
    link = [f"{entry.max_pcie_generation}.0"] if entry.max_pcie_generation else []
    link += [f"x{entry.pcie_width}"] if entry.pcie_width else []
    clocks = entry.clock_mhz, entry.max_clock_mhz
    cells = [
        entry.device,
        entry.name,
        entry.capability,
        None if entry.free_memory is None else format_bytes(entry.free_memory),
        None if entry.total_memory is None else format_bytes(entry.total_memory),
        "/".join(str(mhz or "-") for mhz in clocks) if any(clocks) else None,
        " ".join(link),
    ]
    return [cell or "-" for cell in cells]
