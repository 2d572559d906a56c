"""Every call reads what its means really divided by, wherever and however they are written."""

import pytest
import simgpu
import torch
import torch.nn.functional as F
from reference import Around, both_routes, mlp, rand, same, same_gradients, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

from .checks import check_loss, check_own_loss, gradient_error, padded_labels, step


def errors(out, y):
    return F.cross_entropy(out.transpose(1, 2), y.clamp(min=0), reduction="none")


def total(out, y):
    return (errors(out, y) * (y >= 0)).sum()


def tokens(out, y, **options):
    return F.cross_entropy(out.transpose(1, 2), y, **options)


def in_place(out, y):
    loss, count = torch.zeros(1, dtype=out.dtype, device=out.device), (y >= 0).sum().double()
    loss += total(out, y)
    count += 1e-3
    loss /= count
    return loss[0]


def in_chunks(out, y):
    pairs = zip(out.flatten(0, 1).split(8), y.flatten().split(8), strict=True)
    return sum(F.cross_entropy(o, t, reduction="sum") for o, t in pairs) / (y >= 0).sum()


MEANS = {
    "masked": lambda o, y: total(o, y) / (y >= 0).sum(),
    "clamped": lambda o, y: total(o, y) / (y >= 0).sum().clamp(min=1),
    "high floor": lambda o, y: total(o, y) / torch.clamp((y >= 0).sum(), 20),
    "epsilon": lambda o, y: total(o, y) / ((y >= 0).double().sum() + 1e-3),
    "channels": lambda o, y: total(o, y) / (5 * (y >= 0).sum().clamp_min(1)),
    "reciprocal": lambda o, y: total(o, y) * (1 / (y >= 0).sum().double()),
    "on the host": lambda o, y: total(o, y) / int((y >= 0).sum()),
    "Python's max": lambda o, y: total(o, y) / max((y >= 0).sum(), 1),
    "Python's max, turned": lambda o, y: total(o, y) / max(1, (y >= 0).sum()),
    "by columns": lambda o, y: errors(o, y).mean(0).sum(),
    "selected": lambda o, y: errors(o, y)[y >= 0].mean(),
    "nanmean": lambda o, y: errors(o, y).masked_fill(y < 0, torch.nan).nanmean(),
    "weighted": lambda o, y: (errors(o, y) * y.clamp(min=0)).sum() / y.clamp(min=0).sum(),
    "over all elements": lambda o, y: errors(o, y).sum() / (y >= 0).sum(),
    "in place": in_place,
    "in chunks": in_chunks,
    "by sample": lambda o, y: sum(row.square().mean() for row in o) / len(o),
    "nan_to_num": lambda o, y: (total(o, y) / (y >= 0).sum()).nan_to_num(),
    "with a constant": lambda o, y: 2 - total(o, y) / (y >= 0).sum().clamp(min=1),
    "two denominators": lambda o, y: tokens(o, y) + 0.5 * o.square().mean(),
    "three, stacked": lambda o, y: torch.stack(
        [tokens(o, y), total(o[:, 3:], y[:, 3:]) / (y[:, 3:] >= 0).sum(), o.abs().mean()]
    ).mean(),
    "a term that is off": lambda o, y: tokens(o, y) + 0 * o.sum(),
}
every_mean = pytest.mark.parametrize("name", MEANS)


def late_padding():
    """The padding comes after the probes of the first two calls, and empties a shard."""
    full = [(rand(16, 7, 6), torch.randint(1, 5, (16, 7))) for _ in range(2)]
    return *full, (rand(16, 7, 6), padded_labels()), (rand(16, 7, 6), padded_labels().flip(0))


def with_loss(loss):
    return Around(lambda self, x, y: loss(self.net(x), y))


@every_mean
@pytest.mark.parametrize(
    ("route", "cap"), [("call", None), ("forward_backward", None), ("forward_backward", 5)]
)
def test_a_mean_inside_the_module(sim, route, cap, name):
    model = check_own_loss(sim, route, with_loss(MEANS[name]), *late_padding(), max_micro_batch=cap)
    assert model.plan.sizes == (12, 4)


@every_mean
def test_a_mean_as_loss_fn_stays_inside_the_replicas(rig, name):
    model = check_loss(rig, "forward_backward", MEANS[name], *late_padding())
    assert "gathered" not in model.report()


@every_mean
def test_a_mean_in_evaluation(sim, name):
    net, twin = twins(with_loss(MEANS[name]))
    model = sim.wrap(net, max_micro_batch=5)
    with torch.inference_mode():
        for x, y in late_padding():
            same(model(x, y), twin(x, y).expand(2))


@both_routes
@pytest.mark.parametrize("name", ["masked", "clamped", "two denominators"])
def test_a_mean_in_bfloat16(rig, route, name):
    net, twin = twins(with_loss(lambda o, y: MEANS[name](o.float(), y)).bfloat16())
    model = rig.wrap(net)
    for x, y in late_padding():
        net.zero_grad(), twin.zero_grad()
        step(model, route, x.bfloat16(), y)
        twin(x.bfloat16(), y).backward()
        assert gradient_error(net, twin) < 0.02


@both_routes
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_masked_mean_inside_a_checkpoint(sim, route, reentrant):
    def body(self, x, y):
        return checkpoint(MEANS["clamped"], self.net(x), y, use_reentrant=reentrant)

    check_own_loss(sim, route, Around(body), *late_padding())


@both_routes
def test_means_with_learnt_coefficients_and_a_penalty(sim, route):
    def body(self, x, y):
        out, first, second = self.net(x), *self.net[2].bias[:2]
        penalty = sum(p.square().sum() for p in self.parameters())
        return tokens(out, y) * first.exp() + out.square().mean() / second.exp() + 0.1 * penalty

    check_own_loss(sim, route, Around(body), *late_padding())


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs torch 2.13")
def test_torchs_fused_cross_entropy(rig):
    def body(self, x, y):
        hidden = self.net[0](x).flatten(0, 1)
        return F.linear_cross_entropy(hidden, self.net[1].weight, y.flatten())

    layers = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 5, bias=False)).double()
    check_own_loss(rig, "forward_backward", Around(body, layers), *late_padding())


@both_routes
@pytest.mark.parametrize(
    "loss",
    [
        MEANS["masked"],
        MEANS["clamped"],
        tokens,
        lambda o, y: tokens(o, y, label_smoothing=0.1) + tokens(2 * o, y),
        lambda o, y: o.square().mean() + o.abs().mean(),
    ],
    ids=["masked", "clamped", "labels", "the same labels twice", "plain"],
)
def test_a_steady_step_does_not_wait_for_the_check(sim, route, loss):
    model = sim.wrap(with_loss(loss))
    x, y = rand(16, 7, 6).to("sim:0"), padded_labels().to("sim:0")
    for _ in range(5):
        simgpu.reset_stats()
        step(model, route, x, y)
    assert [simgpu.stats(k).host_syncs for k in (0, 1)] == [0, 0]


class Fused(torch.autograd.Function):
    """As Liger's: the gradient is made in forward, by a kernel that torch does not see."""

    @staticmethod
    def forward(ctx, scores, labels, counts_in_torch):
        kept = labels != -100
        count = kept.sum().item() if counts_in_torch else int(kept.cpu().numpy().sum())
        p = scores.detach().cpu().double().softmax(-1).numpy()
        hit = F.one_hot(labels.clamp(min=0), 5).cpu().numpy()
        scale = kept.cpu().numpy()[..., None] / max(count, 1)
        ctx.grad = torch.from_numpy((p - hit) * scale).to(scores)
        each = -torch.from_numpy(p).log().numpy() * hit * scale
        return torch.from_numpy(each).to(scores.device).sum()

    @staticmethod
    def backward(ctx, grad):
        return ctx.grad * grad.to(ctx.grad), None, None


@both_routes
@pytest.mark.parametrize("padded_from_the_start", [False, True])
def test_an_opaque_loss_that_counts_its_labels_is_exact(sim, route, padded_from_the_start):
    batches = late_padding()[2 * padded_from_the_start :]
    check_own_loss(sim, route, with_loss(lambda o, y: Fused.apply(o, y, True)), *batches)


def test_gradients_find_an_opaque_denominator_where_values_cannot(sim):
    net = with_loss(lambda o, y: Fused.apply(o, y, True))
    nn.init.zeros_(net.net[2].bias), nn.init.normal_(net.net[2].weight, std=0.01)
    net, twin = twins(net.bfloat16())
    x, y = rand(16, 7, 6).bfloat16(), padded_labels()
    sim.wrap(net).forward_backward(x, y)
    twin(x, y).backward()
    assert gradient_error(net, twin) < 0.02


def test_an_opaque_loss_that_hides_its_count_is_named_at_once(sim):
    def hidden(out, y):
        return Fused.apply(out, y, False)

    with pytest.warns(UserWarning, match=r"denominator of the output.*loss_count"):
        check_own_loss(sim, "call", with_loss(hidden), late_padding()[0])
    count = {"loss_count": lambda x, y: (y >= 0).sum()}
    check_own_loss(sim, "call", with_loss(hidden), *late_padding(), **count)


COUPLING = {
    "top-k": lambda e: e.flatten().topk(min(90, e.numel())).values.mean(),
    "sorted": lambda e: e.flatten().sort().values[-90:].mean(),
    "above the median": lambda e: e[e > e.median()].mean(),
    "root": lambda e: e.mean().sqrt(),
    "statistic of the batch": lambda e: e.mean() + 1e-3 * e.mean(0).square().sum(),
    "centred": lambda e: (e - e.mean()).square().mean(),
}


@pytest.mark.parametrize("name", COUPLING)
@pytest.mark.parametrize("inside", [False, True])
def test_a_term_that_couples_samples_and_starts_between_probes(sim, name, inside):
    late = []

    def loss(out, y):
        return (COUPLING[name] if late else torch.mean)(errors(out, y))

    net, twin = twins(with_loss(loss))
    model = sim.wrap(net) if inside else sim.wrap(net.net, loss_fn=loss)
    x, y = late_padding()[0]
    call = {"y" if inside else "target": y}
    for _ in range(4):
        model.forward_backward(x, **call)
    late.append(True)
    net.zero_grad()
    if inside:
        with pytest.raises(UserWarning, match="loss_fn") as caught:
            model.forward_backward(x, **call)
        assert 'reduction="mean"' not in str(caught.value)
        assert all(p.grad is None for p in net.parameters())
    else:
        model.forward_backward(x, **call)
        twin(x, y).backward()
        same_gradients(net, twin)


@both_routes
def test_a_balancing_term_leaves_the_tokens_mean_exact(sim, route):
    def loss(out, y):
        return tokens(out, y) + 1e-3 * out.softmax(-1).flatten(0, 1).mean(0).square().sum()

    net, twin = twins(with_loss(loss))
    model = sim.wrap(net)
    with pytest.warns(UserWarning, match="statistic of the batch") as caught:
        for x, y in late_padding():
            step(model, route, x, y), twin(x, y).backward()
            assert gradient_error(net, twin) < 1e-3 and model.plan.sizes == (12, 4)
    assert len(caught) == 1


@both_routes
def test_a_term_that_comes_and_goes_is_probed_once(sim, route):
    passes, extra = [], []

    def body(self, x, y):
        passes.append(len(x))
        out = self.net(x)
        return tokens(out, y) + out.square().mean() if extra else tokens(out, y)

    net, twin = twins(Around(body))
    model, x, y = sim.wrap(net), rand(16, 7, 6), padded_labels()
    for call in range(14):
        extra[:] = [True] * (call % 2)
        twin(x, y).backward()
        passes.clear()
        step(model, route, x, y)
        same_gradients(net, twin)
        assert call < 8 or sorted(passes) == [4, 12]


def test_a_denominator_that_takes_a_gradient_is_gathered(sim):
    def loss(out, y):
        confidence = out[..., 0].sigmoid()
        return (errors(out, y) * confidence).sum() / confidence.sum()

    check_loss(sim, "forward_backward", loss, *late_padding())


@both_routes
def test_a_floor_that_python_applies(sim, route):
    def loss(out, y):
        return errors(out, y).sum() / max((y >= 0).sum().item(), 1)

    check_loss(sim, route, loss, *late_padding())
    nothing = rand(16, 7, 6), torch.full((16, 7), -100)
    one_each = nothing[1].clone()
    one_each[[0, 15], 0] = 1
    check_loss(sim, route, loss, nothing, nothing, (nothing[0], one_each))


def test_checkpointing_behind_a_frozen_embedding_runs_forward_once(sim):
    """peft makes the embedding's output require a gradient, so that checkpoints have one."""
    passes = []

    def body(self, ids):
        passes.append(len(ids))
        hidden = self.net[0](ids).requires_grad_()
        return checkpoint(self.net[1], hidden, use_reentrant=False).square().mean()

    layers = nn.Sequential(nn.Embedding(9, 6).requires_grad_(False), mlp()).double()
    batches = [(torch.randint(9, (16,)),)] * 2
    model = check_own_loss(
        sim, "forward_backward", Around(body, layers), *batches, max_micro_batch=4
    )
    passes.clear()
    model.forward_backward(*batches[0])
    assert sum(passes) == 16
