"""A buffer that nothing writes is held once on each device, and a late write is still safe."""

import gc

import pytest
import torch
import torch.nn.functional as F
from reference import Around, both_routes, rand, same, same_gradients, train, twins

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LAYOUTS = {
    "alone": {"device_ids": (0,), "shares": None},
    "replicas": {},
    "one device twice": {"device_ids": (0, 0)},
    "micro-batches": {"max_micro_batch": 4},
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def with_table(body, rows=1024):
    net = Around(body)
    net.register_buffer("table", rand(rows, 5))
    return net


@both_routes
@each_layout
def test_constants_are_held_once(sim, route, layout):
    net = with_table(lambda self, x: self.net(x) * self.table[3] + self.plain[0], 1 << 14)
    twin = twins(net)[1]
    twin.plain = rand(1 << 14, 5)
    net.plain = twin.plain.to(sim.device(0))
    model, size = sim.wrap(net, loss_fn=F.mse_loss, **layout), 2 * net.table.nbytes
    gc.collect()
    before = [torch.accelerator.memory_allocated(k) for k in range(2)]
    for k in range(2):
        torch.accelerator.reset_peak_memory_stats(k)
    for _ in range(2):
        x, y = rand(16, 6), rand(16, 5)
        train(model, route, x, target=y).detach_()
        F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)
    first, second = (torch.accelerator.max_memory_allocated(k) - before[k] for k in range(2))
    assert first < 0.2 * size and second < 1.2 * size


WRITES = {
    "in place": lambda m: m.table.mul_(2),
    "operator": lambda m: setattr(m, "table", m.table.__iadd__(1)),
    "through data": lambda m: m.table.data.mul_(2),
    "view": lambda m: m.table.t()[:, :4].unbind()[0].add_(1),
    "item": lambda m: m.table.__setitem__(3, m.table[3] + 1),
    "out": lambda m: torch.add(m.table, 1, out=m.table),
    "data assigned": lambda m: setattr(m.table, "data", m.table + 1),
}


def writing(write, phase):
    def body(self, x):
        if phase["writes"]:
            write(self)
        if phase["fails"]:
            raise ValueError("bad batch")
        return self.net(x) * self.table[3]

    return with_table(body)


@each_layout
@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("fails", [False, True])
def test_a_first_write_is_made_once_or_undone(sim, layout, name, fails):
    phase = {"writes": False, "fails": False}
    net, twin = twins(writing(WRITES[name], phase))
    model, x = sim.wrap(net, **layout), rand(16, 6)
    model(x)
    phase.update(writes=True, fails=fails)
    if fails:
        with pytest.raises(ValueError, match="bad batch"):
            model(x)
    else:
        same(model(x), twin(x))
    same(net.table, twin.table)
    assert type(net.table) is torch.Tensor


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("late", [False, True])
def test_a_write_by_compiled_code_is_exact_if_a_probe_saw_it_and_else_reported(sim, late):
    double = torch.jit.CompilationUnit("def double(t: Tensor):\n    return t.mul_(2)\n").double
    phase = {"writes": not late, "fails": False}
    net, twin = twins(writing(lambda m: double(m.table), phase))
    model, x = sim.wrap(net, max_micro_batch=4), rand(16, 6)
    same(model(x), twin(x))
    same(net.table, twin.table)
    if late:
        phase["writes"] = True
        with pytest.warns(UserWarning, match="'table' seemed constant"):
            model(x)


def test_a_compiled_function_takes_buffers_of_any_size(sim):
    scale = torch.compile(lambda y, a, b: y * a[3] + b.data, backend="eager", fullgraph=True)
    net = with_table(lambda self, x: scale(x[:, :5], self.table, self.small))
    net.register_buffer("small", rand(5))
    (net, twin), x = twins(net), rand(16, 6)
    expected = twin(x)  # torch 2.11 crashes if the first thread to compile has ended
    same(sim.wrap(net, (0,), None, max_micro_batch=8)(x), expected)


def test_a_constant_meets_a_tensor_subclass(sim):
    class Image(torch.Tensor):
        pass

    def body(self, x):
        output = self.table[3] * self.net(x).as_subclass(Image)
        assert type(output) is Image
        return output.as_subclass(torch.Tensor)

    (net, twin), x = twins(with_table(body)), rand(16, 6)
    same(sim.wrap(net)(x), twin(x))


def test_an_edit_between_calls_reaches_every_device(rig):
    net, twin = twins(with_table(lambda self, x: self.net(x) * self.table[3]))
    model, x = rig.wrap(net), rand(16, 6)
    with torch.inference_mode():
        model(x)
    for each in (net, twin):
        each.table.data.mul_(2)
    same(model(x), twin(x))
