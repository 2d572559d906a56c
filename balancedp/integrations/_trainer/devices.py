"""This module deals an accumulation window to the devices of one process."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from balancedp.integrations._trainer.loader import (
    Indices,
    Piece,
    WindowSampler,
    is_indexed,
    piece_loader,
    pieces_of,
)
from balancedp.integrations._trainer.replicated import TrainerLoss, Uncut, companions
from balancedp.integrations._trainer.survey import (
    Survey,
    has_router_loss,
    is_packed,
    is_scaled,
    rows_of,
    survey,
)
from balancedp.integrations._trainer.view import copied_state
from balancedp.integrations._trainer.window import ROUTER_LOSS, Pieces, WindowRunner, take

_ENOUGH = 4  # rows or pieces for each device, with which a split can follow the speeds


class DeviceWindows(WindowRunner):
    """This runner deals batches whole where they have too few rows to be split."""

    _survey = Survey()
    _loss: TrainerLoss | None = None
    _failed = False

    def get_train_dataloader(self) -> Any:
        trainer, args = self._trainer, self._trainer.args
        loader, self._stock = self._own["get_train_dataloader"](), None
        if not is_indexed(loader) or self._obstacle():
            return loader
        self._survey = found = survey(trainer, loader)
        if found.written:
            return loader
        size, steps = (
            max(1, trainer._train_batch_size // args.n_gpu),
            args.gradient_accumulation_steps,
        )
        if has_router_loss(trainer):
            if not found.counts and is_scaled(trainer, counted=True):
                return loader  # smaller batches would add up to more
        elif found.additive and (found.packed or (size < _ENOUGH and steps > 1)):
            size = min(size, max(1, size * steps // _ENOUGH))
        else:
            return loader

        def cut(window: list[Indices]) -> list[Piece]:
            most = max(map(len, window)) if self._failed else size  # rows are split after all
            return [piece for batch in window for piece in pieces_of(list(batch), most)]

        self._stock, batches = loader, loader.batch_sampler
        return piece_loader(loader, WindowSampler(lambda: batches, len(batches), 1, steps, cut))

    def get_batch_samples(self, batches: Iterator[Any], count: int, device: torch.device) -> Any:
        if self._stock is None:
            window, items = self._own["get_batch_samples"](batches, count, device)
            if not self._is_better_whole(window):
                return window, items
            inputs = [Pieces() for _ in window]
        else:
            pieces, inputs = take(batches, count)
            window = [batch for batch, _ in pieces]
            items = self._trainer._get_num_items_in_batch(window, device)
        if inputs:
            inputs[-1].extend(window)
        return inputs, items

    def _is_better_whole(self, window: list[Any]) -> bool:
        trainer = self._trainer
        if len(window) < 2 or self._failed or not isinstance(window[0], Mapping):
            return False
        rows = rows_of(window[0])
        if not (is_packed(window[0]) or rows == 1 or has_router_loss(trainer)):
            samples = min(rows, trainer._train_batch_size)  # a pair of DPO's has two rows
            if samples >= _ENOUGH * trainer.args.n_gpu or len(window) < samples:
                return False
            if trainer.wrapper.trim_padding:  # which a batch that stays uncut would go without
                return False
        if why := self._obstacle():
            self._give_up(why)
        return not why

    def _obstacle(self) -> str | None:
        trainer, args = self._trainer, self._trainer.args
        if name := self._overridden("training_step", "get_batch_samples", "_prepare_inputs"):
            return f"{type(trainer).__name__} has its own {name}"
        if self._survey.written:
            return f"compute_loss changes self.{self._survey.written}, which devices would copy"
        for name in ("reduction", "loss_count", "batch_dims", "sync_batchnorm"):
            if trainer._options.get(name):
                return f"{name} is about the model's own calls"
        if getattr(args, "activation_offloading", False) or "lomo" in args.optim:
            return "activation_offloading and LOMO need the trainer's own backward pass"
        for name, value in companions(trainer).items():
            if isinstance(value, nn.Module) and trainer.model in value.modules():
                return f"self.{name} calls the model itself"
        return None

    def _run(self, model: Any, pieces: Pieces, count: Any) -> Tensor:
        trainer = self._trainer
        trainer.current_gradient_accumulation_steps = len(pieces)
        why = None
        if not self._failed:
            state = copied_state(trainer)
            try:
                return self._deal(model, pieces, count)
            except Warning:  # which the user has made an error
                raise
            except Exception as error:  # one that is not due to dealing comes again below
                why = f"compute_loss failed on a replica ({type(error).__name__}: {error})"
            vars(trainer).update(state)
            model.zero_grad()
        losses = [self._own["training_step"](model, piece, count) for piece in pieces]
        if why:
            self._give_up(why)
        return torch.stack(losses).sum(0)

    def _deal(self, model: Any, pieces: Pieces, count: Any) -> Tensor:
        trainer = self._trainer
        model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        if self._loss is None or not self._loss.is_current(trainer):
            self._loss = TrainerLoss(trainer)
        self._loss.counted = counted = count is not None
        self._loss.regrouped = self._stock is not None and not has_router_loss(trainer)
        self._loss.divisor = 1 if is_scaled(trainer, counted=counted) else len(pieces)
        # With any num_items_in_batch, the wrapper adds the losses up, as the trainer does.
        extra = {"num_items_in_batch": count if counted else 1}
        extra |= {} if self._survey.additive else {"uncut": Uncut()}
        batches = [{**trainer._prepare_inputs(piece), **extra} for piece in pieces]
        with trainer._as_one_device(), trainer.accelerator.autocast():
            loss: Tensor = trainer.wrapper.run_window(
                self._loss, batches, trainer.accelerator.scaler
            )
        if has_router_loss(trainer):
            self._warn("router", ROUTER_LOSS)
        every = trainer.args.torch_empty_cache_steps
        if every and trainer.state.global_step % every == 0 and torch.accelerator.is_available():
            torch.accelerator.empty_cache()
        return loss

    def _give_up(self, why: str) -> None:
        self._failed = True
        self._warn(
            "undealt",
            f"BalancedTrainer cannot deal whole batches to the devices, because {why}. It splits "
            "each batch by rows, which leaves devices idle where there are few. Raise "
            "per_device_train_batch_size, or start the script with torchrun.",
        )
