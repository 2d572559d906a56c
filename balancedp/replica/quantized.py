"""This module refuses quantized weights whose scales cannot follow them to another device.

bitsandbytes keeps scales in attributes, and hands its kernels their addresses with no check of the
device. On another card that is an illegal access, which ends the context.
"""

from typing import Any

from torch import Tensor, nn

from balancedp.replica.builder import ModuleContents
from balancedp.replica.snapshot import ModuleSnapshot

_DEPTH = 3  # scales may be quantized themselves


def refuse_stranded_scales(snapshot: ModuleSnapshot) -> None:
    """This is for a module that will have replicas on other devices than its own."""
    found = snapshot.params.kept("stranded scales", lambda: _stranded(snapshot))
    if found:
        raise ValueError(
            f"{found} holds the scales of a quantized weight, which cannot be sent to a replica "
            "on another device. Give device_ids only the module's own device, or load the "
            "module without quantization."
        )


def _stranded(snapshot: ModuleSnapshot) -> str:
    """The result names the first attribute that would stay behind. It is empty if none would."""
    for module, record in zip(snapshot.modules, snapshot.records, strict=True):
        for name, weight in record.parameters.items():
            holders = _holders(name, weight, record) if _may_be_quantized(weight) else {}
            if held := next((key for key, value in holders.items() if _has_tensor(value)), None):
                paths = (path for path, each in snapshot.module.named_modules() if each is module)
                return f"{next(paths, 'loss_fn')}.{held}".removeprefix(".")
    return ""


def _may_be_quantized(weight: Tensor | None) -> bool:
    # A wrapper subclass, such as torchao's, moves its own inner tensors.
    if weight is None or weight.requires_grad or hasattr(weight, "__tensor_flatten__"):
        return False
    return type(weight) is not nn.Parameter or weight.itemsize == 1


def _holders(name: str, weight: Tensor, record: ModuleContents) -> dict[str, Any]:
    """An 8-bit layer moves the scales from its weight to an object of its own on first use."""
    own = {f"{name}.{key}": value for key, value in vars(weight).items()}
    objects = {key: record.attributes[key] for key in record.references}
    return own | {key: value for key, value in objects.items() if not isinstance(value, Tensor)}


def _has_tensor(value: Any, depth: int = _DEPTH) -> bool:
    if isinstance(value, Tensor):
        return not value.is_cpu
    if not depth or callable(value):
        return False
    return any(_has_tensor(each, depth - 1) for each in getattr(value, "__dict__", {}).values())
