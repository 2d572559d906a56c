"""Devices that cannot run this torch, or a precision."""

import pytest
import simgpu
import torch
from reference import check_call, mlp, rand, same, twins

from balancedp.hardware.fitness import why_unfit
from hardware.faults import lack_kernels

pytestmark = pytest.mark.usefixtures("fresh_hardware")


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16], ids=str)
def test_a_sound_device_is_fit(rig, dtype):
    state = torch.get_rng_state()
    assert why_unfit(rig.device(1), dtype) is None
    assert torch.equal(state, torch.get_rng_state())


def test_the_answer_is_cached(sim):
    why_unfit(sim.device(1), torch.float16)
    ops = simgpu.stats(1).ops
    why_unfit(sim.device(1), torch.float16)
    assert simgpu.stats(1).ops == ops > 0


def test_a_full_device_is_asked_again(sim, monkeypatch):
    simgpu.configure(1, memory=0)
    assert why_unfit(sim.device(1), torch.float16) is None
    simgpu.configure(1, memory=1 << 20)
    lack_kernels(monkeypatch, 1)
    assert "no kernel image" in why_unfit(sim.device(1), torch.float16)


def test_wrong_results(sim, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: a.mm(b) * (a.device.index != 1))
    assert why_unfit(sim.device(1), torch.float16) == "it gives wrong results for float16"


@pytest.mark.parametrize("shares", [None, (1, 1, 1)])
def test_a_card_without_kernels_is_left_out(sim, monkeypatch, shares):
    lack_kernels(monkeypatch, 1)
    net, twin = twins(mlp())
    model = sim.wrap(net, (0, 1, 2), shares)
    with pytest.warns(UserWarning, match=r"sim:1 is left out.*no kernel image.*sm_80") as caught:
        for _ in range(2):
            check_call(model, twin, rand(12, 6))
    assert len(caught) == 1
    assert model.plan.sizes[1] == 0
    assert "sim:1 is left out, because it cannot run a kernel" in model.report()


def test_a_card_is_left_out_only_in_the_precision_that_it_lacks(sim, monkeypatch):
    monkeypatch.setattr(torch.sim, "is_bf16_supported", lambda: torch.sim.current_device() != 1)
    net, twin = twins(mlp().float())
    model, x = sim.wrap(net), torch.randn(8, 6)
    warning = pytest.warns(UserWarning, match="sim:1 is left out.*bfloat16")
    with warning, torch.autocast("sim", torch.bfloat16):
        same(model(x).float(), twin(x), 0.03)
    assert model.plan.sizes == (8, 0)
    with torch.autocast("sim", torch.float16):
        same(model(x).float(), twin(x), 0.005)
    assert model.plan.sizes == (6, 2)
