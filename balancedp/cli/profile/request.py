"""This module reads what was asked for, and checks it as far as it can without torch."""

import argparse
import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from balancedp.cli.endings import CommandError

Shape = tuple[int, ...]

# Each built-in model, with the shape of its usual sample.
BUILT_IN: dict[str, Shape] = {
    "mlp": (1024,),
    "resnet18": (3, 224, 224),
    "resnet50": (3, 224, 224),
    "transformer": (256,),
}
USUAL_SHARD, USUAL_STEPS = 32, 5
HUB_SHARD, USUAL_TOKENS = 8, 512  # for a Hugging Face model; the first is Trainer's default
FOUR_BIT = "nf4"
MODEL_FORMS = (
    f"Give a built-in model ({', '.join(BUILT_IN)}), a Hugging Face name or folder, "
    "package.module:callable or file.py:callable."
)

_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}
_DTYPES = {"fp32": "float32", **_PRECISIONS, FOUR_BIT: FOUR_BIT}
_HUB_NAME = r"(\w[\w.-]*/)?\w[\w.-]*"
_FORMATS = (".png", ".svg", ".pdf")
_COUNT = r"0*[1-9][0-9]{0,29}"
_TIMES = r"\s*[,x*\N{MULTIPLICATION SIGN}]\s*|\s+"


@dataclass(frozen=True)
class ProfileRequest:
    """A request holds the checked options of one `balancedp profile` command."""

    model: str
    input_shape: Shape | None = None
    batch_size: int | None = None
    devices: tuple[int | str, ...] | None = None
    amp: str | None = None  # the name of a torch dtype
    steps: int = USUAL_STEPS
    plot: Path | None = None
    pool_memory: bool = False
    fit_only: bool = False
    # These describe a Hugging Face model.
    seq_len: int | None = None
    dtype: str | None = None  # the name of a torch dtype, or FOUR_BIT
    lora: int | None = None  # its rank
    checkpointing: bool = False

    @property
    def is_hugging_face(self) -> bool:
        return self.model not in BUILT_IN and not _is_callable(self.model)

    @classmethod
    def read(cls, given: argparse.Namespace) -> Self:
        request = cls(
            model=_model(given.model),
            input_shape=None if given.input_shape is None else read_shape(given.input_shape),
            batch_size=_count("--batch-size", given.batch_size),
            devices=None if given.devices is None else read_devices(given.devices),
            amp=None if given.amp is None else _choice("--amp", given.amp, _PRECISIONS),
            steps=_count("--steps", given.steps) or USUAL_STEPS,
            plot=None if given.plot is None else _plot(given.plot),
            pool_memory=given.pool_memory,
            fit_only=given.fit_only,
            seq_len=_count("--seq-len", given.seq_len),
            dtype=None if given.dtype is None else _choice("--dtype", given.dtype, _DTYPES),
            lora=_count("--lora", given.lora),
            checkpointing=given.checkpointing,
        )
        for name in ("seq_len", "dtype", "lora", "checkpointing"):
            if getattr(request, name) and not request.is_hugging_face:
                raise CommandError(
                    f"--{name.replace('_', '-')} describes a Hugging Face model, but MODEL is "
                    f"{request.model!r}. Leave it out."
                )
        if request.fit_only and request.plot is not None:
            raise CommandError("--fit-only measures nothing for --plot to draw. Leave one out.")
        return request


def read_shape(text: str) -> Shape:
    sizes = re.split(_TIMES, _unbracketed(text.lower().strip().removeprefix("torch.size")))
    if not all(re.fullmatch(_COUNT, size) for size in sizes):
        raise CommandError(
            f"--input-shape is {text!r}. Give the sizes of one sample, each a whole number above "
            "0, as in 3,224,224."
        )
    return tuple(map(int, sizes))


def read_devices(text: str) -> tuple[int | str, ...]:
    names = [name.strip("'\"") for name in re.split(r"\s*,\s*|\s+", _unbracketed(text.lower()))]
    if not all(names):
        raise CommandError(f"--devices is {text!r}. Give a list such as 0,1 or cpu,cpu.")
    return tuple(int(name) if re.fullmatch(r"-?[0-9]{1,9}", name) else name for name in names)


def _unbracketed(text: str) -> str:
    text = text.strip()
    while text[:1] + text[-1:] in ("()", "[]"):
        text = text[1:-1].strip()
    return text.removesuffix(",").strip()


def _is_callable(text: str) -> bool:
    source, _, name = text.rpartition(":")
    named = bool(source) and all(map(str.isidentifier, name.split(".")))
    return named and not os.path.isdir(os.path.expanduser(text))


def _model(text: str) -> str:
    if text in BUILT_IN or _is_callable(text):
        return text
    path = os.path.expanduser(text)
    if os.path.isdir(path):
        if not os.path.isfile(os.path.join(path, "config.json")):
            raise CommandError(
                f"MODEL is the folder {text!r}, which has no config.json. Give one that a whole "
                "model's save_pretrained wrote."
            )
    elif os.path.exists(path) or text.endswith(".py") or not re.fullmatch(_HUB_NAME, text):
        raise CommandError(f"MODEL is {text!r}, which is no folder and no name. {MODEL_FORMS}")
    return text


def _count(option: str, text: str | None) -> int | None:
    if text is not None and not re.fullmatch(_COUNT, text.strip()):
        raise CommandError(f"{option} is {text!r}. Give a whole number above 0.")
    return None if text is None else int(text)


def _choice(option: str, text: str, names: dict[str, str]) -> str:
    name = names.get(text.lower(), text.lower())
    if name not in names.values():
        raise CommandError(f"{option} is {text!r}. Give {' or '.join(names)}.")
    return name


def _plot(text: str) -> Path:
    """This finds out now, and not after the measuring, whether the plot can be written."""
    # The user's code may change the working directory.
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if path.suffix.lower() not in _FORMATS:
        raise CommandError(f"--plot is {text!r}. End its name in one of {', '.join(_FORMATS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--plot needs matplotlib. Install it: pip install 'balancedp[plot]'")
    try:
        existed = os.path.lexists(path)
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise unwritable(path, error) from None
    return path


def unwritable(path: Path, error: OSError) -> CommandError:
    return CommandError(
        f"--plot cannot write {str(path)!r}: {error.strerror or error}. Choose another path."
    )
