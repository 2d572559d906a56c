"""This module deals an accumulation window to the ranks of a launched trainer.

The window's batches are those that DDP would have run, each with the weight that it would have
had. Only the rank that runs them changes, so DDP's plain average stays right.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import BatchSamplerShard
from torch import Tensor

from balancedp.batch.tree import tensors_in
from balancedp.hardware.timer import Timer
from balancedp.integrations._trainer.collectives import metrics_kept_local, without_collectives
from balancedp.integrations._trainer.loader import (
    Indices,
    Piece,
    WindowSampler,
    is_indexed,
    piece_loader,
    pieces_of,
)
from balancedp.integrations._trainer.speeds import RankSpeeds
from balancedp.integrations._trainer.survey import (
    device_of,
    has_router_loss,
    has_several_terms,
    survey,
)
from balancedp.integrations._trainer.view import copied_state, patched
from balancedp.integrations._trainer.window import (
    ROUTER_LOSS,
    SECOND_TERM,
    Pieces,
    WindowRunner,
    take,
)

_IGNORED = -100
_WATCHED = 8  # parameters; the first's gradient usually comes last, but it may be unused


class RankWindows(WindowRunner):
    """This runner gives each rank as many of a window's batches, or samples, as it has time for."""

    _stand_in: Any = None  # the batch of a rank that has none, but must join the all-reduce
    _regrouped = False  # the pieces are other than the trainer's own batches
    _total = 0  # of all ranks' pieces
    _last: tuple[int, Timer] | None = None  # this rank's work in the latest step, and its time
    _tokens_seen = 0  # by TRL on all ranks, when they last compared

    def get_train_dataloader(self) -> Any:
        trainer, args = self._trainer, self._trainer.args
        loader, self._stock = self._own["get_train_dataloader"](), None
        speeds: RankSpeeds = trainer.wrapper
        if not (why := self._obstacle(loader)):
            with metrics_kept_local(trainer.accelerator, refuse=False):
                found = _from_all(survey(trainer, loader))
            if any(each.collective for each in found):
                why = "the model or compute_loss communicates with the other ranks"
        speeds.obstacle = why
        if why:
            self._warn(
                "undealt",
                f"BalancedTrainer gives every rank the same work, as Trainer does, because {why}. "
                "To balance it, start the script with python, in one process.",
            )
            return loader
        by_sample = all(each.additive for each in found) and not has_router_loss(trainer)
        self._regrouped = by_sample
        if has_router_loss(trainer):
            self._warn("router", ROUTER_LOSS)
        steps, ranks, rank = args.gradient_accumulation_steps, args.world_size, args.process_index
        if steps == 1 and not (by_sample and trainer._train_batch_size > 1):
            self._warn(
                "coarse",
                "BalancedTrainer cannot balance the ranks, because a step has one batch for each, "
                "and cutting those would change the loss or is impossible. Raise "
                "gradient_accumulation_steps from 1, and lower per_device_train_batch_size from "
                f"{args.per_device_train_batch_size} to match.",
            )

        def cut(window: list[Indices]) -> list[Piece]:
            if by_sample:
                samples = speeds.part(rank, [index for batch in window for index in batch])
                own = pieces_of(samples, max(map(len, window)))
            else:
                own = [(batch, len(batch)) for batch in speeds.part(rank, window)]
            return own or [(window[0][:1] if by_sample else window[0], 0)]

        def order() -> list[Indices]:
            # Unequal work moves the ranks' generators apart, and a sampler may draw from those.
            box: list[Any] = [None if rank else [list(batch) for batch in batches]]
            dist.broadcast_object_list(box)
            return list(box[0])

        self._stock, batches = loader, loader.batch_sampler.batch_sampler
        whole, rest = divmod(len(batches), ranks)
        length = whole + (rest > 0 and not loader.batch_sampler.drop_last)
        return piece_loader(loader, WindowSampler(order, length, ranks, steps, cut))

    def get_batch_samples(self, batches: Iterator[Any], count: int, device: torch.device) -> Any:
        if self._stock is None:
            return self._own["get_batch_samples"](batches, count, device)
        pieces, inputs = take(batches, count)
        if not inputs:
            return inputs, None
        inputs[-1].extend(batch for batch, samples in pieces if samples)
        self._stand_in = None if inputs[-1] else pieces[0][0]
        timing = self._last and (self._last[0], self._last[1].seconds())
        sizes, timings = zip(*_from_all(([n for _, n in pieces if n], timing)), strict=True)
        self._trainer.wrapper.observe(sizes, timings)
        self._total, self._last = sum(map(len, sizes)), None
        counted = inputs[-1] or [_without_labels(self._stand_in)]
        args = self._trainer.args
        with patched(args, average_tokens_across_devices=True):  # or it would depend on the split
            items = self._trainer._get_num_items_in_batch(counted, device)
        # Without that option the loss is not multiplied by the number of ranks.
        whole = items is None or args.average_tokens_across_devices
        return inputs, items if whole else items / args.world_size

    def merge_metrics(self) -> None:
        """This gives every rank the metrics that TRL has kept on all of them."""
        trainer = self._trainer
        if self._stock is None or not hasattr(trainer, "_total_train_tokens"):
            return
        metrics = trainer._metrics["train"]
        everyones = _from_all((dict(metrics), trainer._total_train_tokens - self._tokens_seen))
        metrics.clear()
        for own, tokens in everyones:
            self._tokens_seen += tokens
            for key, values in own.items():
                metrics[key].extend(values)
        trainer._total_train_tokens = self._tokens_seen
        metrics["num_tokens"] = [self._tokens_seen]

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if not self._total:  # before the first step, a checkpoint may have set the count
            self._tokens_seen = getattr(self._trainer, "_total_train_tokens", 0)

    def _obstacle(self, loader: Any) -> str | None:
        trainer = self._trainer
        if name := self._overridden("get_batch_samples", "_prepare_inputs"):
            return f"{type(trainer).__name__} has its own {name}"
        if not is_indexed(loader):
            return "the dataset has no indices"
        shard = loader.batch_sampler
        if not isinstance(shard, BatchSamplerShard) or shard.num_processes == 1:
            return "the loader divides the samples among the ranks itself"
        return "split_batches is set" if shard.split_batches else None

    def _run(self, model: Any, pieces: Pieces, count: Any) -> Tensor:
        trainer, step = self._trainer, self._own["training_step"]
        trainer.current_gradient_accumulation_steps = self._total / trainer.args.world_size
        guarded = partial(self._checked_loss, trainer.compute_loss)
        with (
            metrics_kept_local(trainer.accelerator, refuse=True),
            patched(trainer, compute_loss=guarded),
        ):
            if not pieces:
                return self._join(model, count)
            work = sum(tensor.numel() for piece in pieces for tensor in tensors_in(piece)[:1])
            timer, losses = Timer(device_of(trainer)), []
            timer.start()
            for piece in pieces[:-1]:
                with trainer.accelerator.no_sync(model):
                    losses.append(step(model, piece, count))
            # What follows the last gradient is waiting for the other ranks.
            params = [param for param in model.parameters() if param.requires_grad]
            with contextlib.ExitStack() as hooks:
                for param in params[:: -(-len(params) // _WATCHED)]:
                    hooks.enter_context(param.register_hook(lambda _: _lap(timer)))
                losses.append(step(model, pieces[-1], count))
        self._last = (work, timer) if timer.seconds() else None
        return torch.stack(losses).sum(0)

    def _checked_loss(self, compute_loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loss = without_collectives(compute_loss, *args, **kwargs)
        if self._regrouped and isinstance(loss, Tensor) and has_several_terms(loss):
            self._warn("second term", SECOND_TERM)
        return loss

    def _join(self, model: Any, count: Any) -> Tensor:
        trainer, state = self._trainer, copied_state(self._trainer)
        backward = trainer.accelerator.backward
        with patched(trainer.accelerator, backward=lambda loss, **kw: backward(loss * 0, **kw)):
            loss = self._own["training_step"](model, self._stand_in, count)
        vars(trainer).update(state)
        return torch.zeros_like(loss)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        trainer = self._trainer
        if not isinstance(inputs, Pieces):
            super()._track_num_input_tokens(inputs)
        elif trainer.args.include_num_input_tokens_seen != "no":
            before = trainer.state.num_input_tokens_seen
            with patched(trainer.accelerator, gather=lambda tensor: tensor):
                super()._track_num_input_tokens(inputs)
            own = trainer.state.num_input_tokens_seen - before
            trainer.state.num_input_tokens_seen = before + sum(_from_all(own))


def _lap(timer: Timer) -> None:
    """Only finished intervals count, so the time ends with the last lap."""
    timer.stop()
    timer.start()


def _from_all(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _without_labels(batch: Any) -> dict[str, Any]:
    found = dict(batch)
    for key in ("labels", "shift_labels"):
        if isinstance(found.get(key), Tensor):
            found[key] = torch.full(found[key].shape, _IGNORED)
    return found
