"""What fits on the devices together trains, and the user's loop stays as it is."""

import copy
import functools
import gc
import io
import random

import pytest
import simgpu
import torch
import torch.nn.functional as F
from memory.scarcity import hungry, never_out_of_memory, out_of_memory, worker
from reference import both_routes, rand, same, same_gradients, train, twins
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from balancedp import BalancedDataParallel
from balancedp.comm import fetcher, link, owner_sums

from .towers import LAYERS, WEIGHTS, WIDTH, limit, owners, pooled, residual, slow_links, tower

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EVERY = range(LAYERS)


def adam(net):
    return torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], 1e-3)


def same_training(model, twin, route, optimizers=None, *, steps=2, calls=1):
    optimizers = optimizers or (adam(model), adam(twin))
    for _ in range(steps):
        for _ in range(calls):
            x, y = rand(8, WIDTH), rand(8, WIDTH)
            expected = F.mse_loss(twin(x), y)
            expected.backward()
            same(train(model, route, x, target=y), expected)
        same(*(nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, twin)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        same(p, q, 1e-7)
    return optimizers


@both_routes
@pytest.mark.parametrize(
    ("frozen", "room", "places"),
    [
        ((), (3.2, 3.2), {"sim:0", "sim:1"}),
        ((), (1.2, 1.2), {"sim:0", "sim:1", "cpu"}),
        (EVERY, (1, 1), {"sim:0", "sim:1"}),
        (EVERY, (0.55, 0.55), {"sim:0", "sim:1", "cpu"}),
    ],
)
@pytest.mark.parametrize("calls", [1, 3], ids=["one call", "accumulated"])
def test_a_model_that_fits_on_no_device(route, frozen, room, places, calls):
    net, twin = twins(tower(frozen=frozen))
    before, optimizers = list(net.parameters()), (adam(net), adam(twin))
    limit(*room)
    model = pooled(net, shares=[1, 1], loss_fn=F.mse_loss)
    with never_out_of_memory():
        same_training(model, twin, route, optimizers, calls=calls)
    assert model.plan.sizes == (4, 4) and owners(net) == places
    assert all(p is q for p, q in zip(before, net.parameters(), strict=True))


@both_routes
def test_one_device_and_the_host(route):
    net, twin = twins(tower(frozen=EVERY))
    limit(0.7)
    same_training(pooled(net, [0], None, loss_fn=F.mse_loss), twin, route)
    assert owners(net) == {"sim:0", "cpu"}


@pytest.mark.parametrize(("frozen", "room"), [(EVERY, 0.95), ((), 3.2)])
def test_two_calls_in_one_backward_pass(frozen, room):
    net, twin = twins(tower(frozen=frozen))
    limit(room, room)
    model, x, z = pooled(net, shares=[1, 1]), rand(4, WIDTH), rand(4, WIDTH)
    for each in (model, twin):
        (each(x) * each(z)).sum().backward()
    same_gradients(net, twin)


def test_an_owner_without_room_for_its_gradients_is_named():
    route = "forward_backward"  # a plain call's backward pass is the user's own
    net, twin = twins(tower())
    model, x = pooled(net, loss_fn=F.mse_loss), rand(8, WIDTH)
    optimizers = same_training(model, twin, route, steps=4)
    limit(9, 0.1)
    with pytest.raises(torch.OutOfMemoryError, match=r"sim:1 needs 1\.5 MiB for the gradients"):
        train(model, route, x, target=x)
    assert all(p.grad is None for p in net.parameters())
    limit(9, 9)
    same_training(model, twin, route, optimizers)


def test_weights_that_have_room_are_fetched_once_for_all_passes():
    net = tower(frozen=EVERY)
    model, x = pooled(net, shares=[0, 1], loss_fn=F.mse_loss, max_micro_batch=2), rand(8, WIDTH)
    model.forward_backward(x, target=x)
    remote = sum(m.weight.nbytes for m in net.net if m.weight.device.index == 0)
    assert model.report_dict()["sim:1/fetched_bytes"] * 4 == remote > 0


def test_the_report_says_what_lives_where_and_what_is_fetched():
    net = tower(frozen=EVERY)
    limit(0.55, 0.55)
    model, x = pooled(net, shares=[1, 1], loss_fn=F.mse_loss), rand(8, WIDTH)
    assert "The host owns 768.0 KiB of parameters (50%)." in model.report()
    model.forward_backward(x, target=x)
    simgpu.reset_stats()
    model.forward_backward(x, target=x)
    fetched = model.report_dict()["sim:1/fetched_bytes"]
    assert fetched == pytest.approx(simgpu.stats(1).bytes_in, rel=0.02) and fetched > WEIGHTS
    line = (
        f"sim:1 owns 384.0 KiB of parameters (25%), and fetched {fetched / 2**20:.1f} MiB in each"
    )
    assert line in model.report()


def test_without_the_option_errors_and_warnings_name_it_if_it_would_help(sim):
    net, x = tower().to("sim:0"), rand(8, WIDTH)
    limit(0.05, 0.5)
    advice = r"6\.0 MiB on sim:0\. pool_memory=True"
    with pytest.raises(torch.OutOfMemoryError, match=advice):
        sim.wrap(net, loss_fn=F.mse_loss).forward_backward(x, target=x)
    limit(4, 0.5)
    with pytest.warns(UserWarning, match=f"sim:1 is left out.*{advice}"):
        sim.wrap(net, loss_fn=F.mse_loss)(x, target=x)
    limit(2, 2)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        model = sim.wrap(hungry(16), loss_fn=F.mse_loss)
        model.forward_backward(rand(2, 9000, 6), target=rand(2, 16))
    assert "pool_memory" not in str(caught.value)


def test_a_module_that_cannot_fit_is_refused_before_anything_moves(monkeypatch):
    net = tower()
    limit(0.1, 0.1)
    with pytest.raises(torch.OutOfMemoryError, match=r"needs 256\.0 KiB .* 154\.\d KiB on sim:1"):
        pooled(net)
    limit(1, 1)
    monkeypatch.setattr("balancedp.hardware.memory._free_host_memory", lambda: 1000)
    with pytest.raises(
        torch.OutOfMemoryError, match=r"the host needs 4\.0 MiB .* has 1\.5 MiB free"
    ):
        pooled(net)
    assert owners(net) == {"cpu"} and "forward" not in vars(net)


@pytest.mark.parametrize(
    ("make", "value", "error", "text"),
    [
        (tower, "yes", TypeError, "pool_memory must be True or False, got 'yes'"),
        (lambda: tower().to("meta"), True, ValueError, r"net\.0\.weight, which is on the meta"),
        (lambda: nn.LazyLinear(3), True, ValueError, "weight, which is lazy. Run one batch"),
    ],
)
def test_bad_arguments(make, value, error, text):
    with pytest.raises(error, match=text):
        BalancedDataParallel(make(), [0, 1], pool_memory=value)


def test_full_devices_trade_weights_and_gradients_follow():
    net, twin = twins(tower(frozen=range(1, LAYERS)))
    for each in (net, twin):
        each(torch.ones(2, WIDTH).double()).sum().backward()
    for k, layer in enumerate(net.net):
        layer.to(f"sim:{1 - 2 * k // LAYERS}")
    limit(0.05, 0.05)
    pooled(net)
    assert all(p.grad is None or p.grad.device == p.device for p in net.parameters())
    same_gradients(net, twin)


def test_parameters_that_share_memory_stay_together():
    net = tower().to("sim:0")
    for layer in net.net[1:3]:
        layer.weight.data = net.net[0].weight.data
    pooled(net)
    assert len({layer.weight.data_ptr() for layer in net.net[:3]}) == 1 and "sim:1" in owners(net)


def test_a_run_resumes_on_other_devices():
    net, twin = twins(tower())
    model = pooled(net, loss_fn=F.mse_loss)
    optimizers, file = same_training(model, twin, "forward_backward"), io.BytesIO()
    torch.save([model.state_dict(), optimizers[0].state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    later = pooled(tower(), (2, 3, 1), (1, 1, 1), loss_fn=F.mse_loss)
    later.load_state_dict(weights)
    (optimizer := adam(later)).load_state_dict(state)
    same_training(later, twin, "call", (optimizer, optimizers[1]))


def test_copies_and_averages_of_the_module_and_the_wrapper():
    net, twin = twins(tower())
    model, x = pooled(net, loss_fn=F.mse_loss), rand(4, WIDTH)
    averages = [
        AveragedModel(m, multi_avg_fn=get_ema_multi_avg_fn(0.5)) for m in (net, model, twin)
    ]
    for _ in range(2):
        same_training(model, twin, "forward_backward", steps=1)
        for average, source in zip(averages, (net, model, twin), strict=True):
            average.update_parameters(source)
    file = io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            for average in averages[:2]:
                same(average(x.to("sim:0")), averages[2](x), 1e-6)
            for each in (loaded, loaded.module, copy.deepcopy(net).eval()):
                same(each(x.to("sim:0")), twin(x), 1e-6)


@both_routes
def test_a_scaler_skips_a_step_that_overflows_on_one_owner(route):
    net, twin = twins(tower().float())
    limit(2, 2, of=WEIGHTS // 2)
    model, x = pooled(net, loss_fn=F.mse_loss), rand(8, WIDTH).float()
    assert owners(net) == {"sim:0", "sim:1", "cpu"}
    scaler, optimizer = torch.amp.GradScaler("sim"), torch.optim.SGD(net.parameters(), 0.1)
    for overflows in (True, False):
        if route == "call":
            scaler.scale(model(x, target=-x)).backward()
        else:
            model.forward_backward(x, target=-x, scaler=scaler)
        if overflows:
            next(p for p in net.parameters() if p.device.index == 1).grad[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    F.mse_loss(twin(x), -x).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    for p, q in zip(net.parameters(), twin.parameters(), strict=True):
        same(p, q, 1e-6)


def test_verify_passes_a_right_split_and_fails_a_wrong_one():
    net, x = tower(), rand(8, WIDTH)
    limit(3.2, 3.2)
    verdict = pooled(net, loss_fn=F.mse_loss).verify(x, target=-x)
    assert verdict.ok and verdict.gradient_error < 1e-12
    assert not pooled(net, loss_fn=F.mse_loss, reduction="sum").verify(x, target=-x).ok
    assert all(p.grad is None for p in net.parameters())


def test_to_brings_the_parameters_back_and_the_option_spreads_them_again():
    net, twin = twins(tower())
    model, x = pooled(net, loss_fn=F.mse_loss), rand(4, WIDTH)
    same(model.cpu().module(x), twin(x))
    assert not any("forward" in vars(layer) for layer in net.modules())
    vector = nn.utils.parameters_to_vector(model.to("sim:0").parameters())
    same(vector, nn.utils.parameters_to_vector(twin.parameters()), 0)
    same_training(model, twin, "call")
    model.shares = [1, 1]
    assert owners(net) == {"sim:0"}
    model.pool_memory = True
    assert owners(net) == {"sim:0", "sim:1"}
    same_training(model, twin, "call")
    model.pool_memory = False
    with pytest.raises(RuntimeError, match=r"Call \.to\('sim:0'\).*pool_memory=True"):
        model(x)


@pytest.mark.parametrize("most", [0, 100])
def test_pinned_memory_is_two_blocks_for_each_link(monkeypatch, most):
    empty, pinned = torch.empty, []

    def allocate(*args, **options):
        if options.get("pin_memory"):
            if len(pinned) >= most:
                raise RuntimeError("CUDA error: out of memory")
            pinned.append(args[0])
        return empty(*args, **options)

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(link, "CHUNK_BYTES", 32_000)
    for module in (fetcher, owner_sums):
        monkeypatch.setattr(module, "link", functools.cache(link.Link))
    net, twin = twins(tower())
    slow_links()
    same_training(pooled(net, loss_fn=F.mse_loss), twin, "forward_backward")
    # Weights and gradients travel both ways.
    assert pinned.count(32_000) <= 8 and bool(pinned) == bool(most)


@both_routes
@pytest.mark.filterwarnings("ignore:.*is left out")
def test_failures_leave_memory_flat(route):
    """This is a short form of `bench/soak.py --pool-memory`."""
    chance, errors = random.Random(0), {}

    def fail(error):
        raise error()

    def body(self, x):
        x, error = self.net[0](x), errors.pop(worker(), None)
        if error is not None and route == "call":
            fail(error)
        if error is not None:
            x.register_hook(lambda _: fail(error))
        return residual(self, x)

    net = tower(body, layers=4)
    model, optimizer = pooled(net, loss_fn=F.mse_loss, max_micro_batch=(None, 1)), adam(net)

    def holdings(steps):
        for _ in range(steps):
            try:
                train(model, route, rand(8, WIDTH), target=rand(8, WIDTH))
            except LookupError:
                assert all(p.grad is None for p in net.parameters())
            optimizer.step()
            optimizer.zero_grad()
            errors.clear()
            errors[chance.randrange(5)] = chance.choice([LookupError, out_of_memory])
        tensors = sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())
        return [torch.sim.memory_allocated(k) for k in range(2)], tensors

    holdings(5)
    gc.collect()
    gc.disable()
    try:
        assert holdings(1) == holdings(30)
    finally:
        gc.enable()
