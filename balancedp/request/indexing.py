"""This module lets a wrapper be indexed as its module can be."""

from typing import Any


class IndexesModule:
    """This base class passes `model[k]` and `len(model)` on, as for a `Sequential`."""

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[attr-defined]

    def __len__(self) -> int:
        return len(self.module)  # type: ignore[attr-defined]

    def __bool__(self) -> bool:
        return True  # or `if model:` would ask for a length
