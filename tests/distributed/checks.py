"""Comparison of one rank with a bare twin that sees the whole batch."""

import copy

import torch
import torch.distributed as dist
from reference import same, same_gradients, train

from balancedp import BalancedDistributedDataParallel

SIZES = {2: (9, 4), 3: (3, 8, 2)}


def wrapped(net, **options):
    """The wrapper, and a twin on the CPU."""
    twin = copy.deepcopy(net).cpu()
    return BalancedDistributedDataParallel(net, **options), twin


def mine(tensor, sizes=None):
    sizes = sizes or SIZES[dist.get_world_size()]
    return tensor.split(list(sizes))[dist.get_rank()].clone()


def check_loss(model, twin, route, loss_fn, x, y, sizes=None):
    model.zero_grad(), twin.zero_grad()
    device = model.device
    loss = train(model, route, mine(x, sizes).to(device), target=mine(y, sizes).to(device))
    expected = loss_fn(twin(x), y)
    expected.backward()
    same(loss, expected)
    same_gradients(model.module, twin)


def padded_labels(count, length, classes=5):
    """Sorted by length, so that the ranks' counts of tokens are out of proportion."""
    labels = torch.randint(classes, (count, length))
    lengths = torch.linspace(length, 1, count).round()
    return labels.masked_fill(torch.arange(length) >= lengths[:, None], -100)


def token_loss(output, target):
    return torch.nn.functional.cross_entropy(output.flatten(0, 1), target.flatten())


def count_all_reduces(model):
    """A list that gets each bucket's index as DDP hands it over."""
    buckets = []

    def hook(_, bucket):
        buckets.append(bucket.index())
        tensor = bucket.buffer().div_(dist.get_world_size())
        return dist.all_reduce(tensor, async_op=True).get_future().then(lambda f: f.value()[0])

    model.register_comm_hook(None, hook)
    return buckets


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
