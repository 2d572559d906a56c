"""4-bit weights may be stored as half precision, where some of their bits read as NaNs."""

import pytest
import torch
from reference import Around, mlp, rand, same
from torch import nn

from balancedp.comm import buckets

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def copies_as_on_cuda(rig, monkeypatch):
    def copy(targets, sources):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source.where(source == source, torch.nan).to(source.dtype))

    if rig.kind != "cuda":
        monkeypatch.setattr(buckets, "foreach_copy_", copy)


def every_pattern(dtype, device="cpu"):
    return torch.arange(-(2**15), 2**15, device=device).short().view(dtype)


@halves
@pytest.mark.parametrize("transposed", [False, True])
def test_a_bucket_keeps_every_bit(rig, dtype, transposed):
    tensor = every_pattern(dtype, rig.device(0)).view(256, 256)
    tensor = tensor.T if transposed else tensor
    form = tensor.shape, dtype, tensor.device, tensor.stride()
    (bucket,) = buckets.lay_out((form,), buckets.BUCKET_BYTES, buckets.ALIGNMENT)
    (copy,) = bucket.views(bucket.pack([tensor], tensor.device))
    assert torch.equal(copy.view(torch.int16), tensor.view(torch.int16))


@halves
@pytest.mark.parametrize("kind", [nn.Buffer, lambda bits: nn.Parameter(bits, requires_grad=False)])
def test_each_replica_reads_the_same_bits_and_the_module_keeps_them(rig, dtype, kind):
    def body(self, x):
        self.calls += 1  # so that buffers are written back
        return self.net(x) + self.packed.view(torch.int16).double().mean()

    net, x = Around(body, mlp()), rand(8, 6)
    net.packed, net.calls = kind(every_pattern(dtype)), nn.Buffer(torch.zeros((), dtype=torch.long))
    expected, model = net(x), rig.wrap(net)
    for _ in range(2):
        same(model(x), expected)
    assert torch.equal(net.packed.cpu().view(torch.int16), every_pattern(torch.int16))
