"""Whatever the devices, shares, caps, batches and failures, the gradients are the bare module's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import mlp, rand, same, same_gradients, twins
from torch import nn

from .scarcity import Saboteur

LOSSES = {
    "mean": nn.MSELoss(),
    "sum": nn.MSELoss(reduction="sum"),
    "labels": nn.CrossEntropyLoss(),
    "whole batch": lambda output, y: ((output * y).sum() / (1 + output.square().sum())).sin(),
}


@st.composite
def devices(draw):
    return {
        "index": draw(st.integers(0, 3)),
        "share": draw(st.integers(0, 5)),
        "cap": draw(st.none() | st.integers(1, 6)),  # in multiples
        "holds": draw(st.none() | st.integers(0, 6)),  # larger pieces always fail
        "hiccups": draw(st.sets(st.sampled_from(range(0, 24, 3)), max_size=3)),  # passes that fail
        "where": draw(st.sampled_from(["forward", "backward"])),
    }


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize("probes_fail", [False, True], ids=["real passes", "probes too"])
@settings(max_examples=100)
@given(
    cards=st.lists(devices(), min_size=1, max_size=4),
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    step=st.sampled_from([1, 1, 2, 3]),
    balanced=st.booleans(),
    route=st.sampled_from(["call", "forward_backward"]),
    loss=st.sampled_from(list(LOSSES)),
)
def test_any_step_gives_the_bare_modules_gradients(
    rig, cards, sizes, step, balanced, route, loss, probes_fail
):
    torch.manual_seed(0)
    cards[0]["share"] += not any(card["share"] for card in cards)
    if all(card["holds"] == 0 for card in cards):
        cards[-1]["holds"] = 1  # the smallest piece fits somewhere
    saboteur, criterion = Saboteur(), LOSSES[loss]
    net, twin = twins(saboteur.around(mlp()))
    caps = [card["cap"] and card["cap"] * step for card in cards]
    model = rig.wrap(
        net,
        [card["index"] for card in cards],
        None if balanced else [card["share"] for card in cards],
        loss_fn=criterion,
        multiple_of=step,
        max_micro_batch=caps,
    )

    def rule(place, nth, size):
        if not probes_fail and torch._C._len_torch_dispatch_stack():  # only probes are watched
            return None
        card = cards[place]
        room = step if torch.is_grad_enabled() else 2 * step  # a pass with no graph needs less
        too_large = card["holds"] is not None and size > card["holds"] * room
        # Only forward_backward can retry a backward, and only one that it runs piece by piece.
        late = route == "forward_backward" and loss != "whole batch"
        return (too_large or nth in card["hiccups"]) and (card["where"] if late else "forward")

    def batch(size):
        if loss != "labels":
            return rand(size, 6), rand(size, 5)
        labels = torch.randint(5, (size,))
        labels[1:][torch.rand(size - 1) < 0.4] = -100
        return rand(size, 6), labels

    for size in sizes:
        x, y = batch(size)
        leaf, expected = x.clone().requires_grad_(), criterion(twin(x.requires_grad_()), y)
        expected.backward()
        saboteur.arm(rule)
        if route == "call":
            found = model(leaf, target=y)
            saboteur.arm(lambda place, nth, size: None)  # the user's backward cannot be retried
            found.backward()
        else:
            found = model.forward_backward(leaf, target=y)
        same(found, expected)
        same(leaf.grad, x.grad)
        same_gradients(net, twin)
        assert sum(model.plan.sizes) == size
        for pieces, cap in zip(model.plan.micro_batches, caps, strict=True):
            assert max(pieces, default=0) <= (cap or size)
