"""This module finds the padding at the end of a batch's rows, and cuts it off.

An axis is one sequence of a sample: the one that the mask covers, or a decoder's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from balancedp.batch.roles import Kind
from balancedp.batch.split import Batch, Leaves
from balancedp.comm.copies import send
from balancedp.planning.lengths import Ints

_IGNORED = -100
_INDICES = (torch.int64, torch.int32, torch.int16)
_LABELS = ("label", "labels", "target", "targets")
_TOKENS, _PER_TOKEN = ("ids", "tokens"), ("position_ids", "token_type_ids", "segment_ids")
Follower = tuple[str, int, int]  # a tensor's name, a dimension, and the axis that it runs along


@dataclass(frozen=True)
class Padding:
    """The padding of one batch says how long each row really is, and which tensors follow that."""

    full: tuple[int, ...]  # each axis's length
    lengths: Ints  # by axis and row
    followers: frozenset[Follower]
    certain: frozenset[Follower]  # the rest may only happen to be as long
    mask: str
    ignored: int  # the loss's own index for that

    def labelled(self, batch: Batch) -> Batch:
        """In the result every token has a label, so that a loss shows a change in any of them."""
        leaves, mask = list(batch.leaves), batch.leaves[batch.names.index(self.mask)]
        for name in {name for name, _, axis in self.followers if not axis}:
            labels = leaves[k := batch.names.index(name)]
            if labels.shape == mask.shape and labels.dtype in _INDICES and labels.numel():
                dead = (labels == _IGNORED) | ((labels == self.ignored) & _is_labels(name))
                live = labels.masked_fill(dead, _IGNORED).max()
                hidden = dead & (send(mask, labels.device) != 0) & (live >= 0)
                leaves[k] = torch.where(hidden, live, labels)
        return batch.with_leaves(leaves)

    def trim(
        self, batch: Batch, leaves: Leaves, kept: Sequence[int], followers: frozenset[Follower]
    ) -> Leaves:
        """The results are views that keep this much of each axis."""
        trimmed, positions = list(leaves), {name: k for k, name in enumerate(batch.names)}
        for name, dim, axis in followers:
            trimmed[positions[name]] = trimmed[positions[name]].narrow(dim, 0, kept[axis])
        return trimmed

    def resize(
        self, batch: Batch, leaves: Leaves, lengths: Sequence[int], followers: frozenset[Follower]
    ) -> Leaves:
        """This is `trim`, but an axis may also grow, by repeating its last column."""
        resized = list(leaves)
        for name, dim, axis in followers:
            tensor = resized[k := batch.names.index(name)]
            columns = torch.arange(lengths[axis], device=tensor.device)
            resized[k] = tensor.index_select(dim, columns.clamp_(max=self.full[axis] - 1))
        return resized


class PaddingReader:
    """A reader remembers the dimensions that have had another length than their axis."""

    def __init__(self, mask: str, dim: int, ignored: int | None) -> None:
        """`ignored` is the loss's own index for that, if it has one."""
        self._mask, self._dim, self._ignored = mask, dim, _IGNORED if ignored is None else ignored
        self._apart: set[Follower] = set()

    def read(self, batches: Sequence[Batch], *, has_decoder: bool) -> list[Padding]:
        """The host waits once for all of them, unless their masks and labels are on the CPU."""
        with torch.no_grad():
            found = [self._look(batch, has_decoder) for batch in batches]
            flat = _to_host([tensor for *_, figures in found for _, tensor in figures])
        paddings, values = [], iter(flat)
        for full, followers, certain, figures in found:
            own = [(axis, next(values)) for axis, _ in figures]
            if own[0][1].any():
                raise ValueError(
                    f"trim_padding needs a mask of 1 for tokens and 0 for padding, but "
                    f"{self._mask!r} has negative values. Pass such a mask, and make an additive "
                    "one in forward."
                )
            rows = [[each for axis, each in own if axis == k] for k in range(len(full))]
            lengths = np.array([np.max(each, 0) for each in rows])
            paddings.append(Padding(full, lengths, followers, certain, self._mask, self._ignored))
        return paddings

    def fill(self, name: str, pad_token: int) -> int:
        """This is the value to pad a tensor with."""
        return self._ignored if _is_labels(name) else pad_token * name.endswith("input_ids")

    def _look(
        self, batch: Batch, has_decoder: bool
    ) -> tuple[tuple[int, ...], frozenset[Follower], frozenset[Follower], list[tuple[int, Tensor]]]:
        """The last result has the mask's faults, then lengths that each axis must at least have."""
        tensors, mask = self._tensors(batch), self.check(batch)
        rows, full = mask.shape[0], [mask.shape[1]]
        has_decoder |= any(_is_decoders(name) for name in tensors)
        figures = [(-1, (mask < 0).any().view(1).long()), (0, _ends(mask != 0))]
        followers, certain, limits, texts = set(), set(), [], 0
        for name, (tensor, row_dim, kind) in tensors.items():
            dims = [d for d in range(tensor.dim()) if d != row_dim or tensor.dim() == 1]
            if tensor.dim() == 1 and (kind is Kind.CUT or len(tensor) == rows):
                continue
            labels, whole = _is_labels(name), not tensor.is_floating_point()
            axis = int(_is_decoders(name) or (has_decoder and labels))
            if labels and whole and tensor.dim() == 2 and tensor.shape[dims[0]] != full[0]:
                self._apart.add((name, dims[0], 0))
            axis |= labels and whole and tensor.dim() == 2 and (name, dims[0], 0) in self._apart
            if axis == len(full):
                full.append(tensor.shape[dims[0]])
            self._apart.update((name, d, axis) for d in dims if tensor.shape[d] != full[axis])
            own = [(name, d, axis) for d in dims if (name, d, axis) not in self._apart]
            followers.update(own)
            certain.update(own[: whole or name.endswith(("embeds", "mask"))])
            is_mask = name.endswith("mask") and tensor.dim() == 2
            by_rows = own and own[0][1] == dims[0] and tensor.shape[row_dim] == rows > 0
            if by_rows and (whole or is_mask) and name != self._mask:
                by_row = tensor.movedim((row_dim, dims[0]), (0, 1)).reshape(rows, full[axis], -1)
                is_text = name.endswith(_TOKENS) and not (axis or name.endswith(_PER_TOKEN))
                second, texts = is_text and texts > 0, texts + is_text
                if (live := self._live(name, by_row, is_mask=is_mask, second=second)) is not None:
                    figures.append((axis, _ends(live)))
                    limits += [axis] * (labels or is_mask)
        if len(full) > 1 and 1 not in limits:  # nothing says where the decoder's rows end
            figures.append((1, torch.full((rows,), full[1], device="cpu")))
        return tuple(full), frozenset(followers), frozenset(certain), figures

    def _live(self, name: str, values: Tensor, *, is_mask: bool, second: bool) -> Tensor | None:
        """A column is no padding if it has a label, or if another mask or a `second` text uses it.

        Labels go by their name, or by their -100.
        """
        if is_mask:
            return (values != 0).any(2)
        if values.dtype not in _INDICES:
            return None
        if _is_labels(name):
            return ((values != _IGNORED) & (values != self._ignored)).any(2)
        if second:
            # Rows end in the padding's id. Where none is padded, the last token only looks like it.
            differs = (values != values[:, -1:].sort(0).values[len(values) // 2]).any(2)
            return differs | differs.roll(1, 1)
        ignored = values == _IGNORED
        return ~ignored.all(2) & ignored.any()

    def _tensors(self, batch: Batch) -> dict[str, tuple[Tensor, int, Kind]]:
        """Each comes with the dimension of its rows."""
        return {
            name: (leaf, role.dim if role.kind is Kind.CUT else self._dim % leaf.dim(), role.kind)
            for name, leaf, role in zip(batch.names, batch.leaves, batch.layout.roles, strict=True)
            if type(leaf) is Tensor and leaf.dim() and leaf.layout is torch.strided
        }

    def check(self, batch: Batch) -> Tensor:
        """This refuses a missing or misshapen mask. The result is the mask, with its rows first."""
        tensors = self._tensors(batch)
        if self._mask not in tensors:
            raise ValueError(
                f"trim_padding needs the mask {self._mask!r}, but this call's tensors are "
                f"{list(tensors)}. Pass it, give trim_padding the name of yours, or drop "
                "trim_padding if the rows are packed."
            )
        mask, row_dim, _ = tensors[self._mask]
        layout = batch.layout
        rows = layout.size if batch.divisible and not layout.doubt else mask.shape[row_dim]
        if mask.dim() != 2 or mask.shape[row_dim] != rows or mask.is_complex():
            raise ValueError(
                f"trim_padding needs a mask with a row for each sample and a column for each "
                f"token, but {self._mask!r} has shape {tuple(mask.shape)} in a batch of {rows}. "
                "Pass such a mask, or drop trim_padding."
            )
        width = mask.shape[1 - row_dim]
        ids = [
            (n, t) for n, (t, _, _) in tensors.items() if n.endswith("input_ids") and t.dim() == 2
        ]
        for name, tensor in ids:
            beside = name.removesuffix("input_ids") == self._mask.removesuffix("attention_mask")
            if beside and tensor.shape[1 - row_dim] > width:
                raise ValueError(
                    f"trim_padding needs a mask with a column for each token, but {self._mask!r} "
                    f"has shape {tuple(mask.shape)} and {name!r} has {tuple(tensor.shape)}. Pad "
                    "both to the same length."
                )
        return mask.movedim(row_dim, 0)


def _is_labels(name: str) -> bool:
    return name.endswith(_LABELS) or name.startswith("target.")


def _is_decoders(name: str) -> bool:
    return name.rpartition(".")[2].startswith("decoder_")


def _ends(live: Tensor) -> Tensor:
    """Each row ends after its last live column, so padding on the left stays."""
    columns = torch.arange(1, live.shape[1] + 1, device=live.device)
    return (
        (live * columns).amax(1) if live.shape[1] else live.new_zeros(len(live), dtype=torch.long)
    )


def _to_host(tensors: Sequence[Tensor]) -> list[Ints]:
    remote = [tensor for tensor in tensors if not tensor.is_cpu]
    if remote:
        joined = torch.cat([send(tensor, remote[0].device) for tensor in remote]).cpu()
        arrived = iter(joined.split([len(tensor) for tensor in remote]))
    return [(tensor if tensor.is_cpu else next(arrived)).numpy() for tensor in tensors]
