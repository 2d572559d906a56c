"""This module stands in for a tensor that a replica stored on itself, so as to see it read."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from balancedp._torch_compat import dispatch_modes
from balancedp.batch.tree import map_tensors

_HARMLESS = frozenset({"dtype", "device", "layout", "is_cuda", "is_floating_point"})


class StoredTensor(Tensor):
    """A stored tensor gives way to `value` in any operation, after a call of `on_read`.

    Snapshots take it for no buffer, and its copies and pickles are ordinary tensors.
    """

    value: Tensor
    on_read: Callable[[], None] | None

    @classmethod
    def of(cls, value: Tensor, on_read: Callable[[], None] | None) -> "StoredTensor":
        stored: Any = value.detach()
        stored.__class__, stored.value, stored.on_read = cls, value, on_read
        return stored  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(getattr(func, "__self__", func), "__name__", "")
        quiet = name in _HARMLESS or dispatch_modes()  # a probe's warnings reach nobody

        def read(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, StoredTensor):
                return tensor
            if tensor.on_read is not None and not quiet:
                tensor.on_read()
            return tensor.value

        args, kwargs = map_tensors((args, kwargs or {}), read)
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.value.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value.detach().__reduce_ex__(protocol)
