"""Who gets which samples, and in what state the replicas run."""

import pytest
import simgpu
import torch
import torch.nn.functional as F
from reference import Around, both_routes, check_call, mlp, rand, same, train, twins
from torch import nn

from .checks import check_loss


def test_shards_follow_the_shares_in_order(rig):
    seen = set()

    def body(self, x, rows):
        seen.add((x.device, self.net[0].weight.device, *rows.tolist()))
        return self.net(x)

    model = rig.wrap(Around(body), (0, 1, 2), shares=(5, 2, 1))
    assert model.plan is None
    model(rand(200, 6), torch.arange(200))
    shards = enumerate([range(125), range(125, 175), range(175, 200)])
    assert seen >= {(rig.device(k), rig.device(k), *rows) for k, rows in shards}
    assert model.plan.sizes == (125, 50, 25)
    assert model.plan.micro_batches == ((125,), (50,), (25,))


@pytest.mark.parametrize("size", [1, 2, 3, 9, 64])
@pytest.mark.parametrize("device_ids", [(0, 1, 2, 3), (2, 0), (1, 1), (3,)])
def test_any_batch_on_any_devices(rig, size, device_ids):
    net, twin = twins(Around(lambda self, x, gain: self.net(x) * gain))
    model = rig.wrap(net, device_ids, shares=(5, 1, 3, 2)[: len(device_ids)])
    check_call(model, twin, rand(size, 6), gain=2.0)
    assert sum(model.plan.sizes) == size
    assert model(rand(size, 6), gain=1.0).device == rig.device(device_ids[0])


@pytest.mark.parametrize(
    ("shares", "sizes"),
    [((0, 1), (0, 12)), ((1, 0), (12, 0)), ((11, 1), (11, 1)), ((0.25, 0.75), (3, 9))],
)
@both_routes
def test_shares_are_proportions_or_exact_sizes(rig, route, shares, sizes):
    model = check_loss(rig, route, nn.MSELoss(), (rand(12, 6), rand(12, 5)), shares=shares)
    assert model.plan.sizes == sizes


@pytest.mark.parametrize("shares", [(5, 3), None])
@both_routes
def test_every_pass_has_a_multiple(rig, route, shares):
    seen = set()

    def body(self, x):
        seen.add(len(x))
        return self.net(x).view(-1, 4, 5).softmax(1).flatten(0, 1)

    batches = [(rand(size, 6), rand(size, 5)) for size in (20, 4, 44)]
    check_loss(rig, route, nn.MSELoss(), *batches, net=Around(body), multiple_of=4, shares=shares)
    assert {size % 4 for size in seen} == {0}


@pytest.mark.parametrize("size", [3, 5, 23])
def test_one_piece_takes_the_remainder(rig, size):
    model = check_loss(rig, "call", nn.MSELoss(), (rand(size, 6), rand(size, 5)), multiple_of=4)
    assert sum(shard % 4 > 0 for shard in model.plan.sizes) == 1


@both_routes
def test_training_follows_one_device_while_the_balancer_moves(rig, route):
    net, twin = twins(mlp())
    model = rig.wrap(net, (0, 1, 2), shares=None, loss_fn=nn.CrossEntropyLoss())
    optimizers = [torch.optim.AdamW(m.parameters(), 0.01) for m in (model, twin)]
    for _ in range(12):
        x, y = rand(23, 6), torch.randint(5, (23,))
        train(model, route, x, target=y)
        F.cross_entropy(twin(x), y).backward()
        for optimizer, module in zip(optimizers, (model, twin), strict=True):
            nn.utils.clip_grad_norm_(module.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    for p, q in zip(net.parameters(), twin.parameters(), strict=True):
        same(p, q, 1e-7)


@both_routes
def test_fixed_shares_and_pieces_repeat_bit_for_bit(rig, route):
    def run():
        torch.manual_seed(1)
        net = nn.Sequential(nn.Linear(6, 16), nn.Dropout(), nn.Linear(16, 5))
        model = rig.wrap(net, (0, 1, 1), (3, 2, 1), loss_fn=nn.MSELoss(), max_micro_batch=4)
        for _ in range(3):
            train(model, route, torch.randn(24, 6), target=torch.randn(24, 5))
        return [p.grad for p in net.parameters()]

    torch.testing.assert_close(run(), run(), rtol=0, atol=0)


def test_the_loss_inside_keeps_large_outputs_off_the_first_device(sim):
    model = sim.wrap(nn.Linear(6, 4000), loss_fn=nn.CrossEntropyLoss(), shares=(1, 1))
    x, y = torch.randn(512, 6), torch.randint(4000, (512,))
    simgpu.reset_stats()
    model(x, target=y).backward()
    assert simgpu.stats(1).bytes_out < 256 * 4000 * 4 / 10


@pytest.mark.parametrize("where", [2, "cpu"])
@pytest.mark.parametrize("device_ids", [(1, 0), (1,)])
@pytest.mark.parametrize("reduction", ["auto", "gather"])
@both_routes
def test_the_output_device(sim, route, where, device_ids, reduction):
    x, y = rand(8, 6), rand(8, 5)
    options = {"device_ids": device_ids, "shares": None, "reduction": reduction}
    model = check_loss(sim, route, nn.MSELoss(), (x, y), output_device=where, **options)
    device = torch.device("cpu") if where == "cpu" else sim.device(where)
    assert model(x).device == train(model, route, x, target=y).device == device


def test_a_replica_runs_with_its_device_selected(sim):
    model = sim.wrap(Around(lambda self, x: x + torch.ones(6, device="sim")), (2, 1))
    x = rand(8, 6)
    same(model(x), x + 1)
    assert torch.accelerator.current_device_index() == 0


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_grad_mode_and_autocast_reach_the_replicas(rig, mode, dtype):
    seen = []

    def body(self, x):
        output = self.net(x)
        if len(x) in (75, 25):  # a shard, not a probe
            seen.append((output.dtype, output.requires_grad, output.is_inference()))
        return output

    model, x = rig.wrap(Around(body).float()), torch.randn(100, 6)
    with mode(), torch.autocast(rig.kind, dtype=dtype):
        assert model(x).dtype == dtype
    assert seen == [(dtype, mode is torch.enable_grad, mode is torch.inference_mode)] * 2
    model(x).sum().backward()
    assert seen[2:] == [(torch.float32, True, False)] * 2


def test_autocast_sees_each_update_of_the_weights(rig):
    net, twin = twins(mlp().float())
    model, x = rig.wrap(net), torch.randn(8, 6)
    with torch.autocast(rig.kind, dtype=torch.bfloat16):
        for _ in range(2):
            same(model(x).float(), twin(x.clone()).float(), 3e-2)
            for module in (net, twin):
                module[2].bias.data.add_(1)
            torch.clear_autocast_cache()  # the twin's
