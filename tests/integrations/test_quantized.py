"""bitsandbytes' and torchao's weights give on two devices what they give on one."""

import copy
import pickle

import pytest
import simgpu
import torch
from reference import Rig, both_routes, same, same_gradients, train
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from balancedp import BalancedDataParallel
from balancedp import _torch_compat as compat
from balancedp.replica.quantized import move_in_place, parts_of, rebuilt
from balancedp.replica.replica import Replica
from balancedp.replica.snapshot import ModuleSnapshot

bnb = pytest.importorskip("bitsandbytes")
ao = pytest.importorskip("torchao.quantization")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FIRST, SECOND = (torch.device(index) for index in range(2))  # simulated, or under `-m gpu` real
CPU = torch.device("cpu")
SINGLE, HALF = 1e-6, 2e-3  # tolerances


@pytest.fixture(autouse=True)
def eager():
    """bitsandbytes compiles its kernels for the CPU, which takes seconds for each shape."""
    with torch.compiler.set_stance("force_eager"):
        yield


def four_bit(width=64, **options):
    return bnb.nn.Linear4bit(width, width, **{"quant_type": "nf4", **options})


def eight_bit(width=64, **options):
    return bnb.nn.Linear8bitLt(width, width, **{"has_fp16_weights": False, **options})


def used(layer):
    """An 8-bit layer's first pass moves the scales from its weight to its state."""
    layer.to(FIRST)(torch.randn(2, layer.in_features, device=FIRST))
    assert layer.weight.SCB is None
    return layer


def torchao(config, width=64):
    layer = nn.Linear(width, width)
    config.set_inductor_config = False  # or it would switch TF32 on for every later test
    ao.quantize_(layer, config)
    return layer


def torchao_nf4():
    """Its tensor notes its device among its settings."""
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    layer = nn.Linear(64, 64, device=FIRST)
    layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 64, 16), requires_grad=False)
    return layer


LAYERS = {
    "4-bit, double": four_bit,
    "4-bit, single": lambda: four_bit(quant_type="fp4", compress_statistics=False),
    "4-bit in floats": lambda: four_bit(quant_storage=torch.bfloat16),
    "8-bit": eight_bit,
    "8-bit, used": lambda: used(eight_bit()),
    "torchao int8": lambda: torchao(ao.Int8WeightOnlyConfig()),
    "torchao float8": lambda: torchao(ao.Float8WeightOnlyConfig()),
    "torchao nf4": torchao_nf4,
}
MAIN = ["4-bit, double", "8-bit", "torchao int8"]
every_kind = pytest.mark.parametrize("kind", LAYERS)
main_kinds = pytest.mark.parametrize("kind", MAIN)


class Net(nn.Module):
    """The gradient of `gain` passes through the layer, whose inputs no split can round apart."""

    def __init__(self, layer, reentrant=None):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(layer.in_features) + 0.5)
        self.layer, self.head, self.reentrant = layer, nn.Linear(layer.out_features, 3), reentrant

    def forward(self, x):
        x = x * self.gain
        if self.reentrant is None:
            return self.head(self.layer(x).tanh())
        return self.head(checkpoint(self.layer, x, use_reentrant=self.reentrant).tanh())


def pair(make, device=FIRST, **options):
    """Each is made anew, since the libraries' copies are under test too."""
    nets = []
    for _ in range(2):
        torch.manual_seed(0)
        nets.append(Net(make(), **options).to(device))
    return nets


def batch(width=64, device=FIRST):
    return torch.randn(8, width).to(device), torch.randn(8, 3).to(device)


def check_step(model, twin, route="call", tolerance=SINGLE):
    x, y = batch(twin.layer.in_features, twin.gain.device)
    model.zero_grad(), twin.zero_grad()
    expected = nn.functional.mse_loss(twin(x), y)
    expected.backward()
    same(train(model, route, x, target=y), expected, tolerance)
    same_gradients(model.module, twin, tolerance)


def wrap(rig, net, **options):
    return rig.wrap(net, loss_fn=nn.MSELoss(), **options)


@both_routes
@pytest.mark.parametrize("micro_batch", [None, 2])
@every_kind
def test_gradients_are_those_of_one_device(sim, kind, micro_batch, route):
    net, twin = pair(LAYERS[kind])
    model = wrap(sim, net, max_micro_batch=micro_batch)
    for _ in range(2):
        check_step(model, twin, route)
    assert simgpu.stats(1).ops


@both_routes
@pytest.mark.parametrize("reentrant", [False, True])
@main_kinds
def test_checkpoints(sim, kind, reentrant, route):
    net, twin = pair(LAYERS[kind], reentrant=reentrant)
    check_step(wrap(sim, net, max_micro_batch=4), twin, route)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@every_kind
def test_evaluation_and_then_training(sim, kind, mode):
    net, twin = pair(LAYERS[kind])
    model, (x, _) = wrap(sim, net).eval(), batch()
    with torch.no_grad():
        expected = twin.eval()(x)
    with mode():
        same(model(x), expected, SINGLE)
    check_step(model, twin)


def test_verify_is_as_strict_where_packed_weights_look_like_floats(sim):
    model = wrap(sim, pair(LAYERS["4-bit in floats"])[0])
    model.module.register_forward_hook(lambda _, args, out: out + out.mean(0) / 50)
    x, y = batch()
    verdict = model.verify(x, target=y)
    assert not verdict.ok and verdict.gradient_error < 0.05  # bfloat16 would allow that much


@every_kind
def test_verify_agrees_at_a_tolerance_that_means_something(sim, kind):
    x, y = batch()
    model = wrap(sim, pair(LAYERS[kind])[0])
    verdict = model.verify(x, target=y)
    assert verdict.ok and verdict.gradient_error < SINGLE
    model.module.register_forward_hook(lambda _, args, out: out + out.mean(0))
    assert not model.verify(x, target=y).ok


@pytest.mark.parametrize("kind", [*MAIN, "4-bit in floats"])
def test_one_device_and_cpu_workers(rig, kind):
    for devices in (0,), (0, 1):
        net, twin = pair(LAYERS[kind], rig.device(0))
        model = wrap(rig, net, device_ids=devices, shares=None)
        for route in "call", "forward_backward", "call":
            check_step(model, twin, route)


@both_routes
@pytest.mark.parametrize("micro_batch", [None, 2])
@pytest.mark.parametrize("trained", [False, True])
def test_a_bias_of_another_dtype_than_the_layer_computes_in(sim, trained, micro_batch, route):
    net, twin = pair(lambda: four_bit(compute_dtype=torch.bfloat16))
    for each in net, twin:
        each.layer.bias.requires_grad_(trained)
    before, model = net.layer.bias.detach().clone(), wrap(sim, net, max_micro_batch=micro_batch)
    for _ in range(2):
        x, y = batch()
        model.zero_grad(), twin.zero_grad()
        expected = nn.functional.mse_loss(twin(x), y)
        expected.backward()
        same(train(model, route, x, target=y), expected, HALF)
        same(net.gain.grad, twin.gain.grad, HALF / 10)
        same(net.head.weight.grad, twin.head.weight.grad, HALF)
        if trained:  # each piece's sum is rounded to bfloat16
            same(net.layer.bias.grad, twin.layer.bias.grad.float(), HALF / 2)
    same(net.layer.bias, before, 0)


@both_routes
@main_kinds
def test_autocast(sim, kind, route):
    net, twin = pair(LAYERS[kind])
    model, (x, y) = wrap(sim, net, max_micro_batch=4), batch()
    with torch.autocast("sim", torch.bfloat16):
        expected = nn.functional.mse_loss(twin(x), y)
        loss = model(x, target=y) if route == "call" else model.forward_backward(x, target=y)
    expected.backward()
    if route == "call":
        loss.backward()
    same(loss, expected, HALF)
    same_gradients(net, twin, HALF)


@both_routes
@pytest.mark.parametrize("device_ids", [(0,), (0, 1)])
def test_a_torchao_weight_as_a_buffer(sim, device_ids, route):
    def make():
        layer = torchao(ao.Int8WeightOnlyConfig())
        weight = layer.to(FIRST).weight.detach()
        del layer.weight
        layer.register_buffer("weight", weight)
        return layer

    net, twin = pair(make)
    model = wrap(sim, net, device_ids=device_ids, shares=None, max_micro_batch=2)
    for _ in range(2):
        check_step(model, twin, route)


def test_outliers_are_found_in_each_piece(sim):
    net, twin = pair(lambda: used(eight_bit(threshold=2.0)))
    x, _ = batch()
    same(sim.wrap(net)(x), torch.cat([twin(x[:6]), twin(x[6:])]), SINGLE)
    assert len(twin.layer.state.idx)


@both_routes
def test_a_trainable_8_bit_weight(route):
    """Only the CPU's path can run here: the other has a kernel that only CUDA has."""
    net, twin = pair(lambda: eight_bit(has_fp16_weights=True), CPU)
    net(batch(device=CPU)[0])  # its state now has a quantized copy, which must not be used
    model = wrap(Rig("cpu"), net, max_micro_batch=4)
    for _ in range(2):
        with torch.no_grad():
            net.layer.weight.mul_(1.5), twin.layer.weight.mul_(1.5)
        check_step(model, twin, route)
    x, y = batch(device=CPU)
    assert model.verify(x, target=y).ok
    assert net.layer.weight.grad.any()


@pytest.mark.parametrize("layer", ["EmbeddingNF4", "Embedding8bit"])
def test_embeddings(sim, layer):
    net = getattr(bnb.nn, layer)(32, 64).to(FIRST)
    tokens = torch.randint(32, (8, 5)).to(FIRST)
    same(sim.wrap(net)(tokens), net(tokens), 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("kind", [*MAIN, "4-bit in floats", "8-bit, used"])
def test_copies_of_a_wrapper(sim, kind, duplicate):
    net, twin = pair(LAYERS[kind])
    vars(net.layer).pop("extra_repr", None)  # torchao's cannot be pickled
    model = wrap(sim, net)
    check_step(model, twin)
    check_step(duplicate(model), twin)


@pytest.mark.parametrize("make", [four_bit, eight_bit])
def test_weights_are_quantized_by_moving_the_wrapper(make):
    torch.manual_seed(0)
    net, twin = Net(make()), pair(make)[0]
    model = BalancedDataParallel(net, [FIRST, SECOND], shares=(3, 1), loss_fn=nn.MSELoss())
    with pytest.raises(RuntimeError, match="must be on device_ids"):
        model(batch()[0])
    assert net.layer.weight.dtype == torch.float32
    check_step(model.to(FIRST), twin)


def scales_of(layer):
    """The result is an object, and the name of its attribute that has the scales."""
    if hasattr(layer, "state"):
        return layer.state if layer.weight.SCB is None else layer.weight, "SCB"
    if hasattr(layer, "quant_state"):
        return layer.weight.quant_state.state2, "absmax"
    return layer.weight, "scale"


def replace_scales(layer):
    holder, name = scales_of(layer)
    setattr(holder, name, 2 * getattr(holder, name))


def edit_scales(layer):
    getattr(*scales_of(layer)).data.mul_(2)


def replace_data(layer):
    if hasattr(layer.weight, "qdata"):
        layer.weight.qdata = layer.weight.qdata.flip(0)
        return
    layer.weight.data = layer.weight.data.flip(0)
    if hasattr(layer, "state"):
        scales_of(layer)[0].CB = layer.weight.data


def replace_weight(layer):
    torch.manual_seed(1)
    if hasattr(layer.weight, "qdata"):
        layer.weight = torchao(ao.Int8WeightOnlyConfig(), 1024).to(FIRST).weight
    else:
        layer.weight = (eight_bit if hasattr(layer, "state") else four_bit)(1024).to(FIRST).weight


@pytest.mark.parametrize(
    "make",
    [
        lambda: four_bit(1024, bias=False),
        lambda: eight_bit(1024, bias=False),
        lambda: torchao(ao.Int8WeightOnlyConfig(), 1024),
    ],
    ids=MAIN,
)
def test_parts_stay_on_their_device_until_they_change(sim, make):
    simgpu.configure(1, link_bytes_per_s=1e8)
    net, twin = pair(make)
    model = wrap(sim, net)
    for _ in range(3):
        simgpu.reset_stats()
        check_step(model, twin, tolerance=1e-5)
    assert 0 < simgpu.stats(1).bytes_in < 64 << 10
    for change in replace_scales, edit_scales, replace_data, replace_weight:
        change(net.layer), change(twin.layer)
        check_step(model, twin, tolerance=1e-5)


@every_kind
def test_a_snapshot_has_ordinary_tensors_and_lasts(kind):
    net, _ = pair(LAYERS[kind])
    snapshot = ModuleSnapshot(net, None, FIRST)
    assert snapshot.params.ordinary and snapshot.describes(net, None)
    parts = parts_of(net.layer.weight, net.layer)
    assert len(snapshot.params) == 4 + len(parts) == len({p.data_ptr() for p in snapshot.params})
    assert {p.data_ptr() for p in parts} < {p.data_ptr() for p in snapshot.params}


@every_kind
def test_each_part_is_waited_for_before_it_is_read(kind):
    net, twin = pair(LAYERS[kind])
    snapshot, (x, _) = ModuleSnapshot(net, None, FIRST), batch()
    params = [torch.zeros_like(p) for p in snapshot.params]
    replica = Replica(snapshot, params, [])
    replica.wait_on_use(lambda k: params[k].data.copy_(snapshot.params[k].detach()))
    same(replica.module(x), twin(x), 0)


class StandIn(torch.Tensor):
    """A stand-in has no memory, and notes each operation that needs its values."""

    @staticmethod
    def __new__(cls, values, reads):
        tensor = compat.without_storage(cls, values, values.device)
        tensor.values, tensor.reads = values, reads
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].values, args[0].reads)

        def read(tensor):
            tensor.reads.append(func)
            return tensor.values

        args, kwargs = tree_map_only(cls, read, (args, kwargs or {}))
        return func(*args, **kwargs)


@every_kind
def test_a_replica_is_built_around_stand_ins_without_reading_them(kind):
    net, twin = pair(LAYERS[kind])
    snapshot, (x, _), reads = ModuleSnapshot(net, None, FIRST), batch(), []
    params = [p.detach().to(SECOND) for p in snapshot.params]
    for k in snapshot.params.frozen:
        params[k] = StandIn(params[k], reads)
    replica = Replica(snapshot, params, [])
    weight, original = replica.module.layer.weight, type(net.layer.weight)
    assert isinstance(weight, original) and type(weight).__name__ == original.__name__
    assert weight.device == SECOND and not reads
    same(replica.module(x.to(SECOND)), twin(x), 0)
    assert reads


@main_kinds
def test_a_weight_is_rebuilt_around_other_parts(kind):
    net, twin = pair(LAYERS[kind])
    layer, (x, _) = net.layer, batch()
    weight = rebuilt(layer.weight, [part.to(SECOND) for part in parts_of(layer.weight)])
    assert type(weight) is type(layer.weight)
    assert {part.device for part in parts_of(layer.weight)} == {FIRST}
    layer.weight, layer.bias.data = weight, layer.bias.data.to(SECOND)
    same(layer(x.to(SECOND)), twin.layer(x), 0)


@every_kind
@pytest.mark.parametrize("moved_before", [False, True])
def test_a_weight_moves_in_place(kind, moved_before):
    twin, (x, _) = pair(LAYERS[kind])[0].layer, batch()
    torch.manual_seed(0)
    layer = LAYERS[kind]().to(FIRST) if moved_before else LAYERS[kind]()
    weight = layer.weight
    for param in layer.parameters():
        move_in_place(param, SECOND, layer)
    assert layer.weight is weight and isinstance(weight, nn.Parameter)
    assert {part.device for part in parts_of(weight, layer)} == {SECOND}
    same(layer(x.to(SECOND)), twin(x), 0)


def test_an_ordinary_weight_is_its_own_part_and_moves_with_its_gradient():
    weight, other = nn.Parameter(torch.ones(3, device=FIRST)), torch.zeros(3)
    weight.grad = torch.full_like(weight, 2)
    assert parts_of(weight)[0] is weight and rebuilt(weight, [other]) is other
    move_in_place(weight, SECOND)
    assert weight.device == weight.grad.device == SECOND and weight.grad.tolist() == [2, 2, 2]


def test_a_trainable_8_bit_weight_leaves_no_quantized_copy_behind():
    layer = eight_bit(has_fp16_weights=True)
    layer(batch(device=CPU)[0]).sum().backward()
    assert layer.state.CB is not None
    move_in_place(layer.weight, SECOND, layer)
    assert layer.weight.device == layer.weight.grad.device == SECOND
    assert layer.state.CB is layer.state.SCB is None


def test_a_trainable_wrapper_moves_with_its_gradient():
    weight = nn.Parameter(TwoTensor(torch.ones(3), torch.zeros(3)))
    (2 * weight).sum().backward()
    move_in_place(weight, SECOND)
    assert weight.requires_grad and isinstance(weight, nn.Parameter)
    assert weight.device == weight.a.device == weight.grad.device == SECOND
    assert weight.a.tolist() == [1, 1, 1] and weight.grad.a.tolist() == [2, 2, 2]


def test_a_wrapper_that_insists_on_its_device_is_refused(sim, monkeypatch):
    net, _ = pair(LAYERS["torchao int8"])
    weight = net.layer.weight
    monkeypatch.setattr(type(weight), "__tensor_unflatten__", lambda *_: weight)
    with pytest.raises(TypeError, match="says that it is on sim:0"):
        sim.wrap(net)(batch()[0])


@main_kinds
def test_layers_that_share_a_weight_send_it_once(sim, kind):
    def tied():
        first, second = LAYERS[kind]().to(FIRST), LAYERS[kind]().to(FIRST)
        second.weight, second.state = first.weight, getattr(first, "state", None)
        layers = nn.Sequential(first, second)
        layers.in_features = layers.out_features = 64
        return layers

    net, twin = pair(tied)
    check_step(wrap(sim, net), twin)
    packed = [p for p in ModuleSnapshot(net, None, FIRST).params if p.numel() >= 2048]
    assert len(packed) == 1


def test_an_8_bit_weight_does_not_move_without_its_scales():
    with pytest.raises(ValueError, match="on its layer"):
        move_in_place(used(eight_bit()).weight, SECOND)


def qlora(checkpoints):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, use_cache=False, **sizes)
    llama = transformers.LlamaForCausalLM(config)
    for parent in list(llama.model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, four_bit(bias=False))
    llama.to(FIRST).is_loaded_in_4bit = True
    options = {"use_reentrant": False}
    peft.prepare_model_for_kbit_training(llama, checkpoints, options)
    lora = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    net = peft.get_peft_model(llama, lora)
    assert type(llama.model.layers[0].mlp.up_proj).__module__ == "peft.tuners.lora.bnb"
    return net.train()


@both_routes
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_llama_with_a_4_bit_base_and_a_lora(sim, checkpoints, route):
    net, twin = qlora(checkpoints), qlora(checkpoints)
    tokens = torch.randint(32, (8, 6)).to(FIRST)
    labels = tokens.masked_fill(torch.rand(8, 6).to(FIRST) < 0.3, -100)
    expected = twin(input_ids=tokens, labels=labels).loss
    expected.backward()
    model = sim.wrap(net, max_micro_batch=4 if checkpoints else None)
    if route == "call":
        loss = model(input_ids=tokens, labels=labels).loss.mean()
        loss.backward()
    else:
        loss = model.forward_backward(input_ids=tokens, labels=labels)
    same(loss, expected, SINGLE)
    same_gradients(net, twin, SINGLE)
