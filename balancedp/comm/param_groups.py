"""This module divides the parameters into groups, in order of first use."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from balancedp.comm.buckets import ALIGNMENT, BUCKET_BYTES, Bucket, Form, lay_out
from balancedp.comm.gradients import GRADIENT_ALIGNMENT
from balancedp.comm.tensor_list import TensorList

_MOST_BYTES = 32 << 20  # of a group on the link, unless one tensor is larger
_FIRST_PART, _USUAL_PART = 64, 8  # of all the bytes; a step waits for the first group, both ways
_ALONE_BYTES = 16 << 20  # for a tensor that is packed as it leaves, or has to be cast anyway


@dataclass(frozen=True)
class Wire:
    """A wire says how one step's parameters travel. They go by their positions."""

    least_bytes: int  # in a group
    order: tuple[int, ...] = ()  # the others come last
    dtype: torch.dtype = torch.float32
    narrow: frozenset[int] = frozenset()  # these travel as `dtype`
    by_rows: frozenset[int] = frozenset()  # these embeddings send the rows that a shard looks up
    cached: frozenset[int] = frozenset()  # these stay on the devices
    fetched: frozenset[int] = frozenset()  # and these with their owners

    def saved_bytes(self, params: TensorList) -> int:
        """These are the bytes of one pass's gradients that need not travel."""
        lazy = (k for k in self.narrow | self.by_rows if params.requires_grad[k])
        return sum(params[k].nbytes // (2 if k in self.narrow else 1) for k in lazy)


@dataclass(frozen=True)
class ParamGroup:
    """A group's values travel together from their owner, and its gradients are summed there."""

    owner: torch.device
    members: Sequence[int]  # positions
    weights: Sequence[Bucket]
    gradients: Sequence[Bucket]


def group_params(params: TensorList, wire: Wire) -> Sequence[ParamGroup]:
    return params.kept(wire, partial(_group, params, wire))


def bucket_bytes(bucket: Bucket) -> int:
    count: int = bucket.length if bucket.slots else bucket.alone[0].numel()
    return count * bucket.dtype.itemsize


def _group(params: TensorList, wire: Wire) -> list[ParamGroup]:
    used, forms = set(wire.order), params.forms
    groups, lazy, absent = [], wire.narrow | wire.by_rows, wire.cached | wire.fetched
    wide = [k for k in wire.order if k not in lazy and k not in absent]
    # Beside casts, the biases and norms are so small that they all go first, in one bucket.
    small = set(wide if _bytes(wide, forms) * _FIRST_PART < _bytes(wire.narrow, forms) else ())
    in_order = sorted(wire.order, key=lambda k: k not in small)
    # An unused parameter would keep its group's gradients from leaving.
    unused = sorted(set(range(len(params))) - used, key=lambda k: (str(forms[k][2]), k))
    for order in (in_order, unused):
        for members in _runs([k for k in order if k not in absent], forms, wire, small):
            narrow = [k for k in members if k in wire.narrow]
            wide = [k for k in members if k not in lazy]
            weights = _buckets(wide, forms) + _buckets(narrow, forms, wire.dtype)
            gradients = _gradients(members[::-1], params, wire)
            groups.append(ParamGroup(forms[members[0]][2], members, weights, gradients))
    return groups


def _bytes(members: Iterable[int], forms: Sequence[Form]) -> int:
    return sum(forms[k][0].numel() * forms[k][1].itemsize for k in members)


def _runs(
    order: Sequence[int], forms: Sequence[Form], wire: Wire, small: set[int]
) -> Iterator[list[int]]:
    """The runs double in size, so that the first arrives soon and there are few of them."""
    sizes = {k: (k not in small) * _bytes([k], forms) // (1 + (k in wire.narrow)) for k in order}
    total = sum(sizes.values())
    limit, most = (
        min(_MOST_BYTES, max(wire.least_bytes, total // part))
        for part in (_FIRST_PART, _USUAL_PART)
    )
    run, size = list[int](), 0
    for k in order:
        if run and (size >= limit or sizes[k] > most or forms[k][2] != forms[run[0]][2]):
            yield run
            run, size, limit = [], 0, min(most, 2 * limit)
        run.append(k)
        size += sizes[k]
    if run:
        yield run


def _buckets(
    members: Sequence[int], forms: Sequence[Form], dtype: torch.dtype | None = None
) -> list[Bucket]:
    chosen = tuple((forms[k][0], dtype or forms[k][1], *forms[k][2:]) for k in members)
    found = (
        lay_out(chosen, _MOST_BYTES, ALIGNMENT, _ALONE_BYTES)
        if dtype
        else lay_out(chosen, BUCKET_BYTES, ALIGNMENT)
    )
    return [replace(each, members=[members[k] for k in each.members]) for each in found]


def _gradients(members: Sequence[int], params: TensorList, wire: Wire) -> list[Bucket]:
    """Those that may be narrow have buckets of their own, and an embedding goes alone."""
    forms, found = params.forms, list[Bucket]()
    members = [k for k in members if params.requires_grad[k] and forms[k][3] is not None]
    kinds: dict[tuple[bool, bool], list[int]] = {}
    for k in members:
        kinds.setdefault((k in wire.by_rows, k in wire.narrow), []).append(k)
    for (by_rows, narrow), own in kinds.items():
        alone, most = 0 if by_rows else _ALONE_BYTES, _MOST_BYTES * (1 + narrow)
        for each in lay_out(tuple(forms[k] for k in own), most, GRADIENT_ALIGNMENT, alone):
            if each.slots or each.alone[1] is not None:
                found.append(replace(each, members=[own[k] for k in each.members]))
    return sorted(found, key=lambda each: members.index(each.members[-1]))
