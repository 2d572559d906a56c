"""Things that training loops written for DDP do."""

import copy
from types import SimpleNamespace

import pytest
import torch
from reference import Around, both_routes, mlp, rand, same, same_gradients, train
from torch import nn
from torch.distributions import Independent, Normal
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

from .checks import check_loss, mine, wrapped
from .ranks import on_ranks

HOLDERS = {
    "distribution": (lambda h: Independent(Normal(h, h.exp()), 1), lambda o: o.mean * o.stddev),
    "object": (lambda h: SimpleNamespace(layers=[h]), lambda o: o.layers[0]),
    "packed": (lambda h: pack_sequence(list(h[:, None])), lambda o: o.data),
}


@on_ranks(2)
def test_a_further_backward_pass_concerns_no_other_rank(rank):
    model, twin = wrapped(mlp())
    for _ in range(2):
        x, y = rand(13, 6), rand(13, 5)
        F.mse_loss(model(mine(x)), mine(y)).backward()
        F.mse_loss(twin(x), y).backward()
        for each in (model, twin):
            next(each.parameters()).square().sum().backward()
        same_gradients(model.module, twin)
        if rank == 0:
            model.module(x).sum().backward()
        model.zero_grad(), twin.zero_grad()


@pytest.mark.parametrize("holder", HOLDERS)
@on_ranks(2)
def test_outputs_inside_an_object_are_weighted(holder):
    put, get = HOLDERS[holder]
    model, twin = wrapped(Around(lambda self, x: put(self.net(x))))
    for sizes in ((9, 4), (1, 12)):
        x, y = rand(13, 6), rand(13, 5)
        F.mse_loss(get(model(mine(x, sizes))), mine(y, sizes)).backward()
        F.mse_loss(get(twin(x)), y).backward()
        same_gradients(model.module, twin)


@both_routes
@on_ranks(2)
def test_a_critic_that_the_loss_calls_twice(route):
    def loss_with(judge):
        return lambda output, target: (judge(output) - judge(target) / 2).square().mean()

    critic, its_twin = wrapped(nn.Linear(5, 1).double())
    model, twin = wrapped(mlp(), loss_fn=loss_with(critic), reduction="mean")
    for _ in range(2):
        x, y = rand(13, 6), rand(13, 5)
        train(model, route, mine(x), target=mine(y))
        loss_with(its_twin)(twin(x), y).backward()
        same_gradients(model.module, twin)
        same_gradients(critic.module, its_twin)


@pytest.mark.parametrize("length", [2, 8])
@on_ranks(3)
def test_a_stand_in_of_two_crops_in_a_short_dataset_or_after_validation(length):
    model, twin = wrapped(mlp(), loss_fn=F.mse_loss)
    x, y = rand(length, 6), rand(length, 5)
    data, held_out = TensorDataset(x, y), TensorDataset(rand(6, 6), rand(6, 5))
    sampler = model.batch_sampler(data, 6, shuffle=False)
    loader = DataLoader(data, batch_sampler=sampler, collate_fn=lambda b: default_collate(b * 2))
    validation = DataLoader(held_out, batch_sampler=model.batch_sampler(held_out, 6))
    for batch, whole, wanted in zip(loader, x.split(6), y.split(6), strict=True):
        loss = model.forward_backward(batch[0], target=batch[1])
        same(loss, F.mse_loss(twin(whole), wanted))
        with torch.no_grad():
            for inputs, target in validation:
                model(inputs, target=target)


@on_ranks(2)
def test_a_copy_whose_first_call_is_in_inference_mode():
    model, twin = wrapped(mlp(), loss_fn=F.mse_loss)
    average, x = copy.deepcopy(model), rand(13, 6)
    with torch.inference_mode():
        same(average(x), twin(x))
    check_loss(average, twin, "call", F.mse_loss, x, rand(13, 5))


@both_routes
@on_ranks(2)
def test_parameters_frozen_after_wrapping_are_named(route):
    model, twin = wrapped(mlp(), loss_fn=F.mse_loss)
    x, y = rand(13, 6), rand(13, 5)
    model.module[0].requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"0\.weight.*find_unused_parameters=True"):
        train(model, route, mine(x), target=mine(y))
        model(mine(x))  # after the user's own backward, the next call raises
    assert all(parameter.grad is None for parameter in model.parameters())
    model.requires_grad_(True)
    check_loss(model, twin, route, F.mse_loss, x, y)

    model, twin = wrapped(mlp(), loss_fn=F.mse_loss, find_unused_parameters=True)
    for each in (model.module, twin):
        each[0].requires_grad_(False)
    for sizes in ((9, 4), (13, 0)):
        check_loss(model, twin, route, F.mse_loss, x, y, sizes)


@both_routes
@on_ranks(2)
def test_a_gans_critic_is_frozen_for_the_generators_step(route):
    maker, makers_twin = wrapped(mlp())
    critic, critics_twin = wrapped(nn.Linear(5, 1).double(), loss_fn=F.mse_loss)
    for sizes in ((9, 4), (13, 0)):
        noise, verdicts = rand(13, 6), rand(13, 1)
        for each in (critic, critics_twin):
            each.requires_grad_(True)
        check_loss(critic, critics_twin, route, F.mse_loss, rand(13, 5), verdicts, sizes)
        for each in (critic, critics_twin):
            each.requires_grad_(False)
        train(critic, route, maker(mine(noise, sizes)), target=mine(verdicts, sizes))
        F.mse_loss(critics_twin(makers_twin(noise)), verdicts).backward()
        same_gradients(maker.module, makers_twin)


@on_ranks(2)
def test_a_hook_that_a_probe_advances_is_named():
    (model, _), step = wrapped(mlp()), 0

    def count(*_):
        nonlocal step
        step += 1

    model.module[0].register_forward_hook(count)
    with pytest.warns(UserWarning, match="changes 'step', which all pieces"):
        model(mine(rand(13, 6))).sum().backward()
