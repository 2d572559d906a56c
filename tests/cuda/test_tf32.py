"""TF32 is off around every comparison, and is afterwards as the user had it."""

import threading

import pytest
import torch
from reference import Around, rand
from torch import backends, nn

from balancedp import BalancedDataParallel
from balancedp.hardware.precision import full_precision

cudnn, mkldnn = backends.cudnn, backends.mkldnn
SETTINGS = cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.matmul, mkldnn.conv, mkldnn.rnn


def precisions():
    return [setting.fp32_precision for setting in SETTINGS]


def is_off():
    return {"ieee", "none"}.issuperset(precisions())


def flag(read):
    try:
        return read()
    except RuntimeError:
        return "at odds with the newer settings"


def state():
    """This includes how each setting would follow a change of the global one."""
    reads = lambda: cudnn.allow_tf32, lambda: backends.cuda.matmul.allow_tf32
    found = [*map(flag, (*reads, torch.get_float32_matmul_precision))]
    found += backends.fp32_precision, cudnn.fp32_precision, precisions()
    for value in ("none", "ieee", "tf32"):
        with backends.flags(value):
            found.append(precisions())
    return found


@pytest.fixture(autouse=True)
def defaults():
    def reset():
        torch.set_float32_matmul_precision("highest")
        for setting in (backends, cudnn, *SETTINGS):
            setting.fp32_precision = "none"
        cudnn.allow_tf32 = True

    reset()
    yield
    reset()


@pytest.mark.parametrize(
    "script",
    [
        "",
        "cudnn.allow_tf32 = False",
        "backends.cuda.matmul.allow_tf32 = True",
        "torch.set_float32_matmul_precision('medium')",
        "backends.fp32_precision = 'tf32'",
        "backends.fp32_precision = 'ieee'",
        "backends.cuda.matmul.fp32_precision = 'tf32'",
        "cudnn.conv.fp32_precision = 'ieee'",
        "cudnn.fp32_precision = 'tf32'; cudnn.conv.fp32_precision = 'none'",
        "backends.fp32_precision = 'ieee'; backends.cuda.matmul.allow_tf32 = True",
        "mkldnn.conv.fp32_precision = 'bf16'",
    ],
)
def test_every_way_to_set_it_is_switched_off_and_restored(script):
    exec(script)
    before = state()
    with pytest.raises(KeyError), full_precision():
        assert is_off()
        raise KeyError
    assert state() == before


def coarse(self, x):
    """Under TF32, each batch size gets a kernel with rounding errors of its own."""
    return self.net(x) * (1 + 0.01 * len(x) * cudnn.allow_tf32)


@pytest.mark.filterwarnings("error::UserWarning")
def test_probes_and_verify_compare_without_it_and_training_keeps_it(rig):
    seen = []
    net = Around(lambda self, x: seen.append(is_off()) or coarse(self, x).sum())
    model, x = rig.wrap(net), rand(16, 6)
    model(x)
    assert model.plan.sizes == (12, 4) and seen[0] and seen[-2:] == [False, False]
    assert model.verify(x).ok and cudnn.allow_tf32


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_module_may_use_the_older_flags(sim):
    def body(self, x):
        with cudnn.flags(enabled=False):  # as transformers does around a CTC loss
            return self.net(x)

    torch.set_float32_matmul_precision("high")
    before = state()
    assert sim.wrap(Around(body), (0,), None).verify(rand(16, 6)).ok
    assert state() == before


def test_two_wrappers_whose_probes_overlap(sim):
    inside, first_done, seen = [threading.Event(), threading.Event()], threading.Event(), []

    def run(k):
        def body(self, x):  # the first probe begins, the second begins, the first ends
            if not inside[k].is_set():
                inside[k].set()
                (first_done if k else inside[1]).wait(10)
                seen.append(is_off())
            return self.net(x)

        sim.wrap(Around(body))(torch.zeros(8, 6, dtype=torch.float64))
        first_done.set()

    before, threads = state(), [threading.Thread(target=run, args=(k,)) for k in range(2)]
    threads[0].start()
    inside[0].wait(10)
    threads[1].start()
    for thread in threads:
        thread.join()
    assert seen == [True, True] and state() == before


@pytest.mark.gpu
@pytest.mark.parametrize(("fault", "sound"), [(0.0, True), (2e-3, False)])
def test_verify_tells_a_small_fault_from_cudnns_rounding(fault, sound):
    def body(self, x):
        output = self.net(x)
        return output + (output - output.detach()) * fault * (len(x) < 16)

    layers = [each for _ in range(6) for each in (nn.Conv2d(32, 32, 3, padding=1), nn.Tanh())]
    model = BalancedDataParallel(Around(body, nn.Sequential(*layers)).cuda(), [0, 0], shares=(3, 1))
    assert model.verify(torch.randn(16, 32, 16, 16)).ok == sound
    assert cudnn.conv.fp32_precision == "tf32"
