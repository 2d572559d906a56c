"""Direct copies that arrive corrupt, fail or hang."""

import gc
import warnings

import pytest
import simgpu
import torch
from reference import both_routes, check_call, mlp, rand, same, same_gradients, train, twins
from torch import nn
from torch.nn import functional as F

from balancedp.comm import peers
from balancedp.comm.copies import send, send_together
from hardware.faults import before_direct_copies

pytestmark = pytest.mark.filterwarnings("error")


def warns_of(*pair, cause="corrupt"):
    return pytest.warns(UserWarning, match=rf"sim:{pair[0]} and sim:{pair[1]} go .*{cause}")


@pytest.fixture
def direct(monkeypatch):
    seen = []
    before_direct_copies(monkeypatch, lambda *pair: seen.append(pair))
    return seen


@both_routes
@pytest.mark.parametrize("cap", [None, 2], ids=["one pass", "micro-batches"])
def test_a_corrupt_pair_warns_once_and_stays_correct(sim, route, cap):
    simgpu.configure(1, corrupt_peer_copies=True)
    net, twin = twins(mlp())
    model = sim.wrap(net, loss_fn=nn.CrossEntropyLoss(), max_micro_batch=cap)
    x, y = rand(16, 6).requires_grad_(), torch.tensor([0, -100, 2, 3] * 4)
    ours = x.detach().to("sim:0").requires_grad_()
    with warns_of(0, 1) as caught:
        for _ in range(3):
            expected = F.cross_entropy(twin(x), y)
            expected.backward()
            same(train(model, route, ours, target=y.to("sim:0")), expected)
    assert len(caught) == 1
    assert caught[0].filename.endswith("reference.py")
    same_gradients(net, twin)
    same(ours.grad, x.grad)
    assert "Copies between sim:0 and sim:1 go through the host." in model.report()


def test_double_backward_through_the_host(sim):
    simgpu.configure(1, corrupt_peer_copies=True)
    net, twin = twins(mlp())
    x = rand(8, 6)
    with warns_of(0, 1):
        for module, given in ((sim.wrap(net), x.to("sim:0")), (twin, x)):
            given.requires_grad_()
            (grad,) = torch.autograd.grad(module(given).sin().sum(), given, create_graph=True)
            grad.square().sum().backward()
    same_gradients(net, twin)


def test_synchronised_batchnorm_through_the_host(sim):
    simgpu.configure(1, corrupt_peer_copies=True)
    net, twin = twins(nn.Sequential(mlp(), nn.BatchNorm1d(5)).double())
    with warns_of(0, 1):
        check_call(sim.wrap(net, sync_batchnorm=True), twin, rand(12, 6))
    same(net[1].running_var, twin[1].running_var)


def test_pooled_statistics_through_the_host(sim):
    simgpu.configure(1, corrupt_peer_copies=True)
    net, twin = twins(nn.BatchNorm1d(6).double())
    x = rand(12, 6)
    with warns_of(0, 1):
        sim.wrap(net)(x)
    twin(x)
    same(net.running_var, twin.running_var)


@pytest.mark.parametrize("where", ["input", "output"])
def test_a_card_that_only_holds_inputs_or_outputs_is_tested_too(sim, where):
    simgpu.configure(2, corrupt_peer_copies=True)
    net, twin = twins(mlp())
    model = sim.wrap(net, output_device=2 if where == "output" else 0)
    x = rand(8, 6)
    with pytest.warns(UserWarning, match="sim:[01] and sim:2") as caught:
        output = model(x.to("sim:2") if where == "input" else x)
    assert len(caught) == 2
    same(output, twin(x))


def test_sound_pairs_stay_direct_beside_a_bad_one(sim, direct):
    simgpu.configure(2, corrupt_peer_copies=True)
    net, twin = twins(mlp())
    model = sim.wrap(net, (0, 1, 2), (2, 1, 1))
    with pytest.warns(UserWarning, match="sim:2"):
        check_call(model, twin, rand(8, 6))
    direct.clear()
    check_call(model, twin, rand(8, 6))
    assert set(direct) == {(0, 1), (1, 0)}


@pytest.mark.parametrize("together", [False, True])
def test_send_avoids_a_bad_pair_in_both_passes(sim, together):
    simgpu.configure(0, corrupt_peer_copies=True)
    peers.PeerCopyChecker().prepare([sim.device(0), sim.device(1)], lambda *_: None)
    gc.collect()  # a graph may outlive its wrapper
    values, target = rand(5), sim.device(1)
    x = values.to("sim:0").requires_grad_()
    y = send_together([x], [target])[0] if together else send(x, target)
    y.square().sum().backward()
    assert y.device == target
    same(y, values)
    same(x.grad, 2 * values)


def test_each_new_wrapper_tests_again(sim, direct):
    net, twin = twins(mlp())
    check_call(sim.wrap(net), twin, rand(8, 6))
    simgpu.configure(1, corrupt_peer_copies=True)
    witness = sim.wrap(net)
    with warns_of(0, 1):
        check_call(witness, twin, rand(8, 6))
    simgpu.configure(1, corrupt_peer_copies=False)
    check_call(sim.wrap(net), twin, rand(8, 6))
    assert "through the host" in witness.report()  # the fault may come and go
    del witness
    gc.collect()
    model = sim.wrap(net)
    check_call(model, twin, rand(8, 6))
    direct.clear()
    check_call(model, twin, rand(8, 6))
    assert direct


def test_the_test_leaves_no_trace(rig):
    devices = [rig.device(0), rig.device(1)]
    state, given = torch.get_rng_state(), []
    streams = [torch.accelerator.current_stream(d) for d in devices if d.index is not None]
    peers.PeerCopyChecker().prepare(devices, lambda _, text: given.append(text))
    assert not given
    assert torch.equal(state, torch.get_rng_state())
    assert streams == [torch.accelerator.current_stream(s.device) for s in streams]


def test_a_fault_in_one_direction_is_found(sim, monkeypatch):
    before_direct_copies(monkeypatch, lambda a, _: simgpu.configure(0, corrupt_peer_copies=a == 1))
    assert "from sim:1 to sim:0 arrived corrupt" in peers.find_fault(sim.device(0), sim.device(1))


def test_a_copy_that_hangs(sim, monkeypatch, gate):
    monkeypatch.setattr(peers, "TIME_LIMIT", 0.05)
    before_direct_copies(monkeypatch, lambda *_: gate.wait())
    net, twin = twins(mlp())
    with warns_of(0, 1, cause="did not finish in 0.05 s"):
        check_call(sim.wrap(net), twin, rand(8, 6))
    with warns_of(0, 1, cause="still hangs"):
        check_call(sim.wrap(net), twin, rand(8, 6))


def test_a_copy_that_raises(sim, monkeypatch):
    def refuse(*_):
        raise RuntimeError("CUDA error: peer mapping resources exhausted\nadvice")

    before_direct_copies(monkeypatch, refuse)
    net, twin = twins(mlp())
    with warns_of(0, 1, cause="resources exhausted. IOMMU"):
        check_call(sim.wrap(net), twin, rand(8, 6))


def test_a_full_card_goes_through_the_host_until_it_can_be_tested(sim):
    simgpu.configure(1, memory=1024)
    routes, pair = peers.PeerCopyChecker(), (sim.device(0), sim.device(1))
    routes.prepare(pair, pytest.fail)
    assert pair in peers.THROUGH_HOST
    simgpu.configure(1, memory=1 << 20)
    routes.prepare(pair, pytest.fail)
    assert not peers.THROUGH_HOST


def test_a_warning_made_an_error_does_not_open_the_bad_route(sim):
    simgpu.configure(1, corrupt_peer_copies=True)
    net, twin = twins(mlp())
    model = sim.wrap(net)
    with pytest.raises(UserWarning, match="corrupt"):
        model(rand(8, 6))
    with warnings.catch_warnings(action="ignore"):
        check_call(model, twin, rand(8, 6))


def test_the_host_route_can_be_forced(sim, monkeypatch, direct):
    monkeypatch.setenv("BALANCEDP_PEER_COPIES", "host")
    simgpu.configure(1, corrupt_peer_copies=True)
    net, twin = twins(mlp())
    check_call(sim.wrap(net), twin, rand(8, 6))
    assert not direct


def test_the_test_can_be_skipped(sim, monkeypatch, direct):
    monkeypatch.setenv("BALANCEDP_PEER_COPIES", "direct")
    peers.PeerCopyChecker().prepare([sim.device(0), sim.device(1)], pytest.fail)
    assert not direct
    send(rand(2).to("sim:0"), sim.device(1))
    assert direct == [(0, 1)]


def test_a_bad_setting(sim, monkeypatch):
    monkeypatch.setenv("BALANCEDP_PEER_COPIES", "off")
    with pytest.raises(ValueError, match=r"BALANCEDP_PEER_COPIES is 'off'.*direct.*host"):
        sim.wrap(mlp())(rand(8, 6))
