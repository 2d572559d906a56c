"""A real Fabric, against the bare module on the CPU."""

import gc

import pytest
import simgpu
import torch
from models.available import library
from reference import mlp, rand, same, same_gradients, twins
from torch import nn
from torch.nn import functional as F

lightning = library("lightning")
BalancedStrategy = library("balancedp.integrations.lightning").BalancedStrategy
pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as a fallback


class Simulated(lightning.fabric.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass


def fabric_on(rig, **options):
    accelerator = Simulated() if rig.kind == "sim" else rig.kind
    devices = [rig.device(0), rig.device(1)]
    strategy = BalancedStrategy(parallel_devices=devices, shares=[3, 1], **options)
    fabric = lightning.Fabric(accelerator=accelerator, strategy=strategy)
    fabric.launch()
    return fabric


def padded():
    labels = torch.randint(5, (8,))
    labels[:4] = -100
    return rand(8, 6), labels


@pytest.mark.parametrize("loss_inside", [False, True])
def test_training_and_its_checkpoint(rig, loss_inside, tmp_path):
    fabric, (net, twin) = fabric_on(rig, loss_fn=F.cross_entropy), twins(mlp())
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
    reference = torch.optim.SGD(twin.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*padded()), batch_size=8)
    for _ in range(3):
        for x, y in fabric.setup_dataloaders(loader):
            fabric.backward(model(x, target=y) if loss_inside else F.cross_entropy(model(x), y))
            F.cross_entropy(twin(x.cpu()), y.cpu()).backward()
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
    assert fabric.strategy.wrapper.plan.sizes == (6, 2)

    fabric.save(tmp_path / "last.ckpt", {"model": model})
    bare, again = mlp(), fabric.setup(mlp())
    bare.load_state_dict(torch.load(tmp_path / "last.ckpt", map_location="cpu")["model"])
    fabric.load(tmp_path / "last.ckpt", {"model": again})
    for each in (net, bare, again):
        for parameter, expected in zip(each.parameters(), twin.parameters(), strict=True):
            same(parameter, expected)


class Steps(lightning.LightningModule):
    """Its two steps take the same arguments, and return a mean and a sum."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def energy(self, batch):
        return self(batch[0]).square().sum()


def test_step_methods_run_on_the_replicas(rig):
    fabric, (net, twin), batch = fabric_on(rig), twins(Steps()), padded()
    model = fabric.setup(net)
    model.mark_forward_method("energy")
    for _ in range(2):
        for name, reduce in (("training_step", torch.mean), ("energy", torch.sum)):
            loss, expected = reduce(getattr(model, name)(batch)), getattr(twin, name)(batch)
            assert fabric.strategy.wrapper.plan.sizes == (6, 2)
            same(loss, expected)
            fabric.backward(loss)
            expected.backward()
    same_gradients(net, twin)
    same(model(batch[0]), twin(batch[0]))


def test_a_step_that_raises_leaves_forward_as_it_was(rig):
    (net, twin), (x, y) = twins(Steps()), padded()
    model = fabric_on(rig).setup(net)
    with pytest.raises(RuntimeError, match="shapes"):
        model.training_step((x[:, :5], y))
    same(model(x), twin(x))


def test_fabrics_own_devices_and_mixed_precision():
    strategy, (net, twin), seen = BalancedStrategy(shares=[3, 1]), twins(mlp().float()), set()
    fabric = lightning.Fabric(
        accelerator="cpu", strategy=strategy, devices=2, precision="bf16-mixed"
    )
    model, x = fabric.setup(net), torch.randn(8, 6)
    net[2].register_forward_hook(lambda _, args, out: seen.add((len(out), out.dtype)))
    with torch.autocast("cpu", torch.bfloat16):
        expected = twin(x).float()
    same(model(x), expected, 1e-2)
    assert {(6, torch.bfloat16), (2, torch.bfloat16)} <= seen


def test_bad_setups_are_refused(sim):
    with pytest.raises(TypeError, match=r"device_ids.*devices="):
        BalancedStrategy(device_ids=[0, 1])
    with pytest.raises(TypeError, match=r"no option 'share'.*shares"):
        BalancedStrategy(share=[3, 1])
    with pytest.raises(TypeError, match="already wrapped"):
        fabric_on(sim).setup(sim.wrap(nn.Linear(2, 2)))


def test_the_plain_wrapper_in_a_single_device_fabric(rig):
    (net, twin), (x, y) = twins(mlp()), padded()
    accelerator = Simulated() if rig.kind == "sim" else rig.kind
    strategy = lightning.fabric.strategies.SingleDeviceStrategy(rig.device(0))
    fabric = lightning.Fabric(accelerator=accelerator, strategy=strategy)
    wrapper = rig.wrap(net, loss_fn=F.cross_entropy)
    fabric.backward(fabric.setup(wrapper)(x, target=y))
    F.cross_entropy(twin(x), y).backward()
    assert wrapper.plan.sizes == (6, 2)
    same_gradients(net, twin)


def test_a_pooled_module_that_is_too_large_for_the_first_device(sim, tmp_path):
    def build():
        module = Steps()
        module.net = nn.Sequential(
            nn.Linear(6, 64), *(nn.Linear(64, 64) for _ in range(16)), nn.Linear(64, 5)
        )
        return module.double()

    def owners():
        return [parameter.device for parameter in net.parameters()]

    gc.collect()
    # The weights alone take 526 KiB.
    simgpu.configure(0, memory=(500 << 10) + torch.accelerator.memory_allocated(0))
    fabric, (net, twin), (x, y) = fabric_on(sim, pool_memory=True), twins(build()), padded()
    model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
    reference, placed = torch.optim.Adam(twin.parameters()), owners()
    assert set(placed) == {sim.device(0), sim.device(1)}
    state = {"model": model, "optimizer": optimizer}
    for step in range(3):
        batch = fabric.to_device((x, y))
        fabric.backward(model.training_step(batch).mean())
        fabric.backward(model(batch[0]).square().mean())
        (twin.training_step((x, y)) + twin(x).square().mean()).backward()
        same_gradients(net, twin)
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
        if step == 1:
            fabric.save(tmp_path / "last.ckpt", state)
            fabric.load(tmp_path / "last.ckpt", state)
    assert fabric.strategy.wrapper.plan.sizes == (6, 2)
    assert owners() == placed
    for parameter, expected in zip(net.parameters(), twin.parameters(), strict=True):
        same(parameter, expected)
    same(fabric.to_device(twin)(batch[0]), model(batch[0]))
