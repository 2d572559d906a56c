"""With trim_padding, a window's batches share passes where that gives the loop's own result."""

import pytest
import simgpu
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from memory.scarcity import limit
from models.available import library, pretrained
from reference import Rig, same, same_gradients, twins

from .text import SENTENCES, build, hidden_states, pretrained_models, tagger

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LENGTHS = (40, 7, 12, 33, 9, 5, 14, 11)


def samples(lengths=LENGTHS, rows=1):
    found = [torch.randint(11, (rows, length)) for length in lengths]
    return [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x} for x in found]


def by_tokens(batch):
    return int((batch["labels"] >= 0).sum())


def by_rows(batch):
    return len(batch["input_ids"])


def check(model, twin, batches, weight=by_tokens, tolerance=1e-9):
    """The result says whether they were merged. Without a `weight`, the losses add up."""
    model.zero_grad(), twin.zero_grad()
    weights = [weight(batch) / sum(map(weight, batches)) if weight else 1 for batch in batches]
    losses = [(twin(**batch), w) for batch, w in zip(batches, weights, strict=True) if w]
    expected = sum(getattr(loss, "loss", loss) * w for loss, w in losses)
    expected.backward()
    same(model.forward_backward_many(batches), expected, tolerance)
    same_gradients(model.module, twin, tolerance)
    return "merged" in model.report()


@pytest.mark.parametrize("pooled", [False, True])
def test_single_samples_share_passes(rig, pooled):
    net, twin, passes = build()
    model = rig.wrap(net, trim_padding=True, pool_memory=pooled)
    for lengths in (LENGTHS, (9,) * 8, LENGTHS[::-1]):
        passes.clear()
        assert check(model, twin, samples(lengths))
        assert len(passes) <= 3 and sum(rows for _, rows, _ in passes) == 8


@settings(max_examples=15)
@given(st.lists(st.lists(st.tuples(st.integers(1, 40), st.booleans()), min_size=1, max_size=3)))
def test_any_window_of_padded_batches(shapes):
    def batch(rows):
        mask = torch.arange(max(n for n, _ in rows)) < torch.tensor([[n] for n, _ in rows])
        mask = torch.stack([m.flip(0) if left else m for m, (_, left) in zip(mask, rows)])  # noqa: B905
        ids = torch.randint(11, mask.shape)
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask, -100)}

    net, twin, _ = build()
    model = Rig("sim").wrap(net, trim_padding=True)
    assert check(model, twin, [*map(batch, shapes[:6]), *(batch([(n, False)]) for n in (4, 50))])


def test_a_batch_without_labels_counts_for_nothing(sim):
    (net, twin, _), batches = build(), samples()
    batches[0]["labels"] = torch.full_like(batches[0]["labels"], -100)
    assert check(sim.wrap(net, trim_padding=True), twin, batches)


def last_column(self, input_ids, attention_mask, labels):
    return F.cross_entropy(
        self.net[2](hidden_states(self, input_ids, attention_mask))[:, -1], labels[:, 0]
    )


def unmasked(self, input_ids, attention_mask, labels):
    return tagger(self, input_ids, None, labels)


def contrastive(self, input_ids, attention_mask, labels):
    first = hidden_states(self, input_ids, attention_mask)[:, 0]
    return F.cross_entropy(first @ first.T, torch.arange(len(first), device=first.device))


def gathers(self, input_ids, attention_mask, labels):
    scores = self.net[2](hidden_states(self, input_ids, attention_mask)).log_softmax(2)
    return (
        -(scores.gather(2, labels[..., None])[..., 0] * attention_mask).sum() / attention_mask.sum()
    )


def one_row_only(self, input_ids, attention_mask, labels):
    if len(input_ids) > 1:
        raise NotImplementedError("no batches")
    return tagger(self, input_ids, attention_mask, labels)


def keeps_the_length(self, input_ids, attention_mask, labels):
    self.shape = input_ids.shape
    return tagger(self, input_ids, attention_mask, labels)


@pytest.mark.parametrize(
    ("body", "rows", "weight", "why"),
    [
        (last_column, 1, by_rows, "the module depends on its padding"),
        (unmasked, 1, by_tokens, "the module depends on its padding"),
        (contrastive, 3, by_rows, "independent samples"),
        (gathers, 1, by_tokens, "as one batch they raise IndexError: -100"),
        (one_row_only, 1, by_tokens, "as one batch they raise NotImplementedError: no batches"),
        (keeps_the_length, 1, by_tokens, "forward changes the module"),
    ],
)
def test_what_merging_would_change_runs_whole(sim, body, rows, weight, why):
    net, twin, _ = build(body)
    model = sim.wrap(net, trim_padding=True)
    for _ in range(3):
        assert not check(model, twin, samples(rows=rows), weight)
        assert why in model.report() and "Unmergeable" not in model.report()
    assert "run whole, because in an earlier window" in model.report()


def test_labels_of_another_name_gain_no_terms(sim):
    def body(self, input_ids, attention_mask, labels, gold):
        return tagger(self, input_ids, attention_mask, gold)

    (net, twin, _), batches = build(body), samples()
    for ignored in (0, 2):
        for batch in batches:
            batch["labels"] = batch["gold"] = batch["labels"].index_fill(
                1, torch.arange(ignored), -100
            )
        assert not check(sim.wrap(net, trim_padding=True), twin, batches)


@pytest.mark.parametrize(
    ("extra", "why"),
    [
        (lambda k, ids: {"position_ids": torch.arange(ids.shape[1])[None] % 4}, "'position_ids'"),
        (lambda k, ids: {"scale": float(k)}, "'scale' is neither one object"),
        (lambda k, ids: {"scale": 1.0} if k == 2 else {}, "batches[2] has other arguments"),
        (lambda k, ids: {"tasks": ["summary"]}, "a list of data"),
        (lambda k, ids: {"offsets": torch.tensor([0, 3, ids.shape[1]])}, "has no rows"),
        (lambda k, ids: {"other": torch.ones(1, 40 if k else 3)}, "not known to be padding"),
    ],
    ids=["packed", "option", "keyword", "list", "no rows", "another length"],
)
def test_batches_that_differ_otherwise_run_whole(sim, extra, why):
    net, twin, _ = build(
        lambda self, input_ids, attention_mask, labels, **_: tagger(
            self, input_ids, attention_mask, labels
        )
    )
    batches = [batch | extra(k, batch["input_ids"]) for k, batch in enumerate(samples())]
    model = sim.wrap(net, trim_padding=True)
    assert not check(model, twin, batches)
    assert why in model.report()


def test_a_count_of_the_users_own_batches_is_kept(sim):
    net, twin, _ = build()
    model = sim.wrap(net, trim_padding=True, loss_count=lambda input_ids, **_: input_ids.numel())
    assert not check(model, twin, samples())
    assert "run whole, because loss_count is set" in model.report()


@pytest.mark.parametrize("heeded", [True, False])
def test_losses_beside_num_items_in_batch_add_up(sim, heeded):
    def body(self, input_ids, attention_mask, labels, num_items_in_batch):
        logits = tagger(self, input_ids, attention_mask).mT
        total = F.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch
        return total if heeded else F.cross_entropy(logits, labels)

    (net, twin, _), count = build(body), torch.tensor(sum(LENGTHS))
    batches = [batch | {"num_items_in_batch": count} for batch in samples()]
    assert check(sim.wrap(net, trim_padding=True), twin, batches, None) == heeded


def test_a_loss_that_begins_to_couple_samples_between_probes(sim):
    def body(self, **batch):
        return (contrastive if late else tagger)(self, **batch)

    (net, twin, _), late = build(body), False
    model = sim.wrap(net, trim_padding=True)
    assert all(check(model, twin, samples(rows=2)) for _ in range(5))
    late = True
    assert not check(model, twin, samples(rows=2), by_rows)


def test_merging_resumes_after_one_odd_window(sim):
    def body(self, **batch):
        return tagger(self, **batch) if usual else contrastive(self, **batch)

    net, twin, _ = build(body)
    model, found = sim.wrap(net, trim_padding=True), []
    for usual in (True, True, False, True, True):
        found.append(check(model, twin, samples(rows=2), by_tokens if usual else by_rows))
    assert found == [True, True, False, True, True]


def test_a_sum_over_a_constant_has_one_scale(sim):
    def body(self, input_ids, attention_mask, labels):
        logits = tagger(self, input_ids, attention_mask).mT
        return F.cross_entropy(logits, labels, reduction="sum") / 128

    net, twin, _ = build(body)
    for trimmed in (False, True):
        check(sim.wrap(net, trim_padding=trimmed), twin, samples(), by_rows)


def test_a_dependence_that_begins_at_some_length(sim):
    def body(self, input_ids, attention_mask, labels):
        logits = tagger(self, input_ids, attention_mask) * max(1, input_ids.shape[1] / 40)
        return F.cross_entropy(logits.mT, labels)

    net, twin, _ = build(body)
    model = sim.wrap(net, trim_padding=True)
    assert all(check(model, twin, samples()) for _ in range(5))
    assert not check(model, twin, samples((*LENGTHS, 41)))


def test_a_decoders_classifier_finds_its_padding(sim):
    transformers = library("transformers")
    sizes = {"vocab_size": 12, "n_embd": 8, "n_layer": 1, "n_head": 2, "pad_token_id": 11}
    net = transformers.GPT2ForSequenceClassification(transformers.GPT2Config(**sizes))
    net, twin = twins(net.double().eval())
    batches = [batch | {"labels": batch["labels"][:, 0] % 2} for batch in samples()]
    assert check(sim.wrap(net, trim_padding=True), twin, batches, by_rows)


def test_a_bad_batch_is_named_and_costs_nothing_later(sim):
    def body(self, input_ids, attention_mask, labels):
        if (labels == 12).any():
            raise KeyError("bad label")
        return tagger(self, input_ids, attention_mask, labels)

    (net, twin, _), batches = build(body), samples()
    model = sim.wrap(net, trim_padding=True)
    assert all(check(model, twin, batches) for _ in range(2))
    with pytest.raises(KeyError, match=r"batches\[3\]"):
        model.forward_backward_many(
            [*batches[:3], batches[3] | {"labels": batches[3]["labels"] * 0 + 12}]
        )
    with pytest.raises(ValueError, match=r"has shape \(1, 5\) and 'input_ids' has \(1, 7\)"):
        model.forward_backward_many(
            [batches[0], batches[1] | {"attention_mask": torch.ones(1, 5).long()}]
        )
    same_gradients(net, twin)
    assert check(model, twin, batches)


@pytest.mark.parametrize("body", [tagger, unmasked])
def test_the_host_waits_once_for_the_masks(sim, body):
    model = sim.wrap(build(body)[0], trim_padding=True)
    batches = [{name: t.to("sim:0") for name, t in batch.items()} for batch in samples()]
    for _ in range(5):
        simgpu.reset_stats()
        model.forward_backward_many(batches)
    assert sum(simgpu.stats(k).host_syncs for k in (0, 1)) == 1


def test_merged_passes_keep_to_the_memory(sim):
    net, twin, passes = build()
    model, batches = sim.wrap(net, trim_padding=True), samples((300, 290, 20, 280, 30, 295) * 2)
    for index in (0, 1):
        limit(index, 6)
    assert check(model, twin, batches)
    assert max(rows for _, rows, length in passes if length > 100) <= 2


@pretrained_models
def test_pretrained_models_on_single_sentences(sim, name, kind):
    transformers = library("transformers")
    tokenizer = pretrained(transformers.AutoTokenizer, name)
    net, twin = twins(pretrained(getattr(transformers, kind), name).eval())
    batches = [
        tokenizer(text, return_tensors="pt", return_token_type_ids=False) for text in SENTENCES[:5]
    ]
    for k, batch in enumerate(batches):
        batch["labels"] = batches[-1 - k if "t5" in name else k].input_ids
    model = sim.wrap(net, shares=(1, 1), trim_padding=True)
    assert check(model, twin, batches, lambda batch: by_tokens(batch) - ("gpt2" in name), 1e-4)
