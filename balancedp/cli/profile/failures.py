"""This module turns whatever the user's code raises into one line."""

import contextlib
import os
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from balancedp.cli.endings import CommandError

_LONGEST = 600  # characters of the error's own message
_NOT_THE_USERS = (
    "<",
    f"{Path(__file__).parents[2]}{os.sep}",
    f"{Path(torch.__file__).parent}{os.sep}",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
)


@contextlib.contextmanager
def explained(doing: str, advice: str = "") -> Iterator[None]:
    """`doing` completes "... failed"."""
    try:
        yield
    except CommandError:
        raise
    except (Exception, SystemExit) as error:  # a script may exit as it is imported
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        text = " ".join(str(error).split()).rstrip(".")
        text = text if len(text) <= _LONGEST else f"{text[:_LONGEST]}.."
        cause = f"{type(error).__name__}: {text}".removesuffix(": ")
        raise CommandError(f"{doing} failed{where}: {cause}. {advice}".rstrip()) from None
