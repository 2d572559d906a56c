"""This module prepares the model, a batch of the size that was asked for, and the loss."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from balancedp.batch.roles import BatchParser, Kind
from balancedp.batch.rules import find_loss
from balancedp.batch.split import Batch, Leaves, positional_names
from balancedp.batch.tree import map_tensors, tensors_in
from balancedp.cli.endings import CommandError
from balancedp.cli.profile import built_in, hub_model
from balancedp.cli.profile.failures import explained
from balancedp.cli.profile.fitting import fit_of
from balancedp.cli.profile.loading import Loaded, load
from balancedp.cli.profile.request import BUILT_IN, HUB_SHARD, USUAL_SHARD, ProfileRequest, Shape
from balancedp.cli.profile.results import Summary
from balancedp.cli.profile.sizing import activation_bytes, check_host_room
from balancedp.hardware.devices import CPU
from balancedp.parallel import BalancedDataParallel
from balancedp.probe.result import FULL_PROBE

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class NoRoomError(CommandError):
    """This error says that the model does not fit in the way that was asked for."""

    def __init__(self, summary: Summary) -> None:
        super().__init__(
            f"{summary.model!r} fits only with --pool-memory. Add that flag."
            if summary.fit.verdict == "pooled"
            else f"{summary.model!r} does not fit, even with --pool-memory. Freeze or quantize "
            "some weights, free some memory, or add a device."
        )
        self.summary = summary


@dataclass
class Workload:
    """A workload is the module, its batch and its loss.

    The batch stays on the host, where a DataLoader would leave it.
    """

    summary: Summary
    module: nn.Module
    loss_fn: Callable[..., Any] | None
    loss: str  # "given", "built-in", "the module's own" or "stand-in"
    size: int
    amp: torch.dtype | None
    _example: Batch
    _leaves: Leaves
    pool: BalancedDataParallel[nn.Module] | None = None  # the wrapper that spread the module

    @property
    def sample_bytes(self) -> float:
        return self._example.sample_bytes()

    def arguments(self, size: int) -> Arguments:
        return self._example.arguments(self._example.piece(self._leaves, 0, size))

    def inputs(self, size: int) -> Arguments:
        """The inputs are the module's own arguments, without the loss's target."""
        args, kwargs = self.arguments(size)
        if self.loss_fn is not None:
            kwargs.pop("target", None)
        return args, kwargs

    @contextlib.contextmanager
    def autocast(self, devices: Sequence[torch.device]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind in {device.type for device in devices} if self.amp is not None else ():
                stack.enter_context(torch.autocast(kind, self.amp))
            yield


def summarise(request: ProfileRequest, devices: Sequence[torch.device]) -> Summary:
    with _opened(request, len(devices)) as (loaded, _):
        summary = _summary(request, loaded, devices)
    if not summary.fit.allows(pool_memory=summary.pool_memory):
        raise NoRoomError(summary)
    return summary


@contextlib.contextmanager
def prepared(request: ProfileRequest, devices: Sequence[torch.device]) -> Iterator[Workload]:
    """The workload comes with the module on the first device, or pooled."""
    with _opened(request, len(devices)) as (loaded, size):
        example = _read(loaded, loaded.batch)
        size = size or example.size
        _check_batch(example.sample_bytes(), size)
        summary = _summary(request, loaded, devices)
        _check_fit(summary, loaded)
        if loaded.allocate is not None:
            if CPU in devices and not summary.pool_memory:
                check_host_room(summary.fit.weight_bytes, "the weights", "Add --fit-only.")
            with explained("making random weights"):
                loaded.allocate([torch.device(name) for name in summary.fit.owners], devices[0])
        amp = None if request.amp is None else getattr(torch, request.amp)
        with explained("repeating the example batch"):
            leaves = _repeated(example, size)
        module, loss = loaded.module.train(), "built-in" if request.model in BUILT_IN else "given"
        workload = Workload(summary, module, loaded.loss_fn, loss, size, amp, example, leaves)
        _place(workload, devices)
        _try_out(workload, devices)
        yield workload


@contextlib.contextmanager
def _opened(request: ProfileRequest, count: int) -> Iterator[tuple[Loaded, int | None]]:
    """The model comes with a batch, and the size to repeat it to unless that is its own."""
    if request.is_hugging_face:
        yield hub_model.outline(request), request.batch_size or HUB_SHARD * count
        return
    size = request.batch_size or USUAL_SHARD * count
    shape = request.input_shape or BUILT_IN.get(request.model)
    if shape is not None:  # before a model is built for it
        _check_batch(4.0 * math.prod(map(float, shape)), size)
    if shape is not None and request.model in BUILT_IN:
        yield built_in.build(request.model, shape), size
        return
    with load(request.model) as loaded:
        if not request.fit_only or _is_lazy(loaded.module):
            loaded = replace(loaded, batch=_example_for(loaded, shape))
        yield loaded, request.batch_size if shape is None else size


def _is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))


def _summary(request: ProfileRequest, loaded: Loaded, devices: Sequence[torch.device]) -> Summary:
    module, pooled = loaded.module, request.pool_memory and set(devices) != {CPU}
    if not any(param.requires_grad for param in module.parameters()):
        raise CommandError("the model has no parameter to train. Unfreeze one.")
    if _is_lazy(module):  # its sizes come from its first pass
        example = _read(loaded, loaded.batch)
        args, kwargs = example.arguments(_repeated(example, 2))
        if loaded.loss_fn is not None:
            kwargs.pop("target", None)
        with explained(f"moving the model to {devices[0]}"):
            module.to(devices[0])
        _small_pass(module, (args, kwargs), devices[0])
    with explained("sizing the model"):
        fit = fit_of(module, devices, pool_memory=pooled)
        count = loaded.parameters or sum(param.numel() for param in module.parameters())
    return Summary(request.model, loaded.details, count, request.amp, pooled, fit)


def _check_fit(summary: Summary, loaded: Loaded) -> None:
    """A module that exists already is measured if it has room without an optimizer."""
    fit, exists = summary.fit, loaded.allocate is None and not summary.pool_memory
    runs = exists and fit.weight_bytes + fit.gradient_bytes <= fit.holders[0].free_bytes
    if not (runs or fit.allows(pool_memory=summary.pool_memory)):
        raise NoRoomError(summary)


def _check_batch(sample_bytes: float, size: int) -> None:
    what = f"a batch of {size:,} samples"
    check_host_room(sample_bytes * size, what, "Lower --batch-size or the size of a sample.")


def _example_for(loaded: Loaded, shape: Shape | None) -> Any:
    if loaded.batch is not None and shape is not None:
        raise CommandError("MODEL returns an example batch, so leave --input-shape out.")
    if loaded.batch is not None:
        return loaded.batch
    if shape is None:
        raise CommandError(
            "MODEL returns no example batch. Give --input-shape, as in 3,224,224, or return "
            "(module, batch, loss function)."
        )
    layers = (layer for layer in loaded.module.modules() if list(layer.parameters(recurse=False)))
    first = next(layers, None)
    if isinstance(first, nn.Embedding):
        return torch.randint(first.num_embeddings, (1, *shape))
    dtypes = (param.dtype for param in loaded.module.parameters() if param.is_floating_point())
    return torch.randn(1, *shape, dtype=next(dtypes, None))


def _read(loaded: Loaded, batch: Any) -> Batch:
    """This finds the samples as the wrapper does."""
    args, kwargs = list[Any](), dict[str, Any]()
    if isinstance(batch, Mapping):
        kwargs = dict(batch)
    else:
        args = list(batch) if isinstance(batch, tuple | list) else [batch]
        if loaded.loss_fn is not None and len(args) > 1:
            kwargs["target"] = args.pop()
    advice = "Give each tensor the samples as its first dimension, or keep it in the module."
    with explained("reading the example batch", advice):
        on_host = map_tensors((tuple(args), kwargs), lambda tensor: tensor.detach().cpu())
        example = Batch(on_host[0], on_host[1], positional_names(loaded.module.forward), {})
        example.read(BatchParser(devices=1, dim=0))
    if not example.size:
        raise CommandError(f"the example batch has no tensor with samples in it. {advice}")
    if example.layout.doubt is not None:
        lengths = sorted({len(tensor) for tensor in tensors_in(example.leaves) if tensor.dim()})
        raise CommandError(f"the example batch has tensors of lengths {lengths}. {advice}")
    return example


def _repeated(example: Batch, size: int) -> Leaves:
    """The result has exactly `size` samples."""

    def repeat(leaf: Tensor, rows: int) -> Tensor:
        whole = leaf.new_empty((size * rows, *leaf.shape[1:]))
        if leaf.dim() == 4 and not leaf.is_contiguous() and leaf.stride(1) == 1:
            whole = whole.contiguous(memory_format=torch.channels_last)
        times, rest = divmod(len(whole), len(leaf))
        whole[: times * len(leaf)].unflatten(0, (times, len(leaf))).copy_(leaf)
        whole[times * len(leaf) :].copy_(leaf[:rest])
        return whole

    pairs = zip(example.leaves, example.layout.roles, strict=True)
    return [repeat(leaf, role.rows) if role.kind is Kind.CUT else leaf for leaf, role in pairs]


def _place(workload: Workload, devices: Sequence[torch.device]) -> None:
    module, first_device = workload.module, devices[0]
    if CPU in devices and not workload.summary.pool_memory:  # a pooled one may not fit there
        probed = min(workload.size, FULL_PROBE)
        with explained("moving the model to cpu"), workload.autocast([CPU]):
            need = activation_bytes(module.cpu(), *workload.inputs(probed))
        check_host_room(need, f"a pass over {probed} samples on cpu", "Make a sample smaller.")
    if workload.summary.pool_memory:
        with explained("spreading the model"):
            workload.pool = BalancedDataParallel(module, devices, pool_memory=True)
    with explained(f"moving the model to {first_device}"):
        if workload.pool is None:
            module.to(first_device)
        if isinstance(workload.loss_fn, nn.Module):
            workload.loss_fn.to(first_device)


def _small_pass(module: nn.Module, inputs: Arguments, device: torch.device) -> Any:
    shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors_in(inputs)[:4])
    with explained(f"running the model on an input of shape {shapes}"), torch.no_grad():
        args, kwargs = map_tensors(inputs, lambda tensor: tensor.to(device, copy=True))
        return module(*args, **kwargs)


def _try_out(workload: Workload, devices: Sequence[torch.device]) -> None:
    """One small pass of the bare module shows a wrong shape, and whether the module has a loss."""
    with workload.autocast(devices):
        output = _small_pass(workload.module, workload.inputs(min(workload.size, 2)), devices[0])
    if workload.loss_fn is None:
        try:
            find_loss(output, "the module")
            workload.loss = "the module's own"
        except ValueError:
            workload.loss_fn, workload.loss = _stand_in_loss, "stand-in"


def _stand_in_loss(output: Any, _target: Any = None) -> Tensor:
    values = [tensor for tensor in tensors_in(output, result=True) if tensor.is_floating_point()]
    if not values:
        raise CommandError(
            "the model returns no floating-point tensor to train on. Make MODEL return (module, "
            "batch, loss function)."
        )
    return torch.stack([value.float().square().mean() for value in values]).sum()
