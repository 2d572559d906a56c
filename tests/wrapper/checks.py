"""Comparisons and batches that several files share."""

import copy

import torch
from reference import mlp, same, same_gradients, train, twins


def check_loss(rig, route, loss_fn, *batches, net=None, **options):
    """Each `(x, target)` in turn gives the bare module's loss and gradients."""
    net, twin = twins(mlp() if net is None else net)
    bare_loss = copy.deepcopy(loss_fn)
    model = rig.wrap(net, loss_fn=loss_fn, **options)
    for x, target in batches:
        net.zero_grad()
        twin.zero_grad()
        expected = bare_loss(twin(x), target)
        expected.backward()
        same(train(model, route, x, target=target), expected)
        same_gradients(net, twin)
    return model


def check_own_loss(rig, route, module, *batches, **options):
    """The same for a module that returns its own mean; a batch is a tuple of its arguments."""
    net, twin = twins(module)
    model = rig.wrap(net, **options)
    for args in batches:
        net.zero_grad()
        twin.zero_grad()
        expected = twin(*args)
        expected.backward()
        if route == "call":
            loss = model(*args).mean()
            loss.backward()
        else:
            loss = model.forward_backward(*args)
        same(loss, expected)
        same_gradients(net, twin)
    return model


def padded_labels(pad=-100):
    """Long rows first; the last four, one whole shard of a 3:1 split, are nothing but padding."""
    labels = torch.randint(1, 5, (16, 7))
    lengths = torch.tensor([7, 7, 7, 6, 5, 4, 3, 2, 1, 1, 1, 1, 0, 0, 0, 0])
    return labels.masked_fill(torch.arange(7) >= lengths.unsqueeze(1), pad)


def snapshot(module):
    """Copies of all parameters, buffers and gradients, by name."""
    found = dict(module.state_dict())
    found |= {f"{k}.grad": p.grad for k, p in module.named_parameters() if p.grad is not None}
    return {name: tensor.cpu().clone() for name, tensor in found.items()}


def unchanged(module, before):
    torch.testing.assert_close(snapshot(module), before, rtol=0, atol=0)


def gradient_error(module, twin):
    """The relative error over all parameters, for precisions in which elements cannot match."""
    ours, theirs = (
        torch.cat([p.grad.cpu().double().flatten() for p in each.parameters()])
        for each in (module, twin)
    )
    return float((ours - theirs).norm() / theirs.norm())


def step(model, route, *args, **kwargs):
    """One backward pass of a module's own mean or of loss_fn, by either route."""
    if route == "forward_backward":
        return model.forward_backward(*args, **kwargs)
    loss = model(*args, **kwargs).mean()
    loss.backward()
    return loss
