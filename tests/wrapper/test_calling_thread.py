"""With one device, the calling thread runs the fused pieces, as a worker would."""

import copy
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from reference import Around, rand, same_gradients

from balancedp.hardware.memory import allocated_memory

from .checks import snapshot, unchanged

IN_PIECES = {"device_ids": (0,), "shares": None, "max_micro_batch": 2, "loss_fn": F.mse_loss}


def settled(sim, body):
    """The result has been probed, so that `body` sees the pieces of real steps alone."""
    armed = []
    net = Around(lambda self, x: body(self.net(x)) if armed else self.net(x))
    twin, model = copy.deepcopy(net.net), sim.wrap(net, **IN_PIECES)
    x, y = rand(6, 6), rand(6, 5)
    for _ in range(4):
        model.forward_backward(x, target=y)
    model.zero_grad()
    armed.append(True)
    return model, twin, x, y


def test_the_pieces_run_on_the_calling_thread(sim):
    threads = []
    model, twin, x, y = settled(sim, lambda out: threads.append(threading.get_ident()) or out)
    model.forward_backward(x, target=y)
    F.mse_loss(twin(x), y).backward()
    assert threads == [threading.get_ident()] * 3
    same_gradients(model.module.net, twin)


def test_the_callers_autocast_covers_forward_and_not_backward(sim):
    seen = set()

    def body(output):
        seen.add(("forward", torch.is_autocast_enabled("cpu")))
        output.register_hook(lambda _: seen.add(("backward", torch.is_autocast_enabled("cpu"))))
        return output

    model, _, x, y = settled(sim, body)
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(2):  # these calls in a new precision are probed, partly without autocast
            model.forward_backward(x, target=y)
        seen.clear()
        model.forward_backward(x, target=y)
        assert torch.is_autocast_enabled("cpu")
    assert seen == {("forward", True), ("backward", False)}


@pytest.mark.parametrize("piece", [1, 2, 3])
def test_ctrl_c_ends_the_step_after_that_piece_and_loses_nothing(sim, piece):
    passes = []

    def body(output):
        passes.append(len(output))
        if len(passes) == piece:
            signal.raise_signal(signal.SIGINT)
        return output

    model, twin, x, y = settled(sim, body)
    before = snapshot(model.module)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.forward_backward(x, target=y)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(passes) == piece
    unchanged(model.module, before)
    model.forward_backward(x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(model.module.net, twin)


def test_casts_of_an_autocast_in_forward_do_not_outlive_their_pass(sim):
    net = Around(torch.autocast("sim", torch.bfloat16)(lambda self, x: self.net(x).float()))
    model, allocated = sim.wrap(net.float(), **IN_PIECES), []
    x, y = rand(6, 6).float(), rand(6, 5).float()
    with torch.autocast("sim", torch.bfloat16):
        for _ in range(7):
            model.forward_backward(x, target=y)
            allocated.append(allocated_memory(torch.device("sim:0")))
    assert allocated[4] == allocated[6] == allocated_memory(torch.device("sim:0"))
