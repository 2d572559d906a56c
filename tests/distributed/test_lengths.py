"""Windows, trimming and lengths on ranks, against the bare module with the whole batch."""

import contextlib
import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Around, both_routes, mlp, rand, same, same_gradients
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from balancedp.distributed import group_state
from balancedp.distributed.by_length import Layout, cost_of, deal
from balancedp.distributed.shares import RankShares
from balancedp.planning.plan import Granularity

from .checks import count_all_reduces, everyones, mine, padded_labels, token_loss, wrapped
from .ranks import on_ranks


class Text(nn.Module):
    """It notes the tokens that it computes in real passes."""

    computed = 0

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 6).double(), nn.Linear(6, 9).double()

    def forward(self, input_ids, labels, attention_mask=None, cu_seq_lens_q=None):
        if not torch._C._len_torch_dispatch_stack():  # only probes are watched
            Text.computed += input_ids.numel()
        return {"loss": token_loss(self.head(self.embedding(input_ids).tanh()), labels)}


def texts(count, longest=200):
    return [torch.randint(9, (int(n),)) for n in 2 + longest * torch.rand(count) ** 3]


def padded(rows):
    labels = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels, "attention_mask": labels >= 0}


def packed(rows):
    row = torch.cat(rows)[None]
    return {"input_ids": row, "labels": row}


def with_offsets(rows):
    ends = torch.tensor([0, *map(len, rows)]).cumsum(0).int()
    return {**packed(rows), "cu_seq_lens_q": ends}


def check(model, twin, loss, rows):
    expected = twin(**padded(rows))["loss"]
    expected.backward()
    if loss is not None:
        same(loss, expected)
    same_gradients(model.module, twin)
    model.zero_grad(), twin.zero_grad()


@pytest.mark.parametrize("counts", [(3, 1), (0, 2), (4, 0)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "tokens"])
@on_ranks(2)
def test_a_window_of_any_length_has_one_all_reduce(rank, counts, reduction):
    loss_fn = token_loss if reduction == "tokens" else nn.MSELoss(reduction=reduction)
    model, twin = wrapped(mlp(), loss_fn=loss_fn)
    buckets, sizes = count_all_reduces(model), [2, 5, 1, 3][: sum(counts)]
    x = rand(sum(sizes), 7, 6)
    y = padded_labels(len(x), 7) if reduction == "tokens" else rand(len(x), 7, 5)
    batches = list(zip(x.split(sizes), y.split(sizes), strict=True))
    own = batches[counts[0] :] if rank else batches[: counts[0]]
    for context in (model.no_sync, contextlib.nullcontext) * 2:
        with context():
            loss = model.forward_backward_many(iter(own), loss_scale=0.5)
        expected = loss_fn(twin(x), y)
        (expected / 2).backward()
        same(loss, expected)
    same_gradients(model.module, twin)
    assert buckets == [0, 0]


@pytest.mark.parametrize("pieces", [1, 3])
@on_ranks(2)
def test_large_gradients_that_share_memory_are_added_and_scaled_once(rank, pieces):
    def body(self, x):
        first, second, third = self.net
        return (x * third + (first[None] + second[None])).sin().mean()

    model, twin = wrapped(Around(body, nn.ParameterList(rand(2**18) for _ in range(3))))
    x = rand(3 * pieces, 2**18)
    own = x[pieces:].split(2) if rank else x[:pieces].split(1)
    model.forward_backward_many([(each,) for each in own], loss_scale=0.5)
    (twin(x) / 2).backward()
    same_gradients(model.module, twin)


@on_ranks(2)
def test_a_window_without_labels_counts_for_nothing():
    def guarded(output, target):
        return F.cross_entropy(output, target, reduction=kind) if target.max() >= 0 else 0 * zero

    x, zero = rand(7, 6), torch.zeros(()).double()
    y = torch.randint(5, (7,)).masked_fill(torch.arange(7) < 3, -100)
    for kind in ("mean", "sum"):
        model, twin = wrapped(mlp(), loss_fn=guarded)
        loss = model.forward_backward_many([(mine(x, (3, 4)), mine(y, (3, 4)))])
        expected = F.cross_entropy(twin(x), y, reduction=kind)
        expected.backward()
        same(loss, expected)
        same_gradients(model.module, twin)


@on_ranks(2)
def test_terms_that_count_the_ranks_differently_warn():
    model, _ = wrapped(mlp(), loss_fn=lambda o, t: token_loss(o, t) + o.square().mean())
    with pytest.warns(UserWarning, match="count the batches differently"):
        model.forward_backward_many([(mine(rand(13, 7, 6)), mine(padded_labels(13, 7)))])


@pytest.mark.parametrize("fault", ["forward", "backward", "malformed", "empty"])
@on_ranks(2)
def test_a_failed_window_leaves_the_gradients(rank, fault):
    def loss_fn(output, target):
        if len(target) == 3 and fault == "backward":
            output.register_hook(lambda _: 1 / 0)
        return F.mse_loss(output, target) / (len(target) != 3 or fault != "forward" or 1 / 0)

    net = mlp()
    net.register_buffer("broadcast", torch.zeros(1))
    model, twin = wrapped(net, loss_fn=loss_fn)
    good = [(rand(2, 6), rand(2, 5))]
    bad = [] if fault == "empty" else good * 2
    if rank and bad:
        bad.insert(1, rand(3, 6) if fault == "malformed" else (rand(3, 6), rand(3, 5)))
    text = {"malformed": r"batches\[1\] is a Tensor", "empty": "empty on every rank"}
    for _ in range(2):
        model.forward_backward_many(good)
        loss_fn(twin(good[0][0]), good[0][1]).backward()
        with pytest.raises(Exception, match=text.get(fault, "division by zero")):
            model.forward_backward_many(bad)
        same_gradients(model.module, twin)


@pytest.mark.parametrize("form", ["samples", "loader's batches", "packed", "offsets"])
@pytest.mark.parametrize("ahead", [False, True])
@on_ranks(2)
def test_an_epoch_with_a_stand_in_counts_each_sample_once(form, ahead):
    data, (model, twin) = texts(13, 30), wrapped(Text(), shares=[3, 1])
    sampler = model.batch_sampler(data, 6, shuffle=False, lengths=map(len, data))
    collate = {"samples": lambda rows: [packed([row]) for row in rows], "packed": packed}
    collate |= {"loader's batches": padded, "offsets": with_offsets}
    loader = DataLoader(data, batch_sampler=sampler, collate_fn=collate[form])
    if form == "loader's batches":
        check(model, twin, model.forward_backward_many(loader), data)
        return
    if ahead:  # as accelerate reads
        loader = (batch for batch, _ in itertools.pairwise(itertools.chain(loader, [None])))
    for k, batch in enumerate(loader):
        many = form == "samples"
        loss = model.forward_backward_many(batch) if many else model.forward_backward(**batch)
        check(model, twin, loss, data[6 * k : 6 * k + 6])


@both_routes
@on_ranks(2)
def test_a_rank_trims_its_shard(rank, route):
    options = {"trim_padding": True, "max_micro_batch": 4, "shares": [1, 1]}  # so no timing counts
    data, (model, twin) = texts(97), wrapped(Text(), **options)
    sampler, computed = model.batch_sampler(data, 24, shuffle=False), []
    for k, batch in enumerate(DataLoader(data, batch_sampler=sampler, collate_fn=padded)):
        Text.computed, rows = 0, data[24 * k : 24 * k + 24]
        loss = model(**batch)["loss"] if route == "call" else model.forward_backward(**batch)
        computed.append(Text.computed / batch["input_ids"].numel())
        if route == "call":  # its value is the rank's own
            loss.backward()
        check(model, twin, None if route == "call" else loss, rows)
    assert max(computed[:-1]) < 0.8, computed  # the last batch has one sample
    rows = data[:5]
    batch = {key: value[: 5 * (1 - rank)] for key, value in padded(rows).items()}
    check(model, twin, model.forward_backward(**batch), rows)


@on_ranks(2)
def test_ranks_with_trimmed_pieces_meet_only_after_their_backward_passes(rank):
    net, events = Text(), []

    def watch(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda _: events.append("backward"))

    def exchange(*args, **kwargs):
        events.append("exchange")
        return real(*args, **kwargs)

    data, (model, twin) = texts(24), wrapped(net, trim_padding=True, max_micro_batch=(4, None))
    net.head.register_forward_hook(watch)
    real = group_state.RankGroupState.exchange
    batch = padded(data[20:]) if rank else padded(data[:20])
    with mock.patch.object(group_state.RankGroupState, "exchange", exchange):
        for _ in range(3):
            events.clear()
            check(model, twin, model.forward_backward(**batch), data)
    assert events[-2:] == ["backward", "exchange"], events


@pytest.mark.parametrize("form", ["padded", "packed", "offsets", "samples"])
@pytest.mark.parametrize("known", [False, True])
@on_ranks(2)
def test_tokens_follow_the_ranks_speeds(rank, form, known):
    data, (model, _) = texts(32 * 14, 40), wrapped(Text(), trim_padding=form == "padded")
    sampler = model.batch_sampler(data, 32, lengths=list(map(len, data)) if known else None)
    collate = {"padded": padded, "packed": packed, "offsets": with_offsets}
    tokens, measured = [], group_state.RankGroupState._last_timing

    def timing(state):
        """The second rank takes three times as long for a token."""
        known, work = measured(state)
        return known and (known[0], tokens[-2] * (1 + 2 * rank), known[2]), work

    with mock.patch.object(group_state.RankGroupState, "_last_timing", timing):
        for shard in sampler:
            rows = [data[k] for k in shard]
            tokens.append(sum(map(len, rows)))
            if form == "samples":
                model.forward_backward_many(packed([row]) for row in rows)
            else:
                model.forward_backward(**collate[form](rows))
    late = np.array(everyones(tokens))[:, 6:]
    if known:
        assert np.abs(late[0] / late.sum(0) - 0.75).max() < 0.04
    else:  # the sampler can only count
        assert everyones(len(rows)) == [24, 8]


@on_ranks(2)
def test_lengths_change_neither_the_global_batches_nor_the_state(rank):
    model, lengths = wrapped(mlp(), shares=[3, 1])[0], torch.randint(300, (41,))
    plain, dealt = (model.batch_sampler(range(41), 8, lengths=each) for each in (None, lengths))
    shards = list(dealt)
    wholes = [
        [sorted(a + b) for a, b in zip(*everyones(s), strict=True)] for s in (shards, [*plain])
    ]
    assert wholes[0] == wholes[1] and shards != list(plain)
    assert len(list(itertools.islice(plain, 2))) == 2
    dealt.load_state_dict(plain.state_dict())
    assert list(dealt) == shards[2:]
    for bad, error, text in (
        (lengths[:5], ValueError, "5 entries for 41 samples"),
        (7, TypeError, "list of numbers, got 7"),
        (["a"] * 41, TypeError, "list of numbers"),
        ([[1], [1, 2]], TypeError, "list of numbers"),
        ([1] * 40 + [-2], ValueError, r"lengths\[40\] is -2"),
        ([float("nan")] * 41, ValueError, r"lengths\[0\] is nan"),
        ([rank + 1] * 41, ValueError, "disagree on the checksum of lengths"),
    ):
        with pytest.raises(error, match=text):
            model.batch_sampler(range(41), 8, lengths=bad)


@pytest.mark.parametrize("inside", [False, True])
@on_ranks(2)
def test_a_packed_row_counts_by_its_tokens_in_any_mean(inside):
    net = Around(lambda m, x, target: F.mse_loss(m.net(x), target)) if inside else mlp()
    model, twin = wrapped(net, loss_fn=None if inside else F.mse_loss, shares=[3, 1])
    x, y = rand(16, 6), rand(16, 5)
    for k, shard in enumerate(model.batch_sampler(x, 8, shuffle=False)):
        loss = model.forward_backward(x[None, shard], target=y[None, shard])
        rows = slice(8 * k, 8 * k + 8)
        expected = twin(x[rows], y[rows]) if inside else F.mse_loss(twin(x[rows]), y[rows])
        expected.backward()
        same(loss, expected)
        same_gradients(net, twin)


@on_ranks(2)
def test_a_packed_row_whose_loss_is_unseen_warns(rank):
    model = wrapped(mlp())[0]
    with pytest.warns(UserWarning, match="one packed row"):
        model(rand(1, len(next(iter(sampler := model.batch_sampler(range(8), 8)))) + rank, 6))
    assert len(sampler) == 1


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.integers(0, 500), min_size=1, max_size=12).map(np.array),
    st.lists(st.sampled_from([1.0, 1.5, 4.0]), min_size=1, max_size=3),
    st.sampled_from(Layout),
    st.sampled_from([Granularity(), Granularity(2), Granularity(1, 2)]),
)
def test_a_deal_is_a_partition_and_as_good_as_any_runs(lengths, shares, layout, granularity):
    parts, count = deal(lengths, shares, layout, granularity), len(lengths)
    if parts is None:
        assert count < granularity.least * len(shares)
        return
    assert sorted(itertools.chain(*parts)) == list(range(count))
    assert min(map(len, parts)) >= granularity.least
    assert not any(len(part) % granularity.step for part in parts[:-1])

    def time(parts):
        return max(cost_of(lengths[p], layout) / s for p, s in zip(parts, shares, strict=True))

    if granularity.least == 1:
        cuts = itertools.combinations(range(1, count), len(shares) - 1)
        best = min(time(np.split(np.argsort(-lengths), cut)) for cut in cuts)
        assert time(parts) <= best * 1.002


def test_shares_by_tokens_hold_still_in_noise_and_follow_a_new_speed():
    draw, shares, found = np.random.default_rng(0), RankShares(0, 2, None, Granularity()), []
    for slowdown in [1] * 100 + [3] * 6:
        shares.observe_tokens([1000, 1000], draw.normal(1, 0.05, 2) * [1, slowdown])
        shares.shares = shares.proposal or shares.shares
        found.append(shares.shares[0] / sum(shares.shares))
    assert found[45:100] == pytest.approx([0.5] * 55, abs=0.008)
    assert found[-1] == pytest.approx(0.75, abs=0.02)
