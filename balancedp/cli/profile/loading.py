"""This module finds the user's callable, calls it, and checks what it returns."""

import contextlib
import importlib
import importlib.util
import operator
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from balancedp.cli.endings import CommandError
from balancedp.cli.profile.failures import explained


@dataclass(frozen=True)
class Loaded:
    """This record holds the module to profile, and its example batch and loss if it has them."""

    module: nn.Module
    batch: Any = None
    loss_fn: Callable[..., Any] | None = None
    # These are for a module on the meta device.
    parameters: int | None = None  # before any were packed
    details: str | None = None
    allocate: Callable[..., None] | None = None  # takes each parameter's device, and the first


@contextlib.contextmanager
def load(model: str) -> Iterator[Loaded]:
    """The user's code sees the path and the arguments that it would see as a script."""
    source, _, name = model.rpartition(":")
    is_file = source.endswith(".py") or "/" in source or os.sep in source
    path = Path(os.path.abspath(os.path.expanduser(source)))
    before = sys.path, sys.argv
    sys.path, sys.argv = [str(path.parent if is_file else Path.cwd()), *sys.path], [source]
    try:
        with explained(f"importing {source!r}"):
            namespace = _import_file(path) if is_file else importlib.import_module(source)
            build = _find(namespace, source, name)
        with explained(f"calling {name}()"):
            made = build if isinstance(build, nn.Module) else build()
        yield _checked(made, name)
    finally:
        sys.path, sys.argv = before


def _import_file(path: Path) -> ModuleType:
    # A file called random.py must not replace the module of that name.
    name = path.stem if path.stem not in sys.modules else f"_profiled_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise CommandError(f"MODEL names {str(path)!r}, which is no Python file. Check the path.")
    namespace = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(namespace)
    return namespace


def _find(namespace: ModuleType, source: str, name: str) -> Any:
    try:
        found = operator.attrgetter(name)(namespace)
    except AttributeError:
        own = [
            key
            for key, value in vars(namespace).items()
            if callable(value) and getattr(value, "__module__", None) == namespace.__name__
        ]
        choices = f"It defines {', '.join(own[:12])}." if own else "Check the name."
        raise CommandError(f"{source!r} has no {name!r}. {choices}") from None
    if not callable(found):
        raise CommandError(
            f"{name!r} in {source!r} is of type {type(found).__name__}. Name a function or a "
            "class that builds the model."
        )
    return found


def _checked(made: Any, name: str) -> Loaded:
    parts = list(made) if isinstance(made, tuple | list) else [made]
    if 1 <= len(parts) <= 3 and isinstance(parts[0], nn.Module):
        module, (batch, loss_fn) = parts[0], [*parts, None, None][1:3]
        is_loss = loss_fn is None or (callable(loss_fn) and not isinstance(loss_fn, type))
        if is_loss and not callable(batch):
            bare = module.module if isinstance(module, nn.DataParallel) else module
            return Loaded(bare, batch, loss_fn)
    kinds = ", ".join(type(part).__name__ for part in parts[:6])
    raise CommandError(
        f"{name}() returned ({kinds}). Return an nn.Module, (module, batch) or (module, batch, "
        "loss function)."
    )
