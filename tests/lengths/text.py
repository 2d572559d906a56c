"""A small tagger, and padded batches for it."""

import pytest
import torch
import torch.nn.functional as F
from reference import Around, same, same_gradients, twins
from torch import nn

LONGEST = 96
SENTENCES = [
    "Yes.",
    "The slowest card sets the pace, and the smallest one decides how large a batch may be, which "
    "is a pity for whoever has put a new card beside an old one.",
    "Padding is not text.",
    "A short one",
    "Two thirds of a typical batch of instructions is padding, and nobody reads it.",
    "No",
]
pretrained_models = pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    ],
)


class Passes(list):
    """Each real pass on a replica leaves its device's index, its rows and its length."""

    def __deepcopy__(self, _):
        return Passes()

    def note(self, ids):
        if not torch._C._len_torch_dispatch_stack():  # only probes are watched
            self.append((ids.device.index, *ids.shape))

    def tokens(self, index=None):
        return sum(rows * length for k, rows, length in self if index in (None, k))


def hidden_states(self, ids, mask):
    self.note(ids)
    words, places, _ = self.net
    x = words(ids) + places.weight[: ids.shape[1]]
    return x + F.scaled_dot_product_attention(x, x, x, attn_mask=mask.bool()[:, None, :])


def tagger(self, input_ids, attention_mask=None, labels=None):
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    logits = self.net[2](hidden_states(self, input_ids, mask))
    return logits if labels is None else F.cross_entropy(logits.mT, labels)


def build(body=tagger, width=8):
    """The results are the module, its twin and the module's passes."""
    layers = [nn.Embedding(11, width), nn.Embedding(8 * LONGEST, width), nn.Linear(width, 11)]
    (net, twin), passes = twins(Around(body, nn.ModuleList(layers).double())), Passes()
    net.note, twin.note = lambda ids: Passes.note(passes, ids), lambda _: None
    return net, twin, passes


def padded(count=24, longest=LONGEST):
    lengths = torch.randint(3, longest // 4, (count,))
    lengths[count // 3] = longest
    mask = torch.arange(longest) < lengths[:, None]
    ids = torch.randint(11, mask.shape)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def check(model, twin, route, batch, tolerance=1e-9):
    """The module returns its own loss."""
    model.zero_grad(), twin.zero_grad()
    expected = twin(**batch)
    expected = getattr(expected, "loss", expected)
    expected.backward()
    if route == "call":
        found = model(**batch)
        (found := getattr(found, "loss", found).mean()).backward()
    else:
        found = model.forward_backward(**batch)
    same(found, expected, tolerance)
    same_gradients(model.module, twin, tolerance)
