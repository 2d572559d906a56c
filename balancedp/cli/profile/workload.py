"""This module prepares the model, a batch of the size that was asked for, and the loss."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from balancedp.batch.roles import BatchParser, Kind
from balancedp.batch.rules import find_loss
from balancedp.batch.split import Batch, Leaves, positional_names
from balancedp.batch.tree import map_tensors, tensors_in
from balancedp.cli.endings import CommandError
from balancedp.cli.profile import built_in
from balancedp.cli.profile.failures import explained
from balancedp.cli.profile.loading import Loaded, load
from balancedp.cli.profile.request import BUILT_IN, USUAL_SHARD, ProfileRequest, Shape
from balancedp.cli.profile.sizing import activation_bytes, check_host_room
from balancedp.hardware.devices import CPU
from balancedp.probe.result import FULL_PROBE

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Workload:
    """A workload is the module, its batch and its loss.

    The batch stays on the host, where a DataLoader would leave it.
    """

    module: nn.Module
    loss_fn: Callable[..., Any] | None
    loss: str  # "given", "built-in", "the module's own" or "stand-in"
    size: int
    amp: torch.dtype | None
    _example: Batch
    _leaves: Leaves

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


@contextlib.contextmanager
def prepared(request: ProfileRequest, devices: Sequence[torch.device]) -> Iterator[Workload]:
    """The workload comes with the module on the first device."""
    size = request.batch_size or USUAL_SHARD * len(devices)
    shape = request.input_shape or BUILT_IN.get(request.model)
    if shape is not None:  # before a model is built for it
        _check_batch(4.0 * math.prod(map(float, shape)), size)
    with contextlib.ExitStack() as stack:
        if shape is not None and request.model in BUILT_IN:
            loaded, loss = built_in.build(request.model, shape), "built-in"
            batch = loaded.batch
        else:
            loaded, loss = stack.enter_context(load(request.model)), "given"
            batch = _example_for(loaded, shape)
        example = _read(loaded, batch)
        if request.batch_size is None and shape is None:
            size = example.size
        _check_batch(example.sample_bytes(), size)
        amp = None if request.amp is None else getattr(torch, request.amp)
        with explained("repeating the example batch"):
            leaves = _repeated(example, size)
        workload = Workload(loaded.module.train(), loaded.loss_fn, loss, size, amp, example, leaves)
        _try_out(workload, devices)
        yield workload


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


def _try_out(workload: Workload, devices: Sequence[torch.device]) -> None:
    """One small pass of the bare module shows a wrong shape, and whether the module has a loss."""
    module, first_device = workload.module, devices[0]
    if not any(param.requires_grad for param in module.parameters()):
        raise CommandError("the model has no parameter to train. Unfreeze one.")
    if CPU in devices:
        probed = min(workload.size, FULL_PROBE)
        with explained("moving the model to cpu"), workload.autocast([CPU]):
            need = activation_bytes(module.cpu(), *workload.inputs(probed))
        check_host_room(need, f"a pass over {probed} samples on cpu", "Make a sample smaller.")
    with explained(f"moving the model to {first_device}"):
        module.to(first_device)
        if isinstance(workload.loss_fn, nn.Module):
            workload.loss_fn.to(first_device)
    inputs = workload.inputs(min(workload.size, 2))
    shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors_in(inputs)[:4])
    trying = explained(f"running the model on an input of shape {shapes}")
    with trying, torch.no_grad(), workload.autocast(devices):
        args, kwargs = map_tensors(inputs, lambda tensor: tensor.to(first_device, copy=True))
        output = module(*args, **kwargs)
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
