"""Casts and embeddings' rows travel in place of weights, and give the same bits."""

import copy
import functools
import gc

import pytest
import simgpu
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Around, Rig, both_routes, same
from torch import nn
from torch.nn import functional as F
from torch.utils import checkpoint as checkpoints
from torch.utils.checkpoint import checkpoint

from balancedp._torch_compat import subclasses_disabled
from balancedp.comm import side_streams
from balancedp.scheduler import wire

WIDTH, WORDS = 128, 2000


@pytest.fixture(autouse=True)
def slow_links(monkeypatch):
    monkeypatch.setattr(side_streams, "_are_peers", lambda a, b: 2 not in (a.index, b.index))
    for index in range(4):
        simgpu.configure(index, link_bytes_per_s=2e8)


def language_model(extra=lambda self, hidden: hidden, *, tied=True, ids=lambda ids: ids):
    def body(self, tokens):
        hidden = extra(self, self.net(self.embedding(ids(tokens))))
        return F.cross_entropy(self.head(hidden).flatten(0, 1), tokens.flatten(), ignore_index=3)

    layers = (m for _ in range(3) for m in (nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)))
    net = Around(body, nn.Sequential(*layers))
    net.embedding, net.head = nn.Embedding(WORDS, WIDTH, 0), nn.Linear(WIDTH, WORDS, bias=False)
    net.other = nn.Linear(WIDTH, WIDTH)
    if tied:
        net.head.weight = net.embedding.weight
    return net


def tokens(step):
    return torch.randint(50, (12, 4), generator=torch.Generator().manual_seed(step))


def run(rig, net, route, steps=3, before=lambda step: None, dtype=torch.bfloat16, **options):
    """The result has each step's loss and gradients, and the last one's bytes in and out."""
    net, found = copy.deepcopy(net), []
    model = rig.wrap(net, (0, 1, 2), (2, 1, 1), **options)
    for step in range(steps):
        before(step)
        net.zero_grad()
        simgpu.reset_stats()
        with torch.autocast(rig.kind, dtype, enabled=dtype is not None):
            given = tokens(step).to(rig.device(0))
            loss = model(given).mean() if route == "call" else model.forward_backward(given)
        if route == "call":
            loss.backward()
        found += [loss, *(p.grad for p in net.parameters() if p.grad is not None)]
        with torch.no_grad():
            for param in net.parameters():
                param.data.mul_(0.99)
    return found, (simgpu.stats(1).bytes_in, simgpu.stats(1).bytes_out)


def check_bits(rig, net, route, **options):
    """The result has the shares of the wide wire's bytes, in and out."""
    narrow, few = run(rig, net, route, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "_LEAST_LAZY", 1 << 60)
        wide, many = run(rig, net, route, **options)
    for actual, expected in zip(narrow, wide, strict=True):
        same(actual, expected, 0)
    return few[0] / many[0], few[1] / many[1]


@both_routes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tied", "most"), [(True, 0.56), (False, 0.32)])
def test_half_the_bytes_or_fewer_give_the_same_bits(sim, route, dtype, tied, most):
    assert max(check_bits(sim, language_model(tied=tied), route, dtype=dtype)) < most


@both_routes
def test_an_embedding_sends_rows_without_autocast_too(sim, route):
    assert max(check_bits(sim, language_model(tied=False), route, dtype=None)) < 0.6


def test_micro_batches_get_narrow_weights_and_send_wide_sums(sim):
    into, out = check_bits(sim, language_model(), "forward_backward", max_micro_batch=2)
    assert into < 0.56 and out == pytest.approx(1, abs=0.01)


class OwnProduct(torch.autograd.Function):
    """Its gradient has more bits than a cast's."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad.float() @ weight, grad.float().flatten(0, 1).T @ x.flatten(0, 1)


def masked(self, hidden):
    if self.net[0].weight.requires_grad:
        self.net[0].weight.register_hook(lambda grad: None if grad is None else grad.triu())
    return hidden


def adaptive(self, hidden):
    if not hidden.requires_grad:
        return hidden
    (grad,) = torch.autograd.grad(hidden[:1].sum(), self.net[4].weight, retain_graph=True)
    return hidden + 0 * grad.mean()


def in_full_precision(self, hidden):
    with torch.autocast(hidden.device.type, enabled=False):
        return self.net[0](hidden.float())


def selectively(self, hidden):
    ops = [torch.ops.aten.addmm.default]
    contexts = functools.partial(checkpoints.create_selective_checkpoint_contexts, ops)
    return checkpoint(self.net, hidden, use_reentrant=False, context_fn=contexts)


@torch.compile(backend="eager")
def compiled_product(hidden, weight):
    return F.linear(hidden, weight)


USES = {
    "compiled": lambda self, h: compiled_product(h, self.net[0].weight),
    "twice": lambda self, h: self.net(h),
    "a penalty": lambda self, h: h * self.net[0].weight.square().mean(),
    "transposed": lambda self, h: h @ self.net[2].weight.T,
    "einsum": lambda self, h: torch.einsum("bli,oi->blo", h, self.net[2].weight),
    "a cast that is edited": lambda self, h: self.net[0](h @ self.net[0].weight.bfloat16().mul_(2)),
    "data": lambda self, h: h + self.net[0].weight.data[0] + self.embedding.weight.data[1999],
    "detached": lambda self, h: F.linear(h, self.net[0].weight.detach()),
    "a list of numbers": lambda self, h: h + self.net[0].weight.tolist()[0][0],
    "no autocast": in_full_precision,
    "a function's own": lambda self, h: OwnProduct.apply(h, self.net[0].weight),
    "a hook": masked,
    "an inner gradient": adaptive,
    "a checkpoint": lambda self, h: checkpoint(self.other, h, use_reentrant=False),
    "a reentrant one": lambda self, h: checkpoint(self.net[0], h, use_reentrant=True),
    "a selective one": selectively,
    "vmap": lambda self, h: torch.vmap(self.net[0])(h),
    "other rows": lambda self, h: h + self.embedding(torch.arange(100, 104, device=h.device)),
}


@both_routes
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("start", [0, 2], ids=["probed", "late"])
@pytest.mark.parametrize("use", USES)
def test_any_other_use_gives_the_same_bits(sim, route, use, start):
    on = [False]

    def before(step):
        on[0] = step >= start

    net = language_model(lambda self, h: USES[use](self, h) if on[0] else h)
    check_bits(sim, net, route, before=before)


@both_routes
@pytest.mark.parametrize(
    ("edit", "start"),
    [
        (lambda t: t + 900, 2),
        (lambda t: t.add_(900), 2),
        (lambda t: (t.data.add_(900), t)[1], 2),
        (lambda t: (t.view(-1).data.add_(900), t)[1], 0),
    ],
)
def test_indices_that_forward_changes(sim, route, edit, start):
    on = [False]

    def before(step):
        on[0] = step >= start

    check_bits(sim, language_model(ids=lambda t: edit(t) if on[0] else t), route, before=before)


@both_routes
def test_a_kernel_that_reads_raw_memory_gets_the_whole_weight(sim, route):
    def kernel(self, hidden):
        with subclasses_disabled():  # as a C++ extension sees it
            assert self.net[0].weight.data_ptr()
        return hidden

    check_bits(sim, language_model(kernel), route)


def test_a_weight_that_a_hook_keeps_can_be_read_after_the_optimizer(sim):
    net, kept = language_model(), {}
    net.net[0].register_forward_hook(
        lambda layer, *_: kept.update({layer.weight.device: layer.weight.detach()})
    )
    model, before = sim.wrap(net), net.net[0].weight.detach().clone()
    with torch.autocast("sim", torch.bfloat16):
        model.forward_backward(tokens(0))
    torch.optim.SGD(net.parameters(), 1).step()
    same(kept[sim.device(1)], before, 0)


@settings(max_examples=10)
@given(
    uses=st.lists(st.sampled_from(sorted(USES)), max_size=3),
    route=st.sampled_from(["call", "forward_backward"]),
    cap=st.sampled_from([None, 2]),
    tied=st.booleans(),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_uses_in_any_combination(uses, route, cap, tied):
    def extra(self, hidden):
        return functools.reduce(lambda h, use: USES[use](self, h.float()), uses, hidden)

    torch.manual_seed(0)
    uses = sorted(uses, key=lambda use: use != "an inner gradient")  # checkpoints refuse it
    check_bits(Rig("sim"), language_model(extra, tied=tied), route, steps=2, max_micro_batch=cap)


@both_routes
def test_one_other_device_gives_the_bare_gpt2s_bits(sim, route):
    sizes = {"vocab_size": WORDS, "n_embd": WIDTH, "n_layer": 2, "n_head": 2, "n_positions": 8}
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    net = Around(lambda self, ids: self.net(ids, labels=ids, use_cache=False).loss, net)
    twin, ids = copy.deepcopy(net).to("sim:1"), tokens(0)
    model = sim.wrap(net, shares=(0, 1))
    with torch.autocast("sim", torch.bfloat16):
        expected = twin(ids.to("sim:1"))
        loss = model(ids)[0] if route == "call" else model.forward_backward(ids)
    (expected + (loss.to("sim:1") if route == "call" else 0)).backward()
    for param, bare in zip(net.parameters(), twin.parameters(), strict=True):
        same(param.grad, bare.grad, 0)


def test_a_graph_that_is_kept_holds_no_weights(sim):
    gc.collect()
    model, before = sim.wrap(language_model()), torch.sim.memory_allocated(1)
    for step in range(3):
        with torch.autocast("sim", torch.bfloat16):
            loss = model(tokens(step)).mean()
        loss.backward()
    assert torch.sim.memory_allocated(1) - before < 0.1 * sum(p.nbytes for p in model.parameters())
