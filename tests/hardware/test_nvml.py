"""NVML through the real pynvml: matching, the first guess, headroom and the report."""

import gc
import os
import sys
import uuid

import pynvml
import pytest
import torch
from reference import check_call, mlp, rand, twins

from balancedp.hardware import nvml as ours
from balancedp.hardware.devices import CPU, card_of, guess_speed
from balancedp.hardware.memory import free_memory
from balancedp.hardware.symptoms import symptoms
from hardware.stand_in import GIB, UNKNOWN_MEMORY

ERRORS = [
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_GPU_IS_LOST,
    pynvml.NVML_ERROR_UNKNOWN,
]


@pytest.fixture
def torchs_figure():
    """The free memory of the first device, on which other tests may have left tensors."""
    gc.collect()
    return 4 * GIB - torch.sim.memory_allocated(0)


@pytest.mark.parametrize("visible", [(0, 1, 2), (2, 0, 1), (2,), (1, 0)], ids=str)
def test_cards_are_matched_however_they_are_ordered_or_masked(nvml, sim, visible):
    cards = [nvml.add("twin", free=(k + 1) * GIB, max_clock=1000 + k) for k in range(3)]
    nvml.show(*(cards[k] for k in visible))
    nvml.fail("PciBusId", pynvml.NVML_ERROR_NOT_SUPPORTED)
    for index, k in enumerate(visible):
        assert free_memory(sim.device(index)) == (k + 1) * GIB
        assert card_of(sim.device(index)).read().max_clock_mhz == 1000 + k


def test_the_pci_address_is_the_last_resort(nvml, sim):
    nvml.show(*reversed([nvml.add("a", free=GIB), nvml.add("b", free=2 * GIB)]))
    nvml.fail("ByUUID", pynvml.NVML_ERROR_NO_PERMISSION)
    assert [free_memory(sim.device(k)) for k in (0, 1)] == [2 * GIB, GIB]


def test_a_device_that_nvml_does_not_list_gets_no_other_cards_figures(nvml, sim, torchs_figure):
    card = nvml.add("a", free=GIB)
    card.properties.uuid, card.properties.pci_bus_id = uuid.UUID(int=1), 0x77
    nvml.show(card)
    assert card_of(sim.device(0)) is None
    assert free_memory(sim.device(0)) == torchs_figure


def test_devices_without_a_uuid_never_start_nvml(nvml, sim, torchs_figure):
    assert (guess_speed(sim.device(0)), free_memory(sim.device(0))) == (1.0, torchs_figure)
    assert card_of(CPU) is None
    assert nvml.calls == 0


def test_a_mig_slice_has_its_own_memory_and_its_parents_clocks(nvml, sim):
    nvml.add("A100", partitioned=1, free=3 * GIB, max_clock=1410)
    nvml.add("other slice", parent=0, free=2 * GIB)
    nvml.show(nvml.add("A100 MIG 1g.5gb", parent=0, free=GIB))
    card = card_of(sim.device(0))
    assert (card.is_slice, card.read().max_clock_mhz) == (True, 1410)
    assert free_memory(sim.device(0)) == GIB


def test_a_slice_that_leads_only_to_its_parent_keeps_torchs_memory(nvml, sim, torchs_figure):
    parent = nvml.add("A100", partitioned=1, free=GIB)
    parent.run({7: GIB, 8: GIB})
    nvml.show(nvml.add("A100 MIG 1g.5gb", parent=0))
    nvml.fail("ByUUID", pynvml.NVML_ERROR_NO_PERMISSION)
    card = card_of(sim.device(0))
    assert (card.is_slice, card.other_processes(), card.count_rivals()) == (True, None, 0)
    assert free_memory(sim.device(0)) == torchs_figure


@pytest.mark.parametrize(("nvml_free", "expected"), [(GIB, GIB), (0, 0), (9 * GIB, None)])
def test_headroom_is_the_smaller_figure_plus_torchs_idle_cache(
    nvml, sim, monkeypatch, torchs_figure, nvml_free, expected
):
    nvml.show(nvml.add("a", total=16 * GIB, free=nvml_free))
    stats = {"reserved_bytes.all.current": 700, "allocated_bytes.all.current": 200}
    monkeypatch.setattr(torch.accelerator, "memory_stats", lambda _: stats)
    assert free_memory(sim.device(0)) == (torchs_figure if expected is None else expected) + 500


def test_the_wrapper_plans_within_nvmls_headroom(nvml, sim):
    nvml.show(nvml.add("roomy"), nvml.add("crowded", free=200_000))
    net, twin = twins(mlp())
    model = sim.wrap(net, shares=(1, 1))
    check_call(model, twin, rand(2000, 6))
    assert len(model.plan.micro_batches[0]) == 1 < len(model.plan.micro_batches[1])


def test_old_drivers_answer_through_the_old_functions(nvml, sim):
    nvml.show(nvml.add("a", free=GIB, throttle=0x4))
    nvml.fail("MemoryInfo_v2", pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    assert free_memory(sim.device(0)) == GIB
    nvml.fail("EventReasons", pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    assert card_of(sim.device(0)).read().throttle_bits == 0x4


def test_a_failed_query_costs_only_its_own_figure(nvml, sim, torchs_figure):
    nvml.show(nvml.add("a", free=GIB))
    nvml.fail("Pcie", pynvml.NVML_ERROR_NOT_SUPPORTED)
    reading = card_of(sim.device(0)).read()
    assert (reading.pcie_width, reading.max_pcie_generation) == (None, None)
    assert (reading.clock_mhz, free_memory(sim.device(0))) == (1900, GIB)
    nvml.fail("MemoryInfo", pynvml.NVML_ERROR_NOT_SUPPORTED)
    assert free_memory(sim.device(0)) == torchs_figure


def test_a_name_that_does_not_decode(nvml):
    nvml.add("good")
    nvml.add("bad").name = b"\xf8\x95"
    assert ours.listed_names() == ["good", "unknown"]


def test_old_bindings_return_bytes(nvml, monkeypatch):
    unwrapped = pynvml.nvmlSystemGetDriverVersion.__wrapped__
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", unwrapped)
    assert ours.driver_version() == "580.65.06"


def test_other_processes(nvml, sim):
    card = nvml.add("a")
    card.run({os.getpid(): 5, 1 << 23: GIB, 1 << 24: UNKNOWN_MEMORY})
    nvml.show(card)
    expected = [ours.Process(1 << 23, GIB), ours.Process(1 << 24, None)]
    assert card_of(sim.device(0)).other_processes() == expected


@pytest.mark.parametrize(
    ("second", "sizes"),
    [
        ({}, (30, 30)),
        ({"processors": 40, "bus_bits": 192}, (40, 20)),
        ({"max_clock": 1000, "memory_clock": 4500}, (40, 20)),
        ({"clock": 500, "throttle": 0x40}, (40, 20)),
        ({"clock": 210, "throttle": 0x1}, (30, 30)),
        ({"clock": 210, "throttle": 0x1 | 0x4}, (30, 30)),
    ],
    ids=["equal", "smaller", "slower", "hot", "idle", "idle and capped"],
)
def test_the_first_split_follows_the_specifications(nvml, sim, second, sizes):
    nvml.show(*reversed([nvml.add("second", **second), nvml.add("first")]))
    net, twin = twins(mlp())
    model = sim.wrap(net, shares=None)
    check_call(model, twin, rand(60, 6))
    assert model.plan.sizes == sizes


@pytest.mark.parametrize("absence", ["library", "driver", "bindings"])
def test_without_nvml_the_figures_are_torchs(nvml, sim, request, monkeypatch, absence):
    nvml.show(nvml.add("a", free=GIB), nvml.add("b", processors=40, max_clock=100))
    if absence == "library":
        request.getfixturevalue("no_driver")
    elif absence == "driver":
        nvml.fail("Init", pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    else:
        monkeypatch.setitem(sys.modules, "pynvml", None)
    net, twin = twins(mlp())
    model = sim.wrap(net, shares=None)
    check_call(model, twin, rand(60, 6))
    assert model.plan.sizes == (40, 20)
    assert free_memory(sim.device(0)) > 3 * GIB
    cause = {"library": "Library Not Found", "driver": "Driver Not Loaded", "bindings": "pynvml"}
    assert cause[absence] in ours.why_absent()


@pytest.mark.parametrize("error", ERRORS)
def test_training_outlives_nvml_and_uses_it_again(nvml, sim, error):
    nvml.show(nvml.add("a", free=GIB), nvml.add("b", throttle=0x20))
    net, twin = twins(mlp())
    model = sim.wrap(net)
    check_call(model, twin, rand(8, 6))
    nvml.fail("", error)
    before = nvml.calls
    for _ in range(18):
        check_call(model, twin, rand(8, 6))
    assert nvml.calls > before
    assert "heat" not in model.report()
    assert free_memory(sim.device(0)) > 3 * GIB
    nvml.fail("", 0)
    assert "heat" in model.report()


def test_most_steps_do_not_query_nvml(nvml, sim):
    nvml.show(nvml.add("a"), nvml.add("b"))
    model, counts = sim.wrap(mlp()), []
    for _ in range(24):
        model(rand(8, 6)).sum().backward()
        counts.append(nvml.calls)
    assert 0 < len(set(counts[4:])) <= 3


def test_the_report_says_why_a_card_is_slow(nvml, sim):
    slow, sound = nvml.add("slow", clock=900, throttle=0x44, width=4), nvml.add("sound")
    # In a container NVML lists this process under the host's id for it.
    slow.run({1 << 23: GIB, 1 << 24: GIB})
    sound.run({1 << 23: GIB})
    nvml.show(sound, slow)
    model = sim.wrap(mlp())
    model(rand(8, 6))
    assert [line for line in model.report().splitlines()[3:] if line.startswith("sim")] == [
        "sim:1 is throttled by its power cap and heat, at 900 of 2000 MHz.",
        "sim:1 has a narrow PCIe link: x4 of x16.",
        "sim:1 is shared with 1 other process.",
    ]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, None),
        ({"throttle": 0x1, "clock": 210, "generation": 1}, None),
        ({"width": 8, "max_width": 8}, None),
        ({"width": 0, "max_width": 0, "max_generation": 0}, None),
        ({"throttle": 0x8}, "hardware slowdown"),
        ({"throttle": 0x80}, "brake"),
        ({"width": 4, "max_width": 4}, "narrow PCIe link: x4"),
        ({"width": 8, "throttle": 0x1}, "x8 of x16 (it is idle"),
        ({"max_generation": 3}, "PCIe 4 card in a PCIe 3 slot"),
    ],
    ids=str,
)
def test_symptoms(nvml, sim, fields, expected):
    nvml.show(nvml.add("a", **fields))
    found = symptoms(card_of(sim.device(0)).read())
    assert [expected in text for text in found] == [True] if expected else not found


@pytest.mark.gpu
def test_the_real_library_agrees_with_torch():
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        free, _ = torch.cuda.mem_get_info(device)
        assert card_of(device).free_memory() == pytest.approx(free, abs=GIB)
        assert 0.01 < guess_speed(device) < 100
