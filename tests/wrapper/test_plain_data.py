"""Metadata, large shared arguments and cycles cost neither probes nor walks."""

import collections
import dataclasses
import sys
import types

import pytest
import torch
from reference import Around, both_routes, check_call, mlp, rand, same, same_gradients, train, twins

SHARED = {"batch_dims": {1: None}}


@dataclasses.dataclass(eq=False)
class Node:
    parent: object = None
    children: list = dataclasses.field(default_factory=list)
    value: object = None


def tree(depth, parent=None):
    node = Node(parent)
    node.children += [tree(depth - 1, node) for _ in range(3 * bool(depth))]
    return node


METADATA = {
    "numbers": lambda ids: {f"image{k}.png": k % 7 for k in ids},
    "tensors": lambda ids: {k: torch.tensor(1.5) for k in ids},
    "nested": lambda ids: {"mode": "a", **{f"id{k}": {"hard": k % 3 == 0} for k in ids}},
    "lists": lambda ids: {"boxes": {f"id{k}": [0] * 16 for k in ids}},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, SHARED])
@pytest.mark.parametrize("kind", METADATA)
def test_keys_that_change_cause_no_probes(sim, kind, options):
    passes = []
    model = sim.wrap(Around(lambda self, x, meta: passes.append(1) or self.net(x)), **options)
    for step in range(28):
        passes.clear() if step == 20 else None
        ids = torch.randperm(40)[: 3 + step % 4].tolist()
        meta = METADATA[kind](ids if step else [])
        model(rand(16, 6), meta)
    assert len(passes) == 2 * 8


@pytest.mark.parametrize("keys", [("mean", "total"), ("head1", "head2")])
def test_keys_that_choose_a_behaviour_are_told_apart(sim, keys):
    def body(self, x, options):
        each = self.net(x).square()
        return each.mean() if keys[0] in options else each.sum()

    (net, twin), x = twins(Around(body)), rand(16, 6)
    model = sim.wrap(net)
    for key in keys * 4:
        same(model.forward_backward(x, {key: True}), twin(x, {key: True}))


LARGE = {
    "dict": lambda n: {str(k): k for k in range(n)},
    "records": lambda n: [{"id": k, "tags": [k, (k, "a")]} for k in range(n)],
    "nested": lambda n: {"mode": "a", "table": collections.OrderedDict.fromkeys(range(n))},
    "with a tensor": lambda n: {"scale": torch.ones(()), **{str(k): [k] for k in range(n)}},
    "tree": lambda n: Node(None, [Node(None, [tree(2)]) for _ in range(n // 13)]),
}


def python_calls(job):
    calls = []
    sys.setprofile(lambda _, event, __: event == "call" and calls.append(1))
    try:
        job()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("options", [{}, SHARED])
@pytest.mark.parametrize("kind", LARGE)
def test_a_large_argument_is_not_walked(sim, kind, options):
    model, x = sim.wrap(Around(lambda self, x, data: self.net(x)), **options), rand(8, 6)

    def cost(data):
        return min(python_calls(lambda: model(x, data)) for _ in range(3))

    assert cost(LARGE[kind](5000)) < cost({"scale": torch.ones(())}) + 500


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, types.MappingProxyType, list])
def test_a_tensor_that_joins_a_large_argument_reaches_each_device(sim, kind):
    def body(self, x, table):
        return self.net(x) * table[700][0] + table[3][0]

    (net, twin), x, rows = twins(Around(body)), rand(8, 6), [[k] for k in range(1000)]
    table = rows if kind is list else kind(dict(enumerate(rows)))
    model = sim.wrap(net, **SHARED)
    for value in (2.0, rand(5), rand(5), 3):
        rows[700][0] = value
        check_call(model, twin, x, table)


@pytest.mark.filterwarnings("ignore:This call is split equally")  # the gains move its rows
def test_a_long_list_of_items_is_still_cut_or_named(sim):
    def body(self, x, meta):
        return self.net(x) * torch.tensor(meta["gains"], device=x.device)[: len(x), None]

    (net, twin), x, meta = twins(Around(body)), rand(200, 6), {"gains": list(range(200))}
    check_call(sim.wrap(net, batch_dims={"1.gains": "items"}), twin, x, meta)
    with pytest.warns(UserWarning, match="'1.gains' has 200 entries"):
        sim.wrap(net)(x, meta)


def test_a_cycle_with_no_tensor_arrives_as_it_is(rig):
    seen, root = [], tree(2)
    net = Around(lambda self, batch: seen.append(batch["tree"]) or self.net(batch["x"]))
    rig.wrap(net)({"x": rand(8, 6), "tree": root})
    assert seen and all(each is root for each in seen)


@both_routes
def test_a_tensor_in_a_cycle_reaches_each_device(rig, route):
    def body(self, x, root):
        leaf = root.children[2].children[0]
        assert leaf.parent.parent is root and root.value["root"] is root
        return self.net(x) * leaf.parent.parent.children[1].value

    (net, twin), x, root = twins(Around(body)), rand(8, 6), tree(2)
    root.value, root.children[1].value = {"root": root}, rand(5)
    model = rig.wrap(net, loss_fn=lambda out, y: out.mean(), max_micro_batch=2, **SHARED)
    train(model, route, x, root, target=x)
    twin(x, root).mean().backward()
    same_gradients(net, twin)


def test_a_dense_graph_is_visited_once(sim):
    nodes = [Node(value=torch.ones(())) for _ in range(30)]
    for node in nodes:
        node.children += nodes
    net, twin = twins(Around(lambda self, x, node: self.net(x) * node.children[7].value))
    check_call(sim.wrap(net), twin, rand(8, 6), nodes[0])


@pytest.mark.parametrize("cap", [None, 2])
def test_a_result_keeps_its_cycles(rig, cap):
    def body(self, x):
        root = tree(1)
        root.children[0].value = self.net(x)
        result = {"tree": root}
        result["self"] = result
        return result

    (net, twin), x = twins(Around(body, mlp())), rand(16, 6)
    result, expected = rig.wrap(net, max_micro_batch=cap)(x), twin(x)
    assert result["self"] is result and result["tree"].children[1].parent is result["tree"]
    for each in (result, expected):
        each["tree"].children[0].value.sin().sum().backward()
    same(result["tree"].children[0].value, expected["tree"].children[0].value)
    same_gradients(net, twin)
