"""This module watches how a pass reads its parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import (
    CAST,
    DispatchMode,
    in_compiled_function,
    leaf_of,
    schema_of,
    storage_id,
)
from balancedp.batch.graph import nodes_behind
from balancedp.batch.split import Leaves
from balancedp.batch.tree import tensors_in
from balancedp.comm.param_uses import ParamUses
from balancedp.hardware.devices import CPU
from balancedp.hardware.events import current_stream


class UseTracker(DispatchMode):
    """A tracker notes the order in which parameters are read, and which are cast or looked up."""

    supports_higher_order_operators = True

    def __init__(
        self, uses: ParamUses, params: Sequence[Tensor], leaves: Leaves, device: torch.device
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._uses, self._device = uses, device
        self._stream = None if device == CPU else current_stream(device)
        self._exact = {id(param): k for k, param in enumerate(params)}
        self._sharing: dict[int, list[int]] = {}
        for k, param in enumerate(params):
            self._sharing.setdefault(storage_id(param), []).append(k)
        self._sharing.pop(0, None)
        self._leaves = {
            storage_id(leaf): (k, leaf)
            for k, leaf in enumerate(leaves)
            if type(leaf) is Tensor and leaf.dtype in (torch.int32, torch.int64)
        }

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._leaves and (schema := schema_of(func)) is not None and schema.is_mutable:
            for tensor in tensors_in([args[:1], kwargs.get("out")]):
                self._leaves.pop(storage_id(tensor), None)
        if func is not torch.ops.aten.detach.default:
            for tensor in tensors_in([args, kwargs]):
                if sharing := self._sharing.get(storage_id(tensor)):
                    exact = self._exact.get(id(tensor))
                    for position in sharing if exact is None else [exact]:
                        self._note(position, func if exact is not None else None, args, kwargs)
        return func(*args, **kwargs)

    def note_graph(self, roots: Sequence[Tensor]) -> None:
        """A custom function may hand its inputs to a kernel, which nothing would show."""
        for node in nodes_behind(roots):
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                leaves = (leaf_of(source) for source, _ in node.next_functions)
                self._uses.whole.update(self._exact[id(t)] for t in leaves if id(t) in self._exact)

    def _note(self, position: int, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        uses = self._uses
        elsewhere = self._stream is not None and current_stream(self._device) != self._stream
        uses.hidden |= elsewhere or in_compiled_function()
        if func is CAST and kwargs.get("dtype") in (torch.float16, torch.bfloat16):
            if position in uses.lookups and position not in (*uses.casts, *uses.whole):
                uses.order.pop(position)  # its rows travel first, and its cast only for this use
            if uses.casts.setdefault(position, kwargs["dtype"]) != kwargs["dtype"]:
                uses.whole.add(position)
        else:
            leaf = self._leaf_of(args[1]) if func is torch.ops.aten.embedding.default else None
            if leaf is None or uses.lookups.setdefault(position, leaf) != leaf:
                uses.whole.add(position)
        uses.order.setdefault(position)

    def _leaf_of(self, indices: Tensor) -> int | None:
        """The result is the position of the argument that `indices` show, if it is unchanged."""
        return self._leaves.get(storage_id(indices), (None,))[0]
