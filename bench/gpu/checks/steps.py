"""These checks time the full-scale workloads on the card, then hold the simulator against that.

A process has one kind of accelerator, so the second check reads the figures of the first.
"""

import gc
import math
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from common.cards import RIGS
from common.fullscale import WORKLOADS
from common.racing import race_steps
from common.workload import Workload

from gpu.checks.backends import Backend, Simulator
from gpu.figures import Recorder, figures_path, read_figures

_RATES = ("TFLOP/s in bfloat16", "TFLOP/s in float32", "TB/s of memory")
_SAMPLES, _MILLISECONDS = "{}: samples", "{}: ms in a step"
_SIMULATED = ("gpt2",)  # one shows that the code runs
_ROUNDS = 3
_SIDE = 8192  # of the matrices that measure a card
_MOST_OFF = 2  # the factor between the roofline's time and the card's


def on_the_card(backend: Backend, record: Recorder) -> None:
    if isinstance(backend, Simulator):
        backend.full_scale(slowdown=1)
    origin, rates = _rates(backend.device)
    record.note("origin of the rates", origin)
    for name, rate in zip(_RATES, rates, strict=True):
        record.note(name, f"{rate / 1e12:.4g}")
    for name in _SIMULATED if backend.simulated else WORKLOADS:
        _time_workload(name, backend.device, record)


def by_the_roofline(backend: Simulator, record: Recorder) -> None:
    measured = read_figures(figures_path(record.path.parent, "steps"))
    timed = [name for name in WORKLOADS if _MILLISECONDS.format(name) in measured]
    record.expect("workloads that the card timed", len(timed), ok=bool(timed))
    if not timed:
        return
    record.note("origin of the rates", measured["origin of the rates"].value)
    slowdown = 1e-3  # the card's own clock is read, so nobody need wait for it
    backend.full_scale(slowdown, [float(measured[name].value) * 1e12 for name in _RATES])
    for name in timed:
        samples, real = (measured[figure.format(name)] for figure in (_SAMPLES, _MILLISECONDS))
        step = _bare_step(replace(WORKLOADS[name], samples=int(samples.value)), backend.device)
        step()  # the optimizer makes its state
        before = backend.busy_seconds()
        step()
        milliseconds = (backend.busy_seconds() - before) / slowdown * 1e3
        ratio = milliseconds / float(real.value)
        seen = f"{milliseconds:.1f} ms: {ratio:.2f} of the {real.value} ms timed ({real.source})"
        record.expect(name, seen, ok=1 / _MOST_OFF <= ratio <= _MOST_OFF)


def _time_workload(name: str, device: torch.device, record: Recorder) -> None:
    """The batch is halved until it fits."""
    workload = WORKLOADS[name]
    while workload.samples:
        gc.collect()
        torch.accelerator.empty_cache()
        try:
            loss, seconds = _time_step(workload, device)
        except torch.OutOfMemoryError:
            workload = replace(workload, samples=workload.samples // 2)
            continue
        record.note(_SAMPLES.format(name), workload.samples)
        record.note(_MILLISECONDS.format(name), f"{seconds * 1e3:.1f}")
        record.expect(f"{name}: first loss", f"{loss:.2f}", ok=math.isfinite(loss))
        return
    record.note(name, "it does not fit on this card")


def _time_step(workload: Workload, device: torch.device) -> tuple[float, float]:
    step = _bare_step(workload, device)
    return step(), _seconds(step)


def _bare_step(workload: Workload, device: torch.device) -> Callable[[], float]:
    """Every step has the first batch, so that the card and the simulator see the same shapes."""
    (net, optimizer), batch = workload.build(device), workload.batch(0, device)

    def step() -> float:
        with workload.autocast(device):
            loss = net(**batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _rates(device: torch.device) -> tuple[str, list[float]]:
    """Those that the benchmarks assume for this card, or else its own, and which they are."""
    name = torch.get_device_module(device).get_device_name(device)
    for card in (card for rig in RIGS.values() for card in rig):
        if name.endswith(card.name):
            return f"the table's {card.name}", [card.half_flops, card.single_flops, card.bandwidth]
    single = torch.randn(_SIDE, _SIDE, device=device)
    half, copy = single.bfloat16(), torch.empty_like(single)
    torch.set_float32_matmul_precision("high")  # the table's rates are TF32's
    rates = [2 * _SIDE**3 / _seconds(partial(torch.mm, m, m), 5) for m in (half, single)]
    torch.set_float32_matmul_precision("highest")
    rates.append(2 * single.nbytes / _seconds(partial(copy.copy_, single), 20))
    return f"products and copies timed on the {name}, which the table of cards lacks", rates


def _seconds(step: Callable[[], object], count: int = 1) -> float:
    """The median leaves out a first round that warms up."""
    times = race_steps({"only": step}, _ROUNDS, count, torch.accelerator.synchronize)
    return statistics.median(times["only"])
