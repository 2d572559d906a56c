"""trim_padding computes less, and gives what the padded batch would."""

import warnings
from contextlib import nullcontext

import pytest
import simgpu
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from memory.scarcity import Saboteur, limit, never_out_of_memory, out_of_memory, peak_during
from models.available import library, pretrained
from reference import Around, both_routes, check_call, mlp, rand, same, same_gradients, train, twins
from torch import nn

from balancedp import BalancedDataParallel

from .text import LONGEST, SENTENCES, build, check, hidden_states, padded, pretrained_models, tagger

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@both_routes
@pytest.mark.parametrize("devices", [1, 2])
def test_padding_is_not_computed(rig, route, devices):
    net, twin, passes = build()
    model = rig.wrap(net, range(devices), (3, 1)[:devices], trim_padding=True)
    check(model, twin, route, batch := padded())
    assert passes.tokens() < 0.35 * batch["input_ids"].numel()  # and nothing is computed twice
    assert sum(model.plan.sizes) == 24 and "trimming leaves" in model.report()


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=14),
    left=st.booleans(),
    late_label=st.booleans(),
    shares=st.none() | st.lists(st.integers(1, 3), min_size=3, max_size=3),
    step=st.sampled_from([1, 1, 2, 3]),
    cap=st.none() | st.integers(1, 4),
    pooled=st.booleans(),
    route=st.sampled_from(["call", "forward_backward"]),
)
@pytest.mark.filterwarnings("ignore:.*sit idle")
def test_any_padded_batch(lengths, left, late_label, shares, step, cap, pooled, route):
    torch.manual_seed(0)
    net, twin, passes = build()
    options = {"multiple_of": step, "max_micro_batch": cap and cap * step, "pool_memory": pooled}
    model = BalancedDataParallel(
        net.to("sim:0"), [0, 1, 2], shares=shares, trim_padding=True, **options
    )
    for lengths in (lengths, lengths[::-1] + [2]):  # noqa: B020, RUF005
        mask = torch.arange(41) < torch.tensor(lengths)[:, None]
        mask[0, 0] = True
        mask = mask.roll(1, 1) if left else mask
        ids = torch.randint(11, mask.shape)
        labels = ids.where(mask, -100)
        labels[-1, 30] = 1 if late_label else labels[-1, 30]
        check(model, twin, route, {"input_ids": ids, "attention_mask": mask, "labels": labels})
    assert max(rows for _, rows, _ in passes) <= (cap or 99) * step


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_outputs_come_back_in_order_and_at_full_length(sim, mode):
    def body(self, input_ids, attention_mask, names):
        x = hidden_states(self, input_ids, attention_mask)
        return {"shifted": x[:, :-1].mT, "first": x[:, 0], "pairs": x @ x.mT, "names": names}

    (net, twin, passes), batch = build(body), padded()
    batch["names"] = [f"sample {k}" for k in range(len(batch.pop("labels")))]
    model = sim.wrap(net, trim_padding=True, batch_dims={"names": "items"})
    with mode():
        found, expected = model(**batch), twin(**batch)
    real = batch["attention_mask"].bool()
    masks = {
        "shifted": real[:, None, 1:],
        "first": real[:, :1],
        "pairs": real[:, None] & real[..., None],
    }
    assert found["names"] == batch["names"] and passes.tokens() < real.numel() / 2
    assert not found["pairs"][0, -1].any()
    for name, mask in masks.items():
        same(found[name].cpu() * mask, expected[name] * mask)
    if mode is torch.enable_grad:
        for each in (found, expected):
            sum((each[name].cpu() * mask).sin().sum() for name, mask in masks.items()).backward()
        same_gradients(net, twin)


def test_a_loss_that_reads_the_zeros_warns_before_any_gradient(sim):
    net, _, _ = build(lambda self, ids, attention_mask: hidden_states(self, ids, attention_mask))
    model, (ids, mask, _) = sim.wrap(net, trim_padding=True), padded().values()
    loss = model(ids, attention_mask=mask).mean(1).sin().sum()
    with pytest.raises(UserWarning, match=r"at padded positions.*Mask the padding"):
        loss.backward()
    assert all(param.grad is None for param in net.parameters())


@both_routes
@pytest.mark.parametrize("reduction", ["auto", "gather"])
def test_a_nested_mask_a_loss_fn_and_its_own_ignore_index(sim, route, reduction):
    net, twin, passes = build(lambda self, batch: tagger(self, batch["ids"], batch["mask"]).mT)
    criterion, (ids, mask, labels) = nn.CrossEntropyLoss(ignore_index=0), padded().values()
    model = sim.wrap(net, trim_padding="batch.mask", loss_fn=criterion, reduction=reduction)
    batch, target = {"ids": ids, "mask": mask}, labels.clamp(min=0)
    expected = criterion(twin(batch), target)
    expected.backward()
    same(train(model, route, batch=batch, target=target), expected)
    same_gradients(net, twin)
    assert passes.tokens() < ids.numel() / 2 and model.verify(batch=batch, target=target).ok


@both_routes
def test_time_major_embeddings_that_are_as_wide_as_they_are_long(sim, route):
    def body(self, inputs_embeds, attention_mask, scale):
        self.note(attention_mask.T)
        x = self.net[2](inputs_embeds * scale.mean(0)[:, None]).square().sum(2)
        return (x * attention_mask).sum() / attention_mask.sum()

    (net, twin, passes), mask = build(body, width=32), padded(longest=32)["attention_mask"].T
    model, x = sim.wrap(net, trim_padding=True, dim=1), rand(32, 24, 32)
    batch = {"inputs_embeds": x.requires_grad_(), "attention_mask": mask, "scale": rand(32, 24)}
    check(model, twin, route, batch)
    assert passes.tokens() < mask.numel() / 2


def mean_pooling(self, input_ids, attention_mask, labels):
    pooled = hidden_states(self, input_ids, attention_mask).mean(1)
    return F.cross_entropy(self.net[2](pooled), labels[:, 0])


def mean_over_all_columns(self, input_ids, attention_mask, labels):
    logits = tagger(self, input_ids, attention_mask)
    return F.cross_entropy(logits.mT, labels, reduction="none").mean()


def a_fixed_length(self, input_ids, attention_mask, labels):
    return tagger(self, input_ids.view(-1, LONGEST), attention_mask, labels)


def batch_norm(self, input_ids, attention_mask, labels):
    self.norm(input_ids[:, None].double())
    return tagger(self, input_ids, attention_mask, labels)


@both_routes
@pytest.mark.parametrize("body", [mean_pooling, mean_over_all_columns, a_fixed_length, batch_norm])
def test_a_module_that_depends_on_its_padding_keeps_it(sim, route, body):
    net, twin, _ = build(body)
    if body is batch_norm:
        net.norm, twin.norm = twins(nn.BatchNorm1d(1, affine=False).double())
    model = sim.wrap(net, trim_padding=True)
    full = padded()
    full["attention_mask"].fill_(1)
    with pytest.warns(UserWarning, match="trim_padding trims nothing, because"):
        for batch in (full, full, padded()):  # the first calls have nothing to show
            check(model, twin, route, batch)


@pytest.mark.parametrize("hidden_by", ["zeros", "bfloat16"])
def test_a_dependence_that_the_loss_does_not_show(sim, hidden_by):
    net = build(mean_pooling)[0]
    nn.init.normal_(net.net[2].weight, std=0 if hidden_by == "zeros" else 1e-3)
    model = sim.wrap(net if hidden_by == "zeros" else net.bfloat16(), trim_padding=True)
    with pytest.warns(UserWarning, match="depends on its padding"):
        model.forward_backward(**padded())


@pytest.mark.parametrize("masked", [True, False])
def test_a_second_text_keeps_its_tokens(sim, masked):
    def body(self, input_ids, attention_mask, other_ids, other_mask=None):
        mask = other_ids != 0 if other_mask is None else other_mask
        texts = (input_ids, attention_mask), (other_ids, mask)
        first, second = ((hidden_states(self, *t) * t[1][..., None]).sum(1) for t in texts)
        return (first * second).mean()

    (net, twin, passes), (ids, mask, _) = build(body), padded().values()
    other = mask.clone()
    other[mask.sum(1).argsort()[12], :60] = 1  # no probe takes this sample
    batch = {"input_ids": ids, "attention_mask": mask, "other_ids": (ids % 10 + 1) * other}
    batch |= {"other_mask": other.double()} if masked else {}
    check(sim.wrap(net, trim_padding=True), twin, "forward_backward", batch)
    assert passes.tokens() < ids.numel()


def test_flattened_outputs_keep_their_padding(sim):
    net, twin, _ = build(lambda self, **batch: tagger(self, **batch).flatten(0, 1))
    batch = padded()
    del batch["labels"]
    with pytest.warns(UserWarning, match="trim_padding trims nothing"):
        same(sim.wrap(net, trim_padding=True)(**batch), twin(**batch))


def test_labels_of_any_name_on_padding_still_count(sim):
    def body(self, input_ids, attention_mask, tags):
        return tagger(self, input_ids, attention_mask, tags)

    net, twin, passes = build(body)
    model = sim.wrap(net, trim_padding=True)
    for step in range(3):
        batch = padded()
        batch["tags"] = batch.pop("labels")
        batch["tags"][0, 70] = 3 if step == 2 else -100  # in a call with no probe
        check(model, twin, "forward_backward", batch)
    assert passes.tokens() < 1.5 * batch["tags"].numel()


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda mask: None, r"needs the mask 'attention_mask'.*\['input_ids', 'labels'\]"),
        (lambda mask: mask[:, None], r"has shape \(24, 1, 96\)"),
        (lambda mask: mask[:, 0], r"has shape \(24,\)"),
        (lambda mask: mask[:1], r"has shape \(1, 96\) in a batch of 24"),
        (lambda mask: mask[:, :50], r"\(24, 50\) and 'input_ids' has \(24, 96\)"),
        (lambda mask: (mask - 1) * 1e4, "negative values"),
    ],
)
def test_a_bad_mask_is_refused_and_nothing_is_lost(sim, change, text):
    net, twin, _ = build()
    model, batch = sim.wrap(net, trim_padding=True), padded()
    check(model, twin, "forward_backward", batch)
    with pytest.raises(ValueError, match=text):
        model.forward_backward(**batch | {"attention_mask": change(batch["attention_mask"])})
    same_gradients(net, twin)


@pytest.mark.parametrize("value", [1, "", None])
def test_a_bad_option_is_refused(value):
    with pytest.raises(TypeError, match="trim_padding must be True, False or the name"):
        BalancedDataParallel(mlp(), trim_padding=value)


@pytest.mark.parametrize(("home", "waits"), [("cpu", 0), ("sim:0", 1)])
def test_reading_the_mask_costs_at_most_one_wait(sim, home, waits):
    counts = []
    for trim in (False, True):
        model = sim.wrap(build()[0], trim_padding=trim)
        for _ in range(6):
            batch = {name: tensor.to(home) for name, tensor in padded().items()}
            simgpu.reset_stats()
            model.forward_backward(**batch)
        counts.append(sum(simgpu.stats(k).host_syncs for k in range(2)))
    assert counts[1] <= counts[0] + waits


def test_the_faster_device_gets_more_tokens_although_no_shape_repeats(sim):
    simgpu.repeatable_time(True)
    simgpu.configure(0, slowdown=150)
    simgpu.configure(1, slowdown=50)
    net, _, passes = build()
    model = sim.wrap(net, shares=None, trim_padding=True)
    for step in range(8):
        passes.clear()
        model.forward_backward(**padded(40 + step, 100 + 7 * step)).item()
    assert passes.tokens(1) > 1.5 * passes.tokens(0)


@pytest.mark.parametrize("hidden_by", ["no labels", "no last label", "weights"])
def test_the_shortest_sample_cannot_hide_a_dependence(sim, hidden_by):
    def body(self, input_ids, attention_mask, labels, weights):
        x = hidden_states(self, input_ids, attention_mask)
        logits = self.net[2](x + F.pad(x[:, 1:], (0, 0, 0, 1)))  # as a convolution leaks
        terms = F.cross_entropy(logits.mT, labels, reduction="none") * weights[:, None]
        return terms.sum() / (labels >= 0).sum()

    (net, twin, _), batch = build(body), padded() | {"weights": torch.ones(24).double()}
    batch["attention_mask"][0, 2:], batch["labels"][0, 2:] = 0, -100
    if hidden_by == "weights":
        batch["weights"][0] = 0
    else:
        batch["labels"][0, hidden_by == "no last label" :] = -100
    with pytest.warns(UserWarning, match="depends on its padding"):
        check(sim.wrap(net, trim_padding=True), twin, "forward_backward", batch)


def of_lengths(*lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(11, mask.shape)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def switches_at_32(self, input_ids, attention_mask, labels):
    """Like a rotary embedding, it leaves the first position alone. The last has no label."""
    places = torch.arange(input_ids.shape[1], device=input_ids.device)[:, None]
    logits = tagger(self, input_ids, attention_mask) * (1 + places * (len(places) > 32) / 8)
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


LONG, SHORT, MIXED = (60, 50, 40, 58), (30, 4, 9, 12), (60, 4, 9, 12, 5, 7, 11, 14)


@pytest.mark.parametrize(
    "history",
    [[LONG] * 4, [LONG, SHORT] * 2, [SHORT, LONG] * 2, [(60, 2, 2, 50)] * 4, []],
    ids=["long", "long and short", "short and long", "two tokens", "none"],
)
@pytest.mark.parametrize("last", [MIXED, (60, 2, 2, 9, 10, 12, 11, 14)])
def test_a_module_that_switches_at_some_length(sim, history, last):
    net, twin, _ = build(switches_at_32)
    model = sim.wrap(net, trim_padding=True)
    with pytest.warns(UserWarning, match="depends on its padding"):
        for lengths in (*history, last):
            check(model, twin, "forward_backward", of_lengths(*lengths * 4))


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(2, 60), min_size=2, max_size=4), min_size=5, max_size=7))
def test_no_order_of_lengths_hides_a_switch(history):
    net, twin, _ = build(switches_at_32)
    model = BalancedDataParallel(net, ["cpu"], trim_padding=True, max_micro_batch=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "trim_padding trims nothing")
        for lengths in history:
            check(model, twin, "forward_backward", of_lengths(*lengths))


def test_a_later_batch_of_a_window_is_probed_at_its_own_lengths(sim):
    net, twin, _ = build(switches_at_32)
    batches = [of_lengths(*lengths) for lengths in (SHORT, MIXED)]
    batches[1] = {name: rows[1:] for name, rows in batches[1].items()}
    with pytest.warns(UserWarning, match="depends on its padding"):
        sim.wrap(net, trim_padding=True, reduction="sum").forward_backward_many(batches)
    sum(twin(**batch) for batch in batches).backward()
    same_gradients(net, twin)


def test_lengths_that_have_been_probed_are_not_probed_again(sim):
    def body(self, **batch):
        calls.append(tuple(batch["input_ids"].shape))
        return tagger(self, **batch)

    (net, _, passes), calls = build(body), []
    model = sim.wrap(net, trim_padding=True)
    for lengths in (LONG, SHORT) * 3 + (MIXED,) * 2:
        model.forward_backward(**of_lengths(*lengths))
    calls.clear(), passes.clear()
    for lengths in (LONG, SHORT, MIXED, (55, 3, 2), (25, 10)):
        model.forward_backward(**of_lengths(*lengths))
    assert sorted(calls) == sorted(each[1:] for each in passes)


def test_batches_sorted_by_length_need_few_probes(sim):
    def body(self, **batch):
        calls.append(None)
        return tagger(self, **batch)

    (net, _, passes), calls, probed = build(body), [], 0
    model = sim.wrap(net, trim_padding=True)
    for longest in torch.randperm(120).add(10).tolist():
        calls.clear(), passes.clear()
        model.forward_backward(**of_lengths(longest, longest - 1, longest - 2))
        probed += len(calls) > len(passes)
    assert probed <= 30


def test_small_differences_do_not_add_up_unseen(sim):
    def body(self, input_ids, attention_mask, labels):
        return tagger(self, input_ids, attention_mask, labels) * (1 + 4e-6 * input_ids.shape[1])

    model = sim.wrap(build(body)[0].float(), trim_padding=True)
    with pytest.warns(UserWarning, match="depends on its padding"):
        for longest in range(96, 32, -8):
            model.forward_backward(**of_lengths(longest, longest - 8))


def test_a_length_that_no_probe_has_room_for_is_trimmed_with_a_warning(sim):
    def body(self, input_ids, attention_mask, labels):
        if input_ids.device.type == "sim" and input_ids.shape[1] > LONGEST:
            raise torch.OutOfMemoryError("out of memory")
        return tagger(self, input_ids, attention_mask, labels)

    net, twin, _ = build(body)
    model = sim.wrap(net, trim_padding=True)
    check(model, twin, "forward_backward", batch := of_lengths(*MIXED))
    batch = {k: F.pad(t, (0, 50), value=-100 * (k == "labels")) for k, t in batch.items()}
    with pytest.warns(UserWarning, match="trims these lengths unchecked"):
        check(model, twin, "forward_backward", batch)


def test_a_first_probe_with_no_room_trims_nothing_and_says_so(sim):
    def body(self, input_ids, attention_mask, labels):
        if (
            short_of_memory
            and torch._C._len_torch_dispatch_stack()
            and input_ids.shape[1] < LONGEST
        ):
            raise out_of_memory()
        return tagger(self, input_ids, attention_mask, labels)

    (net, twin, passes), batch, short_of_memory = build(body), padded(), True
    model = sim.wrap(net, trim_padding=True)
    with pytest.warns(UserWarning, match="trims nothing, because no device has room to compare"):
        check(model, twin, "forward_backward", batch)
    assert {length for *_, length in passes} == {LONGEST}
    short_of_memory = False
    check(model, twin, "forward_backward", batch)
    assert min(length for *_, length in passes) < LONGEST / 2


@pytest.mark.parametrize("window", [False, True])
def test_running_out_of_memory_for_needless_padding_names_it(sim, window):
    net, twin, _ = build(width=256)
    model, batch = sim.wrap(net.requires_grad_(False), trim_padding=True), of_lengths(5, 30, 9)
    net.net[2].requires_grad_(), twin.net[:2].requires_grad_(False)
    long = {k: F.pad(t, (0, 700), value=-100 * (k == "labels")) for k, t in batch.items()}
    limit(0, 4), limit(1, 4)
    with pytest.raises(torch.OutOfMemoryError, match="length of 730, though the longest has 30"):
        model.forward_backward_many([long] * 2) if window else model.forward_backward(**long)
    check(model, twin, "forward_backward", batch)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rope_scaling_is_noticed_even_in_half_precision(sim, kind):
    transformers = library("transformers")
    rope = {"rope_type": kind, "factor": 2.0, "rope_theta": 1e4}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [1.0, 1.1, 2.0, 4.0]}
        rope |= {"original_max_position_embeddings": 32}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 64 if kind == "longrope" else 32}
    config = transformers.LlamaConfig(vocab_size=11, use_cache=False, rope_parameters=rope, **sizes)
    net = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="the buffer 'model.rotary_emb.inv_freq' changes"):
        sim.wrap(net, trim_padding=True).forward_backward(**of_lengths(*MIXED))


@both_routes
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("in_module", [False, True])
def test_a_term_too_small_to_show_in_the_loss(sim, route, masked, in_module):
    def loss_fn(logits, labels):
        z = logits.logsumexp(2).square()
        z = z[labels >= 0] if masked else z
        return F.cross_entropy(logits.mT, labels) + 1e-6 * z.mean()

    def body(self, input_ids, attention_mask, labels=None):
        logits = tagger(self, input_ids, attention_mask)
        return logits if labels is None else {"loss": loss_fn(logits, labels), "logits": logits}

    (net, _, passes), batch = build(body), padded()
    model = sim.wrap(net.float(), trim_padding=True, loss_fn=None if in_module else loss_fn)
    batch["labels" if in_module else "target"] = batch.pop("labels")
    with nullcontext() if masked else pytest.warns(UserWarning, match="loss reads the padding"):
        (model if route == "call" else model.forward_backward)(**batch)
    assert (passes.tokens() < 24 * LONGEST) == masked


def test_a_loss_may_read_padding_that_the_module_sets_to_zero(sim):
    def body(self, input_ids, attention_mask, labels):
        return tagger(self, input_ids, attention_mask)[..., 0] * (labels >= 0)

    net, twin, passes = build(body)
    check_call(sim.wrap(net, trim_padding=True), twin, **padded())
    assert passes.tokens() < 24 * LONGEST / 2


class KeepsUntilBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, kept):
        ctx.save_for_backward(kept)
        return value.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@both_routes
def test_memory_is_planned_by_length_with_attention_growing_by_the_square(sim, route):
    net, twin, passes = build()
    model = sim.wrap(net, trim_padding=True)
    check(model, twin, route, padded(longest=200))
    for index in range(2):
        limit(index, 9)
    model.shares = [1, 1]
    for longest in (200, 380):
        batch = padded(40, longest)
        batch["attention_mask"][::5] = 1
        check(model, twin, route, batch)
        passes.clear()
        (model if route == "call" else model.forward_backward)(**batch)
        assert sum(rows for _, rows, _ in passes) == 40  # so no pass failed
    assert max(rows for _, rows, length in passes if length == 380) < 3
    assert max(rows for _, rows, _ in passes) > 8


@pytest.mark.parametrize("windows", [False, True])
def test_real_passes_teach_what_only_one_device_needs(sim, windows):
    def body(self, input_ids, attention_mask, labels):
        loss = tagger(self, input_ids, attention_mask, labels)
        if input_ids.device.index != 1:
            return loss
        scores = loss.new_zeros(*input_ids.shape, input_ids.shape[1], 8)
        return KeepsUntilBackward.apply(loss, scores)  # as an old card's attention does

    def step(longest):
        batches = [padded(1, n) for n in range(longest // 4, longest, longest // 16)]
        batch = padded(24, longest)
        batch["attention_mask"] = (
            torch.arange(longest) < torch.arange(1, 25)[:, None] * longest / 24
        ).long()
        passes.clear()
        model.forward_backward_many(batches) if windows else model.forward_backward(**batch)

    net, _, passes = build(body)
    model = sim.wrap(
        net,
        shares=(1, 3),
        trim_padding=not windows,
        loss_count=lambda labels, **_: (labels >= 0).sum(),
    )
    for longest in (160, 176, 192, 208):
        step(longest)
    limit(1, 3)
    with never_out_of_memory():
        for _ in range(12):  # until the free memory is read again
            model.forward_backward(**padded(2, 16))
        step(224)
    assert passes.tokens(1) and passes.tokens(0)


def test_a_pass_that_runs_out_of_memory_makes_smaller_pieces(sim):
    def body(self, input_ids, attention_mask, labels):
        if (
            input_ids.numel() > 150
            and not input_ids.is_cpu
            and not torch._C._len_torch_dispatch_stack()
        ):
            raise out_of_memory()
        return tagger(self, input_ids, attention_mask, labels)

    net, twin, passes = build(body)
    check(sim.wrap(net, trim_padding=True), twin, "forward_backward", padded())
    assert min(length for *_, length in passes) < LONGEST / 2


def wide(saboteur):
    """Its gradients are large, and the last two are views of one tensor."""

    def body(self, input_ids, attention_mask, labels):
        words, first, second = self.net[0]
        hidden = self.net[1](words[input_ids])
        return F.cross_entropy((hidden @ (first[None] + second[None]))[..., :11].mT, labels)

    weights = nn.ParameterList(rand(512, 512) / 20 for _ in range(3))
    layers = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(9))).double()
    return twins(Around(body, nn.ModuleList([weights, saboteur.around(layers)])))


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("fails", [False, True])
def test_large_gradients_add_up_over_the_pieces(rig, devices, fails):
    net, twin = wide(saboteur := Saboteur())
    model = rig.wrap(net, range(devices), [1] * devices, trim_padding=True, max_micro_batch=3)
    batch = padded()
    for _ in range(2):  # the third call has no probe
        check(model, twin, "forward_backward", batch)
    saboteur.arm(lambda place, nth, _: fails and (place, nth) == (devices - 1, 2) and "backward")
    check(model, twin, "forward_backward", batch)
    assert saboteur.failures == fails


def test_later_pieces_hold_no_second_set_of_large_gradients(sim):
    net, _ = wide(Saboteur())
    model, batch = sim.wrap(net, (0,), None, trim_padding=True, max_micro_batch=4), padded(12, 16)
    for _ in range(2):  # the third call has no probe
        model.forward_backward(**batch)
    model.zero_grad()
    gradients = sum(p.nbytes for p in net.parameters())
    assert peak_during(lambda: model.forward_backward(**batch), 0) < 1.6 * gradients


def test_a_decoders_labels_have_lengths_of_their_own(sim):
    def body(self, input_ids, attention_mask, labels):
        self.note(labels)
        x = hidden_states(self, input_ids, attention_mask)
        summary = (x * attention_mask[..., None]).sum(1, keepdim=True)
        return F.cross_entropy(
            self.net[2](summary + self.net[1].weight[: labels.shape[1]]).mT, labels
        )

    net, twin, passes = build(body)
    model = sim.wrap(net, trim_padding=True)
    for longest in (LONGEST, 60, LONGEST):
        passes.clear()
        check(model, twin, "call", padded() | {"labels": padded(longest=longest)["labels"].flip(0)})
        assert passes.tokens() < 24 * (LONGEST + longest) / 2


@pretrained_models
def test_pretrained_models_on_real_text(sim, name, kind):
    transformers = library("transformers")
    tokenizer = pretrained(transformers.AutoTokenizer, name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    net, twin = twins(pretrained(getattr(transformers, kind), name).eval())
    batch = dict(tokenizer(SENTENCES * 2, padding=True, return_tensors="pt"))
    batch.pop("token_type_ids", None)
    answers = [text[:40] for text in SENTENCES[::-1]] if "t5" in name else SENTENCES
    answers = tokenizer(answers * 2, padding=True, return_tensors="pt")
    batch["labels"] = answers.input_ids.masked_fill(answers.attention_mask == 0, -100)
    model = sim.wrap(net, shares=(1, 1), trim_padding=True)
    expected = twin(**batch).loss
    expected.backward()
    same(model.forward_backward(**batch), expected, 1e-5)
    pairs = [
        (p.grad.cpu(), q.grad) for p, q in zip(net.parameters(), twin.parameters(), strict=True)
    ]
    error, norm = (
        sum(f(p, q).square().sum() for p, q in pairs) for f in (torch.sub, torch.maximum)
    )
    assert (error / norm).sqrt() < 1e-4 and "trimming leaves" in model.report()
    same_gradients(net, twin, 1e-4)
