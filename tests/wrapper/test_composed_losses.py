"""Losses composed at random are right in every step, or a warning has come first.

With `pytest -s` it prints how many were exact. `COMPOSED_LOSSES=400` runs more of them.
"""

import os
import warnings
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Around, Rig, twins
from torch import nn

from .checks import gradient_error, step

STEPS, BATCH, LENGTH, CLASSES = 40, 16, 6, 5
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.03}  # rounding gives 1e-7 and 0.005

ELEMENTS = {
    "squares": lambda out, y: (out - F.one_hot(y, CLASSES)).square().sum(-1),
    "labels": lambda out, y: F.cross_entropy(out.transpose(1, 2), y, reduction="none"),
}
REDUCTIONS = {
    "mean": lambda each, mask, w: each.mean(),
    "masked": lambda each, mask, w: (each * mask).sum() / mask.sum(),
    "clamped": lambda each, mask, w: (each * mask).sum() / mask.sum().clamp(min=1),
    "epsilon": lambda each, mask, w: (each * mask).sum() / (mask.sum() + 1e-6),
    "on the host": lambda each, mask, w: (each * mask).sum() / max(mask.sum().item(), 1),
    "selected": lambda each, mask, w: each[mask].mean(),
    "by row": lambda each, mask, w: ((each * mask).sum(1) / mask.sum(1).clamp(min=1)).mean(),
    "weighted": lambda each, mask, w: (each * w * mask).sum() / (w * mask).sum(),
    "normalised weights": lambda each, mask, w: (each * (w * mask / (w * mask).sum())).sum(),
    "top-k": lambda each, mask, w: each.flatten().topk(min(80, each.numel())).values.mean(),
}
terms = st.tuples(
    st.sampled_from(list(ELEMENTS)),
    st.sampled_from([*REDUCTIONS, "ignored", "class weights"]),
    st.sampled_from([0, 1]),  # which mask
    st.sampled_from([1.0, 0.3]),
    st.sampled_from([0, 0, 11, 21]),  # its first step; the probes come at 1, 2, 4, 8, 16 and 32
)


def term_of(out, target, elements, reduction, which):
    labels, masks, weights = target
    mask = masks[:, which]
    if reduction in REDUCTIONS:
        return REDUCTIONS[reduction](ELEMENTS[elements](out, labels), mask, weights)
    weight = torch.arange(1.0, CLASSES + 1, device=out.device)
    return F.cross_entropy(
        out.transpose(1, 2), labels.where(mask, -100), weight if reduction != "ignored" else None
    )


def batch(dtype, masked):
    """Rows get shorter towards the end, where a whole shard is now and then empty."""
    lengths = torch.randint(LENGTH + 1, (BATCH, 2, 1)).sort(0, descending=True).values
    lengths[0] = LENGTH
    masks = torch.arange(LENGTH) < (lengths if masked else torch.full_like(lengths, LENGTH))
    labels, weights = torch.randint(CLASSES, (BATCH, LENGTH)), torch.rand(BATCH, LENGTH) + 0.5
    return torch.randn(BATCH, LENGTH, 4).to(dtype), (labels, masks, weights)


@pytest.fixture
def outcomes():
    counts = Counter()
    yield counts
    print(*(f"{outcome}: {count}" for outcome, count in sorted(counts.items())), sep="\n")


@settings(max_examples=int(os.environ.get("COMPOSED_LOSSES", 50)))
@given(
    terms=st.lists(terms, min_size=1, max_size=3),
    masks_from=st.sampled_from([0, 5, 18]),
    inside=st.booleans(),
    dtype=st.sampled_from(list(TOLERANCE)),
    route=st.sampled_from(["call", "forward_backward"]),
    cap=st.sampled_from([None, None, 8]),
)
def test_no_step_is_wrong_without_an_earlier_warning(
    outcomes, terms, masks_from, inside, dtype, route, cap
):
    torch.manual_seed(0)
    now = [0]  # in a list, where the wrapper does not look for switches

    def loss_fn(out, target):
        live = [term for k, term in enumerate(terms) if not k or now[0] >= term[4]]
        return sum(term[3] * term_of(out.float(), target, *term[:3]) for term in live)

    layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, CLASSES)).to(dtype)
    net, twin = twins(Around(lambda s, x, target: loss_fn(s.net(x), target), layers))
    rig = Rig("sim")
    model = rig.wrap(net if inside else layers, loss_fn=None if inside else loss_fn)
    model.max_micro_batch = cap
    exact = True
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for now[0] in range(STEPS):
            x, target = batch(dtype, masked=now[0] >= masks_from)
            layers.zero_grad(), twin.zero_grad()
            step(model, route, x, target=target)
            twin(x, target).backward()
            exact = gradient_error(layers, twin) < TOLERANCE[dtype]
            assert exact or any("loss_fn" in str(each.message) for each in seen), now
            if not exact:
                break
    assert inside or exact
    where = "in the module" if inside else "as loss_fn"
    outcomes[f"{where}, {'exact' if exact else 'wrong'}, {'a' if seen else 'no'} warning"] += 1
