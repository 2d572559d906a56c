"""What scripts that were written for a bare module do to its wrapper."""

import pytest
import torch.nn.functional as F
from reference import Around, mlp, rand, same, same_gradients, twins


@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (-1, 1, 1)])
@pytest.mark.parametrize("size", [1, 4])
def test_the_loss_may_follow_the_logits(sim, shape, size):
    def body(self, x, y):
        logits = self.net(x).view(shape)
        return logits, F.mse_loss(logits.flatten(), y)

    (net, twin), x, y = twins(Around(body, mlp(6, 1))), rand(size, 6), rand(size)
    expected = twin(x, y)[1]
    expected.backward()
    same(sim.wrap(net).forward_backward(x, y), expected)
    same_gradients(net, twin)


def test_a_first_item_of_one_element_is_the_loss_beside_another_scalar(sim):
    def body(self, x):
        output = self.net(x)
        return output.square().mean().view(1), output.mean()

    (net, twin), x = twins(Around(body)), rand(4, 6)
    twin(x)[0].backward()
    sim.wrap(net).forward_backward(x)
    same_gradients(net, twin)


def test_two_scalars_behind_the_logits_are_refused(sim):
    net = Around(lambda self, x: (y := self.net(x), y.mean(), y.sum()))
    with pytest.raises(ValueError, match="first item or its only scalar"):
        sim.wrap(net).forward_backward(rand(4, 6))


def test_a_wrapped_sequential_can_be_indexed(sim):
    model = sim.wrap(net := mlp())
    assert model[-1] is net[-1] and list(model) == list(net) and len(model[1:]) == len(model) - 1
    assert sim.wrap(Around(None))
    with pytest.raises(TypeError, match="not subscriptable"):
        sim.wrap(Around(None))[0]
