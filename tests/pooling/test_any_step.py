"""Whatever the devices, memory, frozen parts, pieces and failures, the gradients are right."""

import pytest
import simgpu
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from memory.scarcity import out_of_memory, worker
from reference import rand, same, same_gradients, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

from .towers import WIDTH, limit, pooled, slow_links, tower

LAYERS = 8
WEIGHTS = LAYERS * WIDTH * WIDTH * 8
LOSSES = {"sum": nn.MSELoss(reduction="sum"), "labels": nn.CrossEntropyLoss()}
LOSSES["whole batch"] = lambda output, y: ((output * y).sum() / (1 + output.square().sum())).sin()


class Trouble:
    """It fails one worker's nth real pass, half way through forward or backward."""

    def __init__(self):
        self.victim, self.where, self.error, self.countdown = None, None, None, 0

    def __deepcopy__(self, _):
        return Trouble()

    def strike(self, x):
        if self.victim is None or worker() != self.victim or torch._C._len_torch_dispatch_stack():
            return
        self.countdown -= 1
        if self.countdown == -1 and self.where == "forward":
            raise self.error()
        if self.countdown == -1 and x.requires_grad:
            x.register_hook(self.fail)

    def fail(self, _):
        raise self.error()


def body(self, x):
    for k, layer in enumerate(self.net):
        if k == LAYERS // 2:
            self.strike(x)
        run = layer if k % 2 else lambda x, layer=layer: x @ layer.weight.T + layer.bias
        reentrant = self.reentrant and x.requires_grad
        y = run(x) if self.reentrant is None else checkpoint(run, x, use_reentrant=reentrant)
        x = x + y.tanh() / 4
    return x


@st.composite
def devices(draw):
    return {
        "index": draw(st.integers(0, 3)),
        "share": draw(st.integers(0, 3)),
        "cap": draw(st.none() | st.integers(1, 4)),
    }


@pytest.mark.filterwarnings("ignore:.*(left out|sit idle)")
@settings(max_examples=40)
@given(
    cards=st.lists(devices(), min_size=1, max_size=3),
    rooms=st.lists(st.sampled_from([1, 1.5, 3, 20]), min_size=4, max_size=4),
    frozen=st.sets(st.integers(0, LAYERS - 1)),
    tied=st.booleans(),
    reentrant=st.sampled_from([None, None, False, True]),
    peers=st.booleans(),
    balanced=st.booleans(),
    route=st.sampled_from(["call", "forward_backward"]),
    loss=st.sampled_from(list(LOSSES)),
    failures=st.lists(
        st.tuples(
            st.integers(0, 3),
            st.integers(0, 1),
            st.sampled_from(["forward", "backward"]),
            st.sampled_from([out_of_memory, LookupError]),
        ),
        min_size=2,
        max_size=2,
    ),
)
def test_any_pooled_step_gives_the_bare_modules_gradients(
    cards, rooms, frozen, tied, reentrant, peers, balanced, route, loss, failures
):
    torch.manual_seed(0)
    cards[0]["share"] += not any(card["share"] for card in cards)
    net, trouble, criterion = tower(body, frozen=frozen, layers=LAYERS), Trouble(), LOSSES[loss]
    net.strike, net.reentrant = trouble.strike, reentrant
    if tied:
        net.net[-1].weight = net.net[1].weight
    net, twin = twins(net)
    slow_links(peers=peers)
    limit(*rooms, of=WEIGHTS)
    model = pooled(
        net,
        [card["index"] for card in cards],
        None if balanced else [card["share"] for card in cards],
        loss_fn=criterion,
        max_micro_batch=[card["cap"] for card in cards],
    )
    for size, (victim, countdown, where, error) in zip((7, 5), failures, strict=True):
        x, y = rand(size, WIDTH), rand(size, WIDTH)
        if loss == "labels":
            y = torch.randint(WIDTH, (size,))
            y[1:][torch.rand(size - 1) < 0.4] = -100
        # Only forward_backward can take a backward pass back, and only one of its own pieces.
        late = route == "forward_backward" and loss != "whole batch"
        trouble.victim, trouble.countdown = victim, countdown
        trouble.where, trouble.error = where if late else "forward", error
        try:
            found = model(x, target=y) if route == "call" else model.forward_backward(x, target=y)
        except LookupError:
            pass  # and the gradients are as they were
        else:
            trouble.victim = None
            if route == "call":
                found.backward()
            expected = criterion(twin(x), y)
            expected.backward()
            same(found, expected)
        if any(p.grad is not None for p in twin.parameters()):
            same_gradients(net, twin)
        else:
            assert all(p.grad is None for p in net.parameters())
    assert not simgpu.races()
