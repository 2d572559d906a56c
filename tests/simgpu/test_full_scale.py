import resource

import pytest
import torch
import torch.nn.functional as F

import simgpu

simgpu.install(4)

SIM = "sim:0"
RATES = simgpu.Rates(half_flops=1e13, float_flops=5e12, memory_bytes_per_s=1e12)


@pytest.fixture(autouse=True)
def fresh_devices():
    simgpu.reset()
    yield
    simgpu.full_scale(False)
    simgpu.reset()


@pytest.fixture
def large():
    simgpu.full_scale(True)
    simgpu.configure(0, slowdown=1e-3, rates=RATES, memory=64 << 30)


def seconds(run):
    simgpu.reset_stats()
    run()
    return simgpu.stats(0).busy_seconds / 1e-3


def test_large_tensors_are_charged_to_the_device_and_not_to_the_host(large):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    x = torch.randn(1 << 32, device=SIM)
    y = x.sin()
    assert torch.accelerator.memory_allocated(0) >= x.nbytes + y.nbytes == 32 << 30
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 500_000  # KiB
    with pytest.raises(torch.OutOfMemoryError):
        torch.cat([x, y, y])


@pytest.mark.parametrize(("dtype", "rate"), [(torch.bfloat16, 1e13), (torch.float32, 5e12)])
def test_a_product_costs_its_arithmetic(large, dtype, rate):
    a = torch.empty(4096, 4096, device=SIM, dtype=dtype)
    assert seconds(lambda: a @ a) == pytest.approx(2 * 4096**3 / rate, rel=0.01)


def test_a_pointwise_op_costs_its_traffic(large):
    a = torch.empty(1 << 28, device=SIM)
    assert seconds(lambda: a + a) == pytest.approx(3 * a.nbytes / 1e12, rel=0.01)


def test_labels_keep_their_values(large):
    labels = torch.arange(5000).to(SIM)
    assert (labels >= 1000).sum().item() == 4000


def test_backward_gives_gradients_of_the_right_shapes(large):
    with torch.device(SIM):
        net = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 3), torch.nn.BatchNorm2d(64))
        loss = F.mse_loss(net(torch.empty(8, 3, 66, 66)), torch.empty(8, 64, 64, 64))
    loss.backward()
    assert loss.item() == 1
    assert [p.grad.shape for p in net.parameters()] == [p.shape for p in net.parameters()]


def test_attention_keeps_no_matrix_of_scores(large):
    q = torch.empty(1, 8, 8192, 64, device=SIM, requires_grad=True)
    torch.accelerator.reset_peak_memory_stats(0)
    before = torch.accelerator.memory_allocated(0)
    F.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()
    assert torch.accelerator.max_memory_allocated(0) - before < 8 * q.nbytes


def test_values_return_when_it_is_switched_off(large):
    simgpu.full_scale(False)
    q = torch.randn(1, 2, 64, 16)
    on_sim = F.scaled_dot_product_attention(*[q.to(SIM)] * 3)
    torch.testing.assert_close(on_sim.cpu(), F.scaled_dot_product_attention(q, q, q))


def test_peer_access_needs_both_cards():
    simgpu.configure(1, peer_access=False)
    assert torch.sim.can_device_access_peer(0, 2)
    assert not torch.sim.can_device_access_peer(0, 1)


def test_an_index_out_of_range_is_counted():
    x, far = torch.ones(3, device=SIM), torch.tensor([7]).to(SIM)
    for index in (lambda: x[far], lambda: x.gather(0, far), lambda: x.index_select(0, far)):
        with pytest.raises((IndexError, RuntimeError)):
            index()
        assert simgpu.take_device_asserts() == 1
    with pytest.raises(RuntimeError):
        x + torch.ones(2, device=SIM)
    assert simgpu.take_device_asserts() == 0
