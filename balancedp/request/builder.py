"""This module turns the arguments of a call into a `Request`, or refuses them."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from balancedp.batch.merge import UnmergeableError, merged
from balancedp.batch.padding import PaddingReader
from balancedp.batch.roles import BatchParser
from balancedp.batch.split import Batch, positional_names
from balancedp.batch.traits import KeyFilter
from balancedp.batch.tree import tensors_in
from balancedp.batch.window import WholeBatch, Window
from balancedp.comm.peers import PeerCopyChecker
from balancedp.replica.compiling import refuse_cuda_graphs
from balancedp.replica.snapshot import ModuleSnapshot
from balancedp.request.caller import CallerState
from balancedp.request.interrupts import interruptible
from balancedp.request.request import Goal, Request
from balancedp.request.scaling import ScaleLoss
from balancedp.request.settings import Settings
from balancedp.request.warn import Warn

_OUTERMOST = 4  # modules, among which a transformers model is looked for


class RequestBuilder:
    """A builder serves one wrapper, and keeps the module's snapshot while that stays true."""

    def __init__(self, settings: Settings, warn: Warn) -> None:
        self._settings, self._warn = settings, warn
        self._parser = BatchParser(len(settings.devices), settings.dim)
        self._keys, self._peers = KeyFilter(), PeerCopyChecker()
        self._padding: PaddingReader | None = None
        self._snapshot: ModuleSnapshot | None = None
        self._snapshot_is_new = False  # it was taken for the latest call
        self._names: tuple[Any, list[str]] = None, []

    def with_settings(self, settings: Settings) -> "RequestBuilder":
        """The new builder is for the same devices, and shares what this one knows of them."""
        other = copy.copy(self)
        other._settings = settings
        return other

    def build(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scale_loss: ScaleLoss | None = None,
        *,
        why_whole: str | None = None,
    ) -> Request:
        """With `why_whole`, a window's batches are not merged."""
        settings, goal = self._settings, Goal.OUTPUT
        if settings.loss_fn is not None and ("target" in kwargs or scale_loss is not None):
            goal = Goal.LOSS
        elif scale_loss is not None:
            goal = Goal.OWN_LOSS
        snapshot = self._snapshot_of(module, settings.loss_fn if goal is Goal.LOSS else None)
        self._check_module(snapshot, runs_backward=scale_loss is not None)
        names, window = self._positional_names(module), list[WholeBatch]()
        is_window = len(args) == 1 and isinstance(args[0], Window)
        for own in args[0] if is_window else ():
            window.append(
                WholeBatch.of(Batch(own[0], own[1], names, settings.batch_dims), settings.dim)
            )
        if window:
            batch = max(window, key=lambda each: each.tokens).batch
        elif is_window:  # a rank may have no batches
            batch = Batch((), {}, names, {})
        else:
            batch = Batch(args, kwargs, names, settings.batch_dims)
            batch.find_sample_keys(self._keys)
            self._find_samples(batch)
        leaves = [each.batch.leaves for each in window] or batch.leaves
        # The CPU needs no stream, and a meta tensor has none.
        inputs = {t.device for t in tensors_in(leaves) if t.device.index is not None}
        used = {*settings.devices, settings.output_device, *inputs}
        with interruptible():  # its test of the copies may hang
            self._peers.prepare(used, self._warn)
        request = Request(settings, snapshot, batch, CallerState(used), goal, scale_loss)
        request = replace(request, window=tuple(window))
        if settings.padding_mask is None or (is_window and not window):
            return request
        return self._with_paddings(request, settings.padding_mask, why_whole)

    def _with_paddings(self, request: Request, mask: str, why_whole: str | None) -> Request:
        settings, modules = self._settings, request.snapshot.module.modules()
        if self._padding is None:
            ignored = getattr(settings.loss_fn, "ignore_index", None)
            self._padding = PaddingReader(request.batch.spelled(mask), settings.dim, ignored)
        configs = [vars(each).get("config") for each in islice(modules, _OUTERMOST)]
        has_decoder = any(getattr(each, "is_encoder_decoder", False) for each in configs)
        if len(request.window) > 1:
            why_whole = why_whole or _rules_out_merging(request)
            request = replace(request, why_whole=why_whole)
            request = request if why_whole else _merged(request, self._padding, _pad_token(configs))
        batches = [each.parsed(settings.dim) for each in request.window] or [request.batch]
        paddings = self._padding.read(batches, has_decoder=has_decoder)
        return replace(request, paddings=tuple(paddings))

    def end_call(self) -> None:
        """A module that stashes activations changes in every call, and both sets would stay."""
        if self._snapshot_is_new and self._snapshot is not None:
            self.drop_stale_snapshot(self._snapshot.module)

    def drop_stale_snapshot(self, module: nn.Module) -> bool:
        """The result is true if no snapshot is left."""
        snapshot = self._snapshot
        if snapshot is not None and not snapshot.describes(module, snapshot.loss_fn):
            self._snapshot = None
        return self._snapshot is None

    def _snapshot_of(self, module: nn.Module, loss_fn: Callable[..., Any] | None) -> ModuleSnapshot:
        snapshot = self._snapshot
        if snapshot is None or not snapshot.describes(module, loss_fn):
            snapshot = ModuleSnapshot(module, loss_fn, self._settings.first_device)
        self._snapshot_is_new = snapshot is not self._snapshot
        self._snapshot = snapshot if snapshot.lasting else None
        return snapshot

    def _check_module(self, snapshot: ModuleSnapshot, *, runs_backward: bool) -> None:
        settings = self._settings
        several = len(settings.devices) > 1
        if not settings.in_place:
            snapshot.check_device(pooled=settings.pool_memory)
        if snapshot.lazy and (several or runs_backward):
            raise RuntimeError(
                "the module has lazy parameters, which each replica would initialise differently. "
                "Run one batch through the bare module first, as in model.module(x)."
            )
        if settings.sync_batchnorm and several and snapshot.scripted_batch_norm:
            raise ValueError(
                "sync_batchnorm=True cannot reach a BatchNorm layer inside TorchScript. Use the "
                "module without torch.jit, freeze the layer with eval(), or drop sync_batchnorm."
            )
        for compiled in snapshot.compiled if several else ():
            refuse_cuda_graphs(compiled)

    def _find_samples(self, batch: Batch) -> None:
        must_split = len(self._settings.devices) > 1 or any(self._settings.max_micro_batch)
        try:
            batch.read(self._parser)
        except ValueError as error:
            if must_split:
                raise
            batch.unreadable = str(error)
        suspect = batch.suspect() if must_split else None
        if suspect is not None:
            name, fix = suspect
            self._warn(
                ("suspect", name),
                f"Argument {name!r} has {batch.size} entries, as many as the batch has samples, "
                f"but every piece gets all of it. To split it, {fix}; to share it, pass "
                f"batch_dims={{{name!r}: None}}.",
            )

    def _positional_names(self, module: nn.Module) -> list[str]:
        forward = module.forward
        key = id(getattr(forward, "__func__", forward)), type(module)
        if self._names[0] != key:
            self._names = key, positional_names(forward)
        return self._names[1]


def _pad_token(configs: list[Any]) -> int:
    """A decoder's classifier finds a row's end by it."""
    for config in configs:
        token, words = getattr(config, "pad_token_id", None), getattr(config, "vocab_size", None)
        if isinstance(token, int) and isinstance(words, int) and 0 <= token < words:
            return token
    return 0


def _merged(request: Request, padding: PaddingReader, pad_token: int) -> Request:
    for each in request.window:
        padding.check(each.parsed(0))
    try:
        batch, merge = merged(request.window, partial(padding.fill, pad_token=pad_token))
    except UnmergeableError as error:
        return replace(request, why_whole=str(error))
    except torch.OutOfMemoryError:
        return replace(request, why_whole="their device has no room for a padded copy")
    return replace(request, batch=batch, merge=merge, window=())


def _rules_out_merging(request: Request) -> str | None:
    """Options that speak of the user's own batches might say something else of a merged one."""
    settings = request.settings
    reasons = {
        "loss_count is set": settings.loss_count,
        "reduction is set": settings.reduction != "auto",
        "batch_dims is set": settings.batch_dims,
        "dim is set": settings.dim,
        "multiple_of does not divide one of them": any(
            each.rows % settings.multiple_of for each in request.window
        ),
        "BatchNorm is in training": request.snapshot.batch_norm,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
