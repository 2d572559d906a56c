"""This module runs `compute_loss` on three samples, to learn how its batches may be cut."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from balancedp._torch_compat import BatchNormBase, version_of
from balancedp.batch.tree import tensors_in
from balancedp.hardware.devices import CPU
from balancedp.hardware.randomness import RandomState
from balancedp.integrations._trainer.loader import collated
from balancedp.integrations._trainer.view import view_of
from balancedp.probe.monitor import OpMonitor
from balancedp.probe.side_effects import SideEffects

_TOLERANCE = 1e-4
_ITEMS = 64.0  # a power of two, so that dividing by it rounds nothing


@dataclass(frozen=True)
class Survey:
    """A survey says what a trainer's batches and loss are like."""

    packed: bool = False  # the collator joins samples in one row
    counts: bool = False  # the loss divides by num_items_in_batch
    additive: bool = False  # and the losses of any parts of a batch add up to the batch's
    collective: bool = False  # computing it involves the other ranks
    written: str | None = None  # a tensor of the trainer's that it changes in place


def survey(trainer: Any, loader: Any) -> Survey:
    """What the samples do not show is taken to be false. Training reports any error itself."""
    effects, found = SideEffects(), dict[str, bool]()
    randomness = RandomState(device_of(trainer), host=True)
    versions = _versions(trainer)
    monitor = OpMonitor([], effects, still=True, own=set())
    with contextlib.suppress(Exception), randomness.replayed(), _without_dropout(trainer.model):
        indices = [k % len(loader.dataset) for k in range(3)]
        groups = indices, indices[:1], indices[1:]
        whole, *parts = (collated(loader.dataset, loader.collate_fn, each) for each in groups)
        found["packed"] = is_packed(whole) or rows_of(whole) == 1
        counted = trainer._get_num_items_in_batch([whole], trainer.args.device) is not None
        with torch.no_grad(), trainer.accelerator.autocast(), monitor:
            loss = _loss(trainer, whole, _ITEMS if counted else None)
            if counted and is_scaled(trainer, counted=True):
                half = _loss(trainer, whole, 2 * _ITEMS)
                found["counts"] = not math.isclose(loss, half, rel_tol=_TOLERANCE)
                total = sum(_loss(trainer, part, _ITEMS) for part in parts)
                adds_up = (
                    found["counts"]
                    and math.isclose(loss, 2 * half, rel_tol=_TOLERANCE)
                    and math.isclose(loss, total, rel_tol=max(_TOLERANCE, 4 * monitor.epsilon))
                    and not any(isinstance(m, BatchNormBase) for m in trainer.model.modules())
                )
                if adds_up:
                    # Only the graph's shape matters, so it keeps no tensors.
                    with torch.enable_grad(), saved_tensors_hooks(id, torch.tensor):
                        one = _compute(trainer, parts[0], _ITEMS)
                    found["additive"] = not has_several_terms(one)
    written = next((k for k, seen in _versions(trainer).items() if seen != versions.get(k)), None)
    monitor.undo()
    synchronised = any(isinstance(m, nn.SyncBatchNorm) for m in trainer.model.modules())
    return Survey(**found, collective=effects.collective or synchronised, written=written)


def has_several_terms(loss: Tensor) -> bool:
    """A second term may be a penalty, which values do not show while it is still 0."""
    node = loss.grad_fn
    while node is not None and node.name().startswith(("Add", "Sub", "Mul", "ToCopy")):
        inputs = [each for each, _ in node.next_functions if each is not None]
        if len(inputs) != 1:
            return bool(inputs)
        node = inputs[0]
    return False


def device_of(trainer: Any) -> torch.device:
    """accelerate gives a rank's CPU an index, which no tensor has."""
    device: torch.device = trainer.args.device
    return CPU if device.type == "cpu" else device


def is_scaled(trainer: Any, *, counted: bool) -> bool:
    """This is true if `training_step` adds up a window's losses, and does not average them."""
    stated: bool | None = getattr(trainer, "loss_is_scaled_for_ga", None)
    if stated is not None:
        return stated
    return (trainer.model_accepts_loss_kwargs and counted) or trainer.compute_loss_func is not None


def has_router_loss(trainer: Any) -> bool:
    config = getattr(trainer.model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config  # type: ignore[union-attr]
    own = getattr(config, "output_router_logits", False)
    return bool(getattr(trainer, "aux_loss_enabled", own))  # TRL decides for itself


def is_packed(batch: Any) -> bool:
    return isinstance(batch, Mapping) and "cu_seq_lens_q" in batch


def rows_of(batch: Any) -> int:
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.dim()), 0)


def _versions(trainer: Any) -> dict[str, int]:
    return {name: version_of(t) for name, t in vars(trainer).items() if isinstance(t, Tensor)}


def _loss(trainer: Any, batch: Any, items: float | None) -> float:
    return float(_compute(trainer, batch, items))


def _compute(trainer: Any, batch: Any, items: float | None) -> Tensor:
    own = {"model_wrapped": None, "current_gradient_accumulation_steps": 1}
    view = view_of(trainer, own, throwaway=True)
    count = None if items is None else torch.tensor(items, device=trainer.args.device)
    inputs = view._prepare_inputs(dict(batch))
    loss: Tensor = view.compute_loss(trainer.model, inputs, num_items_in_batch=count)
    return loss


@contextlib.contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """The root is left in training mode, by which `compute_loss` tells what it is called for."""
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:
        module.training = module is model
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
