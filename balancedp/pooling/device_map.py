"""This module frees a model from the hooks that accelerate attaches for a `device_map`.

They would move a replica's inputs to the originals' devices.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from balancedp._torch_compat import buffers_of, parameters_of

_HOOK, _DEVICE_MAP = "_hf_hook", "hf_device_map"


def offloaded(module: nn.Module) -> set[int]:
    """These are the ids of the meta tensors whose values a hook can give back."""
    return {id(table[key]) for table, key, _, _ in _offloaded(module)}


def remove_hooks(module: nn.Module) -> None:
    """What was offloaded comes to the host, as the same objects."""
    seen: dict[Any, Tensor] = {}
    for table, key, values, name in list(_offloaded(module)):
        if not table[key].is_meta:
            continue
        loader = getattr(values, "dataset", values)
        if getattr(loader, "device", None) is not None:
            loader.device = "cpu"  # or what is on the disk would go through a full card
        value, old = values[name].detach().to("cpu", table[key].dtype), table[key]
        # Each pass under the hooks has untied the tied ones.
        table[key] = seen.setdefault((value.data_ptr(), value.shape, value.stride()), old)
        if table[key] is old:
            new = nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
            vars(new).update(vars(old))
            torch.utils.swap_tensors(old, new)
    for layer in module.modules():
        if _HOOK in vars(layer):
            from accelerate.hooks import remove_hook_from_module

            for hook in _hooks(layer):
                hook.offload = False  # or it would make new parameters
            remove_hook_from_module(layer)
        places = vars(layer).pop(_DEVICE_MAP, {})
        if "disk" in places.values() and hasattr(layer, "tie_weights"):
            layer.tie_weights()  # type: ignore[operator]


def _hooks(layer: nn.Module) -> list[Any]:
    found, waiting = [], [vars(layer)[_HOOK]] if _HOOK in vars(layer) else []
    while waiting:
        found.append(waiting.pop())
        waiting += getattr(found[-1], "hooks", ())
    return found


def _offloaded(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Any, str]]:
    """Each meta tensor comes as its table and key, and the mapping and name of its values."""
    for layer in module.modules():
        for hook in (each for each in _hooks(layer) if getattr(each, "offload", False)):
            for path, inner in layer.named_modules() if hook.place_submodules else [("", layer)]:
                for table in (parameters_of(inner), buffers_of(inner)):
                    for key in (k for k, t in table.items() if t is not None and t.is_meta):
                        yield table, key, hook.weights_map, f"{path}.{key}".removeprefix(".")
