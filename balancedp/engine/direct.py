"""A batch that fits on the only device: the module itself runs it, as in nn.DataParallel."""

from collections.abc import Callable
from typing import Any

from balancedp.batch.tree import map_tensors, tensors_in
from balancedp.engine.task import Goal, Task
from balancedp.engine.updates import snapshot
from balancedp.engine.workers import blame
from balancedp.transport.copies import send


def run_direct(task: Task) -> Any:
    """If it fails, the buffers are put back."""
    settings, home = task.settings, task.settings.home
    restore = snapshot(task.blueprint)
    try:
        leaves = task.batch.leaves
        if not settings.in_place and any(t.device != home for t in tensors_in(leaves)):
            leaves = map_tensors(leaves, lambda tensor: send(tensor, home))
        with task.caller.streams.entered(home), task.ambient():
            value, target = task.forward(task.blueprint.module, leaves)
            if task.goal is Goal.LOSS and settings.loss_fn is not None:
                value = settings.loss_fn(value, *target)
        if settings.output_device != home:
            value = map_tensors(value, lambda t: send(t, settings.output_device), result=True)
    except BaseException as error:
        restore()
        blame(error, f"{home}, device_ids[0]")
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


def can_run_direct(task: Task) -> bool:
    """A loss module on another device needs a replica."""
    blueprint, settings = task.blueprint, task.settings
    if len(settings.devices) > 1 or task.scale_loss is not None:
        return False
    return settings.in_place or blueprint.devices <= {settings.home}


def input_versions(task: Task) -> list[int]:
    """If a failed pass changed these, it cannot be run again."""
    return [t._version for t in tensors_in(task.batch.leaves) if not t.is_inference()]
