"""This module makes a trainer's `compute_loss` a module, so that each device can run it."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn

from balancedp._torch_compat import dispatch_modes
from balancedp.batch.tree import tensors_in
from balancedp.integrations._trainer.survey import has_several_terms
from balancedp.integrations._trainer.view import patched, view_of
from balancedp.integrations._trainer.window import SECOND_TERM
from balancedp.probe.monitor import OpMonitor


class TrainerLoss(nn.Module):
    """This module holds a trainer's model and its `companions`, and returns a batch's loss.

    A replica's `compute_loss` finds that replica's copies of them on `self`.
    """

    counted = False  # whether the trainer has a num_items_in_batch
    regrouped = False  # whether the batches are other than the trainer's own
    divisor = 1  # of each batch's loss

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self.model, self.companions = trainer.model, nn.Module()
        for name, value in companions(trainer).items():
            if isinstance(value, nn.Module | nn.Parameter):
                setattr(self.companions, name, value)
            else:
                self.companions.register_buffer(name, value)
        self.names = tuple(companions(trainer))
        self._trainer: Callable[[], Any] = lambda: trainer  # the wrapper searches attributes

    def is_current(self, trainer: Any) -> bool:
        now = {"model": trainer.model, **companions(trainer)}
        return {k: id(v) for k, v in now.items()} == {k: id(v) for k, v in self._held().items()}

    def forward(self, num_items_in_batch: Any, uncut: Any = None, **inputs: Any) -> Tensor:
        trainer, held = self._trainer(), self._held()
        device = tensors_in(inputs)[0].device
        own = {"model_wrapped": self.model, "accelerator": _OnDevice(trainer.accelerator, device)}
        probing = any(isinstance(mode, OpMonitor) for mode in dispatch_modes())
        view = view_of(trainer, held | own, throwaway=probing)
        count = num_items_in_batch if self.counted else None
        with contextlib.ExitStack() as stack:
            _autocast_models_only(stack, held, device.type)
            loss: Tensor = view.compute_loss(self.model, inputs, num_items_in_batch=count)
        if self.regrouped and has_several_terms(loss):
            trainer._warn("second term", SECOND_TERM)
        for name, value in held.items():
            if getattr(view, name) is not value:
                raise RuntimeError(f"it assigns self.{name}, of which each device has a copy")
        return loss.mean() / self.divisor

    def _held(self) -> dict[str, Any]:
        return {"model": self.model} | {name: getattr(self.companions, name) for name in self.names}


class Uncut:
    """The wrapper never cuts a batch that has such an object, since its rows are not known."""

    def to(self, device: torch.device) -> "Uncut":
        return self


def companions(trainer: Any) -> dict[str, Any]:
    """These are the trainer's other modules and tensors, such as a teacher or class weights."""
    found = {}
    for name, value in vars(trainer).items():
        if name in ("model", "model_wrapped") or isinstance(value, nn.DataParallel):
            continue
        if isinstance(value, nn.Module):
            tensors = [*value.parameters(), *value.buffers()]
        elif isinstance(value, Tensor) and value.dim():
            tensors = [value]
        else:
            continue
        if value is not trainer._prepared and all(t.device == trainer.args.device for t in tensors):
            found[name] = value
    return found


class _OnDevice:
    """This is an accelerator, as seen from one device."""

    def __init__(self, accelerator: Any, device: torch.device) -> None:
        self._accelerator, self.device = accelerator, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


def _autocast_models_only(stack: contextlib.ExitStack, held: Mapping[str, Any], kind: str) -> None:
    """Under accelerate, prepared models run in half precision and the loss in full."""
    enabled, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)

    def mixed(forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with torch.autocast(kind, dtype):
                return convert_to_fp32(forward(*args, **kwargs))

        return call if enabled else forward

    for name, module in held.items():
        # accelerate's own forward would run the original, and not the replica.
        bare = vars(module).get("_original_forward")
        if bare is not None or (enabled and name == "model"):
            stack.enter_context(patched(module, forward=mixed(bare or module.forward)))
    if enabled:
        stack.enter_context(torch.autocast(kind, enabled=False))
