"""This module notices when accelerate's stock `prepare` is given a wrapper or its sampler.

It has no hook for that, so only the stack can tell, when it reads one of their attributes.
"""

import inspect
import itertools
import traceback
import warnings
from typing import Any

_DEEPEST = 12  # frames between a script and the attribute
_FIX = "Use balancedp.integrations.accelerate.BalancedAccelerator, and give its prepare"


def warn_if_prepared(wrapper: object, attribute: str) -> None:
    """A wrapper calls this for an attribute that it lacks."""
    found = _call_of("prepare_model") if attribute == "_is_accelerate_prepared" else None
    if found and not found[0].get("evaluation_mode"):
        warnings.warn(
            f"Accelerator.prepare was given a {type(wrapper).__name__}. Under a launcher it wraps "
            f"that again, and its checkpoints get the wrapper's keys. {_FIX} the bare model.",
            stacklevel=found[1],
        )


def refuse_if_prepared() -> None:
    """The batch sampler calls this when it is asked for its `sampler`."""
    found = _call_of("prepare_data_loader")
    if found and (processes := found[0].get("num_processes") or 1) > 1:
        raise TypeError(
            "Accelerator.prepare was given a loader whose batch_sampler is from "
            f"model.batch_sampler. It would divide this rank's batches among {processes} processes "
            f"again, and drop the rest. {_FIX} a plain DataLoader(dataset, batch_size=...)."
        )


def _call_of(function: str) -> tuple[dict[str, Any], int] | None:
    """The result has the variables of accelerate's `function`, and the script's stack level."""
    variables = None
    frames = itertools.islice(traceback.walk_stack(inspect.currentframe()), _DEEPEST)
    for level, (frame, _) in enumerate(frames):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "accelerate" and frame.f_code.co_name == function:
            variables = variables or frame.f_locals
        elif package != "accelerate" and variables is not None:
            # The adapters and Trainer do this on purpose, and have checks of their own.
            return None if package in ("balancedp", "transformers") else (variables, level)
    return None
