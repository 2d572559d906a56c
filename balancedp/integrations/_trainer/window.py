"""This module has what the two ways to run an accumulation window share."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from balancedp.integrations._trainer.view import patched
from balancedp.request.warn import WarnOnce

# Their steps are the stock one, and they gather only metrics.
TRL_TRAINERS = ("trl.trainer.sft_trainer", "trl.trainer.dpo_trainer")
ROUTER_LOSS = (
    "The model is a mixture of experts, so its router loss is taken for each piece, as under DDP, "
    "and not for the whole batch. Set router_aux_loss_coef=0 and output_router_logits=False to "
    "train without it."
)
SECOND_TERM = (
    "The loss has gained a second term since training began. BalancedTrainer has been regrouping "
    "the samples, so a term that does not divide by num_items_in_batch now counts once for each "
    "piece. Add it from the first step on, with a weight of 0, and batches will stay whole."
)


class Pieces(list[Any]):
    """These batches are the trainer's last input in a step. Its earlier inputs are empty."""


class WindowRunner:
    """A runner takes the place of some of a trainer's methods, for one call of `train`."""

    def __init__(self, trainer: Any, warn: WarnOnce) -> None:
        self._trainer, self._warn = trainer, warn
        self._stock: Any = None  # the trainer's own loader, if pieces are loaded in its place
        names = "get_train_dataloader", "get_batch_samples", "training_step", "floating_point_ops"
        self._own = {name: getattr(trainer, name) for name in (*names, "_track_num_input_tokens")}

    def installed(self) -> Any:
        return patched(self._trainer, **{name: getattr(self, name) for name in self._own})

    def set_epoch(self, epoch: int) -> None:
        sampler = getattr(self._stock, "batch_sampler", None)
        for each in (self._stock, getattr(sampler, "batch_sampler", None)):
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)  # type: ignore[union-attr]

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if not isinstance(inputs, Pieces):
            return self._own["training_step"](model, inputs, num_items_in_batch)
        if not self._trainer.accelerator.sync_gradients:
            return torch.zeros((), device=self._trainer.args.device)
        return self._run(model, inputs, num_items_in_batch)

    def floating_point_ops(self, inputs: Any) -> Any:
        batches = inputs if isinstance(inputs, Pieces) else [inputs]
        return sum(map(self._own["floating_point_ops"], batches))

    def _track_num_input_tokens(self, inputs: Any) -> None:
        for batch in inputs if isinstance(inputs, Pieces) else [inputs]:
            self._own["_track_num_input_tokens"](batch)

    def _run(self, model: Any, pieces: Pieces, count: Any) -> Tensor:
        raise NotImplementedError

    def _overridden(self, *names: str) -> str | None:
        """The result is the first of these methods that a subclass has its own version of."""
        for name in names:
            owners = (kind for kind in type(self._trainer).__mro__ if name in vars(kind))
            if any(k is not Trainer and k.__module__ not in TRL_TRAINERS for k in owners):
                return name
        return None


def take(lists: Iterator[Any], count: int) -> tuple[list[Any], list[Pieces]]:
    """The results are a window's pieces, and an empty input for each list that they came in."""
    taken = [own for _, own in zip(range(count), lists, strict=False)]
    return [piece for own in taken for piece in own], [Pieces() for _ in taken]
