"""A batch that fits on the only device: the module itself runs it, as in nn.DataParallel."""

from collections.abc import Callable
from typing import Any

from balancedp._torch_compat import version_of
from balancedp.batch.tree import map_tensors, tensors_in
from balancedp.comm.copies import send
from balancedp.replica.buffers import save_buffers
from balancedp.request.request import Goal, Request
from balancedp.runtime.workers import blame


def run_direct(request: Request) -> Any:
    """If it fails, the buffers are put back."""
    settings, first_device = request.settings, request.settings.first_device
    restore = save_buffers(request.snapshot)
    try:
        leaves = request.batch.leaves
        if not settings.in_place and any(t.device != first_device for t in tensors_in(leaves)):
            leaves = map_tensors(leaves, lambda tensor: send(tensor, first_device))
        with request.caller.streams.entered(first_device), request.ambient():
            value, target = request.forward(request.snapshot.module, leaves)
            if request.goal is Goal.LOSS and settings.loss_fn is not None:
                value = settings.loss_fn(value, *target)
        if settings.output_device != first_device:
            value = map_tensors(value, lambda t: send(t, settings.output_device), result=True)
    except BaseException as error:
        restore()
        blame(error, f"{first_device}, device_ids[0]")
        raise
    return value


def run_unsplit(
    module: Callable[..., Any],
    loss_fn: Callable[..., Any] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """For a wrapper inside another, which has divided the batch already."""
    if loss_fn is None or "target" not in kwargs:
        return module(*args, **kwargs)
    target = kwargs.pop("target")
    return loss_fn(module(*args, **kwargs), target)


def can_run_direct(request: Request) -> bool:
    """A loss module on another device needs a replica."""
    snapshot, settings = request.snapshot, request.settings
    if len(settings.devices) > 1 or request.scale_loss is not None:
        return False
    return settings.in_place or snapshot.devices <= {settings.first_device}


def input_versions(request: Request) -> list[int]:
    """If a failed pass changed these, it cannot be run again."""
    return [version_of(t) for t in tensors_in(request.batch.leaves) if not t.is_inference()]
