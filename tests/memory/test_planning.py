"""Plans that fit the simulated devices' memory, without running out first."""

import pytest
import simgpu
import torch
import torch.nn.functional as F
from reference import Around, both_routes, check_call, rand, same, same_gradients, train, twins
from torch import nn

from .scarcity import MIB, heavy, hungry, limit, never_out_of_memory, peak_during


def check_step(model, twin, route, x, y):
    model.zero_grad()
    twin.zero_grad()
    loss, expected = train(model, route, x, target=y), F.mse_loss(twin(x.cpu()), y.cpu())
    expected.backward()
    same(loss, expected)
    same_gradients(model.module, twin)


@both_routes
@pytest.mark.parametrize("device_ids", [(0, 1), (0,), (0, 0), (1, 0, 2)])
def test_a_batch_far_larger_than_all_memory(sim, route, device_ids):
    net, twin = twins(hungry())
    model = sim.wrap(net, device_ids, shares=None, loss_fn=nn.MSELoss())
    for index, mebibytes in enumerate((10, 6, 4)):
        limit(index, mebibytes)
    with never_out_of_memory():
        check_step(model, twin, route, rand(64, 256, 6), rand(64, 64))


@both_routes
def test_a_device_that_holds_exactly_one_sample(sim, route):
    net, twin = twins(Around(lambda self, x: self.net(x).mean(1), hungry().net[:3]))
    x, y = rand(5, 2048, 6), rand(5, 64)
    model = sim.wrap(net, shares=(1, 1), loss_fn=nn.MSELoss())
    one = peak_during(lambda: net(x[:1].to("sim:0")).sum().backward(), 0) / MIB
    limit(0, 1.3 * one)
    limit(1, 1.3 * one)
    check_step(model, twin, route, x, y)
    assert model.plan.micro_batches == ((1, 1, 1), (1, 1))


def contrastive(z):
    half = len(z) // 2
    return F.cross_entropy(z[:half] @ z[half:].T, torch.arange(half, device=z.device))


def soft_f1(output, target):
    p, truth = output.sigmoid(), (target > 0).to(output)
    return 1 - (2 * (p * truth).sum(0) / (p + truth).sum(0)).mean()


def test_an_unchanged_loop_with_a_contrastive_loss_fits_too(sim):
    net, twin = twins(hungry())
    model, x = sim.wrap(net), rand(64, 256, 6)
    limit(0, 24)
    limit(1, 10)
    contrastive(model(x)).backward()
    contrastive(twin(x)).backward()
    same_gradients(net, twin)


@both_routes
def test_a_loss_fn_over_the_whole_batch_fits_too(sim, route):
    net, twin = twins(hungry())
    model, x, y = sim.wrap(net, loss_fn=soft_f1), rand(48, 256, 6), rand(48, 64)
    limit(0, 12)
    limit(1, 8)
    train(model, route, x, target=y)
    soft_f1(twin(x), y).backward()
    same_gradients(net, twin)


@pytest.mark.parametrize("size", [14, 30])
def test_two_views_before_one_backward(sim, size):
    """With 14 samples, the first view runs in one pass and keeps most of the memory."""
    net, twin = twins(hungry())
    model, a, b = sim.wrap(net, shares=(1, 1)), rand(size, 256, 6), rand(size, 256, 6)
    limit(0, 12)
    limit(1, 12)
    for module in (model, model, twin, twin):
        contrastive(torch.cat([module(a), module(b)])).backward()
    same_gradients(net, twin)


def test_two_views_leave_room_for_the_first_gradients_to_arrive(sim):
    net, twin = twins(heavy())
    model, a, b = sim.wrap(net, (0,), shares=None), rand(900, 256), rand(900, 256)
    limit(0, 36)
    for module in (model, twin):
        F.mse_loss(module(a).mean(1), module(b).mean(1)).backward()
    assert len(model.plan.micro_batches[0]) > 1
    same_gradients(net, twin)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("device_ids", [(0, 1), (0,)])
def test_evaluation_is_micro_batched_in_larger_pieces(sim, mode, device_ids):
    net, twin = twins(hungry())
    model, x = sim.wrap(net, device_ids, shares=[1] * len(device_ids)), rand(64, 256, 6)
    limit(0, 6)
    limit(1, 6)
    model(x[:16]).sum().backward()
    in_training = max(model.plan.micro_batches[0])
    with mode(), never_out_of_memory():
        same(model.eval()(x), twin(x))
    assert in_training < max(model.plan.micro_batches[0]) < model.plan.sizes[0]


@both_routes
def test_the_plan_follows_the_input_shape(sim, route):
    net, twin = twins(hungry())
    model, largest = sim.wrap(net, shares=(1, 1), loss_fn=nn.MSELoss()), {}
    limit(0, 10)
    limit(1, 10)
    for length in (8, 256, 270, 64, 400, 8):
        with never_out_of_memory():
            check_step(model, twin, route, rand(24, length, 6), rand(24, 64))
        largest[length] = max(model.plan.micro_batches[1])
    assert 12 == largest[8] == largest[64] > largest[256] > largest[400]


@both_routes
def test_memory_that_grows_with_the_square_of_the_length(sim, route):
    def attend(self, x):
        h = self.net(x)
        return ((h @ h.mT).softmax(-1) @ h).mean(1)

    net, twin = twins(Around(attend))
    model = sim.wrap(net, shares=(1, 1), loss_fn=nn.MSELoss())
    limit(0, 16)
    limit(1, 16)
    for length in (16, 60, 150, 164, 250):
        with never_out_of_memory():
            check_step(model, twin, route, rand(40, length, 6), rand(40, 5))
    assert len(model.plan.micro_batches[1]) > 1


@both_routes
@pytest.mark.parametrize("fused", [False, True])
def test_adams_state_has_its_room_from_the_first_step(sim, route, fused):
    """A fused optimizer's steps do not show in the weights' versions."""
    net, twin = twins(heavy())
    model = sim.wrap(net, shares=(1, 1), loss_fn=nn.MSELoss())
    optimizers = [torch.optim.Adam(m.parameters(), 1e-4, fused=fused) for m in (net, twin)]
    x, y, plans = rand(1000, 256), rand(1000, 256), set()
    limit(0, 24)
    for _ in range(4):
        with never_out_of_memory():
            check_step(model, twin, route, x, y)
        for optimizer in optimizers:
            optimizer.step()
        plans.add(model.plan)
    (plan,) = plans
    assert len(plan.micro_batches[0]) > 1 == len(plan.micro_batches[1])


@both_routes
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_model_that_fills_most_of_the_device_gets_large_pieces(sim, route, set_to_none):
    """There is room for the gradients twice, or thrice if they are kept, and 4 MiB more."""
    net, twin = twins(heavy())
    model = sim.wrap(net, (0,), shares=None, loss_fn=nn.MSELoss())
    x, y = rand(1000, 256), rand(1000, 256)
    limit(0, 12 if set_to_none else 16)
    for _ in range(3):
        model.zero_grad(set_to_none)
        with never_out_of_memory():
            train(model, route, x, target=y)
        assert min(model.plan.micro_batches[0]) > 50
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)


@both_routes
def test_half_precision_weights_have_room_for_their_wider_sums(sim, route):
    model = sim.wrap(heavy().bfloat16(), shares=(0, 1), loss_fn=nn.MSELoss())
    x = torch.randn(1500, 256).bfloat16()
    limit(1, 6)
    with never_out_of_memory():
        train(model, route, x, target=x)
    assert len(model.plan.micro_batches[1]) > 2


@pytest.mark.parametrize("output_device", [0, 1])
def test_large_gathered_outputs_have_their_room(sim, output_device):
    net, twin = twins(hungry().net)
    model = sim.wrap(net, shares=(1, 1), output_device=output_device)
    limit(0, 30)
    limit(1, 30)
    with never_out_of_memory():
        check_call(model, twin, rand(48, 256, 6))
    passes = list(map(len, model.plan.micro_batches))
    assert passes[output_device] > passes[1 - output_device]


@both_routes
def test_outputs_that_could_never_be_gathered_fit_with_loss_fn(sim, route):
    net, twin = twins(hungry().net[:3])
    model = sim.wrap(net, shares=(1, 1), loss_fn=nn.MSELoss())
    limit(0, 6)
    limit(1, 6)
    check_step(model, twin, route, rand(64, 256, 6), rand(64, 256, 64))


@both_routes
def test_the_gradient_of_a_large_input_has_its_room(sim, route):
    net, twin = twins(hungry().net[1:])
    model = sim.wrap(net, shares=(3, 1), loss_fn=lambda out: out.square().mean())
    x = rand(64, 256, 64).requires_grad_()
    on_device = x.detach().to("sim:0").requires_grad_()
    limit(0, 30)
    with never_out_of_memory():
        if route == "call":
            model.loss_fn = lambda out, _: out.square().mean()
            model(on_device, target=torch.zeros(64)).backward()
        else:
            model.forward_backward(on_device)
    twin(x).square().mean().backward()
    same(on_device.grad, x.grad)
    same_gradients(net, twin)


def test_a_large_shared_argument_has_its_room(sim):
    net, twin = twins(Around(lambda self, x, table: self.net(x + table[0]), hungry()))
    model = sim.wrap(net, shares=(1, 1), batch_dims={1: None})
    limit(1, 20)
    with never_out_of_memory():
        check_call(model, twin, rand(32, 256, 6), rand(130_000, 6))


@both_routes
@pytest.mark.parametrize("reserve", [12 * MIB, [0, 12 * MIB], [None, 12 * MIB]])
def test_reserved_memory_stays_free(sim, route, reserve):
    net, twin = twins(hungry())
    model = sim.wrap(net, shares=(1, 1), loss_fn=nn.MSELoss(), reserve_memory=reserve)
    limit(1, 20)
    peak = peak_during(lambda: check_step(model, twin, route, rand(36, 256, 6), rand(36, 64)), 1)
    assert 5 * MIB < peak <= 8 * MIB


def test_a_reserve_that_leaves_nothing_is_refused(sim):
    model = sim.wrap(hungry(), reserve_memory=8 << 30)
    with pytest.raises(torch.OutOfMemoryError, match="reserve_memory"):
        model(rand(8, 4, 6))


def test_memory_sets_pieces_in_multiples(sim):
    net, twin = twins(hungry())
    model = sim.wrap(net, shares=(1, 1), multiple_of=3)
    limit(0, 10)
    limit(1, 6)
    check_call(model, twin, rand(43, 256, 6))
    pieces = [size for own in model.plan.micro_batches for size in own]
    assert len(pieces) > 6 and sum(size % 3 != 0 for size in pieces) == 1


def test_a_fast_card_with_little_memory_keeps_its_share(sim):
    simgpu.repeatable_time(True)
    simgpu.check_races(False)
    model = sim.wrap(hungry(16), shares=None, loss_fn=nn.MSELoss())
    simgpu.configure(0, slowdown=15)
    simgpu.configure(1, slowdown=5)
    limit(1, 14)
    x, y = rand(64, 512, 6), rand(64, 16)
    for _ in range(6):
        model.forward_backward(x, target=y)
    assert model.plan.sizes[1] > 1.5 * model.plan.sizes[0]
    assert len(model.plan.micro_batches[1]) > 1 == len(model.plan.micro_batches[0])


@both_routes
def test_shapes_stay_few_while_the_free_memory_wavers(sim, route):
    model, shapes = sim.wrap(hungry(16), (0,), shares=None, loss_fn=nn.MSELoss()), set()
    x, y = rand(23, 256, 6), rand(23, 16)
    limit(0, 2.5)
    for step in range(20):
        clutter = torch.empty(step * 5000 % 30_000, dtype=torch.uint8, device="sim:0")
        train(model, route, x, target=y)
        shapes.update(model.plan.micro_batches[0])
        del clutter
    assert len(shapes) <= 2 and max(shapes) < 23


@both_routes
def test_the_peak_is_flat_in_the_batch_size(sim, route):
    model = sim.wrap(hungry(16), shares=(1, 1), loss_fn=nn.MSELoss(), max_micro_batch=4)

    def peak(size):
        x, y = rand(size, 256, 6), rand(size, 16)
        return peak_during(lambda: train(model, route, x, target=y), 1)

    assert peak(160) < 1.05 * peak(16)


def test_a_device_that_cannot_accumulate_gets_one_pass_of_a_plain_call(sim):
    net, twin = twins(heavy())
    model = sim.wrap(net, shares=(1, 1))
    limit(1, 10)  # the weights and their gradients, but no second set of gradients
    check_call(model, twin, rand(512, 256))
    assert len(model.plan.micro_batches[1]) == 1 and 0 < model.plan.sizes[1] < 256
