"""This module gives every rank all ranks' outputs, for a loss that needs the whole batch."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from balancedp.batch.tree import tensors_in, with_tensors
from balancedp.comm.copies import send
from balancedp.distributed.channel import Channel

_LARGE = 1 << 14  # bytes; smaller tensors cost less inside the message


def gather(channel: Channel, value: Any, device: torch.device) -> list[Any]:
    """The structure is pickled. Large tensors go from device to device, as gradients do."""
    tensors = tensors_in(value, result=True)
    large = {k: t for k, t in enumerate(tensors) if _is_plain(t) and t.nbytes >= _LARGE}
    rest = [torch.empty(0, device="cpu") if k in large else t for k, t in enumerate(tensors)]
    forms = {k: (t.shape, t.dtype) for k, t in large.items()}
    channel.expect_exchange()
    parts = channel.exchange("gathering outputs", (with_tensors(value, rest, result=True), forms))
    if not any(forms for _, forms in parts):
        return [shell for shell, _ in parts]

    channel.expect_exchange()
    buffers = [
        {
            k: send(large[k].detach(), device).resolve_conj().resolve_neg().contiguous()
            if rank == channel.rank
            else torch.empty(shape, dtype=dtype, device=device)
            for k, (shape, dtype) in forms.items()
        }
        for rank, (_, forms) in enumerate(parts)
    ]
    channel.exchange("making room for the others' outputs", None)
    with channel.collective():
        for rank, own in enumerate(buffers):
            for tensor in own.values():  # as bytes, since no backend has every dtype
                dist.broadcast(
                    tensor.view(-1).view(torch.uint8), None, channel.group, group_src=rank
                )
    return [
        with_tensors(
            shell,
            (own.get(k, t) for k, t in enumerate(tensors_in(shell, result=True))),
            result=True,
        )
        for (shell, _), own in zip(parts, buffers, strict=True)
    ]


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
