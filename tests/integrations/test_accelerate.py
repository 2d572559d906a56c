"""Scripts under the real accelerate, in one process and on two ranks, against one CPU's loop."""

import contextlib
import copy
import functools
import itertools
import os
import re
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import simgpu
import torch
import torch.distributed as dist
from distributed.ranks import Pool, on_ranks
from models.available import library
from reference import Around, mlp, rand, same, same_gradients
from torch import nn
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset

from balancedp import BalancedDataParallel, BalancedDistributedDataParallel
from balancedp.distributed.shares import RankShares

accelerate = library("accelerate")
BalancedAccelerator = library("balancedp.integrations.accelerate").BalancedAccelerator
Configuration = accelerate.DataLoaderConfiguration
pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as a fallback

EXAMPLE = Path(__file__).parents[2] / "examples/accelerate_loop.py"
BATCH = 4  # for each of two devices


@pytest.fixture(scope="module")
def pool():
    with contextlib.closing(Pool()) as processes:
        yield processes


def forget():
    """accelerate keeps its state in globals."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def fresh_accelerate():
    with mock.patch.dict(os.environ):
        yield
    forget()


def in_one_process(rig, **options):
    forget()
    if rig.kind != "cpu":
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(rig.device(0))
    options = {"device_ids": [rig.device(0), rig.device(1)], "shares": [3, 1]} | options
    return BalancedAccelerator(cpu=rig.kind == "cpu", **options)


def launched(body):
    """The test runs on two ranks, with a launcher's variables."""

    @functools.wraps(body)
    def with_variables(rank, **parameters):
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
        place |= {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        with mock.patch.dict(os.environ, place, OMP_NUM_THREADS="1"), warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            forget()
            body(rank, **parameters)

    return on_ranks(2)(with_variables)


def on_a_rank(**options):
    forget()
    return BalancedAccelerator(cpu=True, **{"shares": [3, 1], "reduction": "mean"} | options)


def samples(count):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 6, dtype=torch.float64, generator=generator)
    return TensorDataset(x, torch.randint(5, (count,), generator=generator), torch.arange(count))


def shuffled(dataset, size, **options):
    generator = torch.Generator().manual_seed(2)
    return DataLoader(dataset, size, shuffle=True, generator=generator, **options)


def same_weights(module, twin, tolerance=1e-9):
    for p, q in zip(module.parameters(), twin.parameters(), strict=True):
        same(p, q, tolerance)


def parts(size, count=33, **options):
    """With 33 samples, the last batch leaves a device without any."""
    torch.manual_seed(0)
    net, loader = mlp(), shuffled(samples(count), size, **options)
    optimizer = torch.optim.SGD(net.parameters(), 0.3, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return {"model": net, "optimizer": optimizer, "loader": loader, "scheduler": scheduler}


def on_one_device(**options):
    """The schedule counts the script's own batches, of which a step has two."""
    net, optimizer, loader, scheduler = parts(2 * BATCH, **options).values()
    seen, norms = [], []
    for _ in range(2):
        for k, (x, y, index) in enumerate(loader, 1):
            (F.cross_entropy(net(x), y) / 2).backward()
            seen.append(index.tolist())
            if k % 2 == 0 or k == len(loader):
                norms.append(nn.utils.clip_grad_norm_(net.parameters(), 0.6).item())
                optimizer.step()
                scheduler.step(), scheduler.step()
                optimizer.zero_grad()
    assert min(norms) < 0.6 < max(norms)
    return net, seen, norms


def script(accelerator, order, **options):
    made = parts(BATCH, **options)
    for names in order:
        prepared = accelerator.prepare(*(made[name] for name in names))
        made.update(zip(names, prepared if len(names) > 1 else [prepared], strict=True))
    model, optimizer, loader, scheduler = made.values()
    seen, norms, splits = [], [], []
    for _ in range(2):
        for x, y, index in loader:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(x), y))
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.6).item())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            seen.append(accelerator.gather_for_metrics(index).tolist())
            splits.append(model.plan.sizes)
    twin, expected, expected_norms = on_one_device(**options)
    assert seen == expected and len(loader) == len(seen) / 2
    assert norms == pytest.approx(expected_norms, rel=1e-9)
    assert accelerator.unwrap_model(model) is model.module
    same_weights(model, twin)
    return splits


TOGETHER = [["model", "optimizer", "loader", "scheduler"]]
ORDERS = [
    TOGETHER,
    [["loader"], ["optimizer"], ["scheduler"], ["model"]],
    [["scheduler", "optimizer"], ["model"], ["loader"]],
]


@pytest.mark.parametrize("order", ORDERS)
def test_a_script_in_one_process(rig, order):
    splits = script(in_one_process(rig, gradient_accumulation_steps=2), order)
    assert splits[:4] == [(6, 2)] * 4


@launched
def test_a_script_on_ranks(rank):
    for order in ORDERS:
        splits = script(on_a_rank(gradient_accumulation_steps=2), order)
        assert splits == [*[(6, 2)] * 4, (1, 0)] * 2
    script(on_a_rank(gradient_accumulation_steps=2), TOGETHER, drop_last=True, count=41)


@launched
def test_ranks_rebalance_under_a_loader_with_workers(rank):
    """The planner's answer is fixed, so no clock decides the split."""
    accelerator = on_a_rank(gradient_accumulation_steps=2, shares=None)
    with mock.patch.object(RankShares, "observe", lambda self, *_, **__: self.propose([3, 1])):
        splits = script(accelerator, TOGETHER, count=97, num_workers=1, persistent_workers=True)
    assert splits[0] == (4, 4) and splits[-2] == (6, 2)


def test_it_uses_every_device_by_default(sim):
    accelerator = in_one_process(sim, device_ids=None, shares=None)
    model, loader = accelerator.prepare(mlp(), DataLoader(samples(32), BATCH))
    model(next(iter(loader))[0])
    assert (accelerator.num_devices, len(loader)) == (4, 2)
    assert (len(model.plan.sizes), sum(model.plan.sizes)) == (4, 16)


def own_losses(self, x, y):
    logits = self.net(x)
    total = F.cross_entropy(logits, y, reduction="sum")
    return {"loss": F.cross_entropy(logits, y), "total": total, "logits": logits}


def test_a_models_own_scalars_are_the_whole_batchs(rig):
    net, (x, y, _) = Around(own_losses), samples(8)[:]
    y[:3], twin, accelerator = -100, copy.deepcopy(net), in_one_process(rig)
    output = accelerator.prepare(net)(x.to(accelerator.device), y.to(accelerator.device))
    expected = twin(x, y)
    for key, value in expected.items():
        same(output[key], value)
    accelerator.backward(output["loss"])
    expected["loss"].backward()
    same_gradients(net, twin)


def test_a_scalar_that_couples_samples_is_averaged_with_a_warning(sim):
    net, x = Around(lambda self, x: self.net(x).logsumexp((0, 1))), rand(8, 6)
    twin, accelerator = copy.deepcopy(net), in_one_process(sim, shares=None)
    with pytest.warns(UserWarning, match="the output"):
        loss = accelerator.prepare(net)(x.to(accelerator.device))
    same(loss, (twin(x[:4]) + twin(x[4:])) / 2)


def check_mixed_precision(accelerator, dtype):
    def body(self, x):
        output = self.net(x)
        assert output.dtype == dtype
        return output

    net, dataset = Around(body).float(), samples(8)
    twin, optimizer = copy.deepcopy(net), torch.optim.SGD(net.parameters(), 1.0)
    model, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(dataset, BATCH))
    for x, y, _ in loader:
        output = model(x.float())
        accelerator.backward(F.cross_entropy(output, y))
    accelerator.unscale_gradients()
    with torch.autocast("cpu", dtype):
        expected = twin(dataset[:][0].float())
    F.cross_entropy(expected.float(), dataset[:][1]).backward()
    assert output.dtype == torch.float32 and model.plan.sizes == (6, 2)
    same_gradients(net, twin, torch.finfo(dtype).eps / 2)
    assert accelerator.unwrap_model(model)(x.float()).dtype == torch.float32


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_in_one_process(sim, precision, monkeypatch):
    if precision == "fp16" and accelerate.__version__.startswith("1.15."):
        pytest.skip("accelerate 1.15 refuses fp16 on a simulated device")
    monkeypatch.setattr("accelerate.accelerator.is_bf16_available", lambda *_: True)
    scaler = functools.partial(torch.amp.GradScaler, "sim", init_scale=256)
    monkeypatch.setattr("accelerate.accelerator.get_grad_scaler", lambda *_: scaler())
    dtype = torch.bfloat16 if precision == "bf16" else torch.float16
    check_mixed_precision(in_one_process(sim, mixed_precision=precision), dtype)


@launched
def test_mixed_precision_on_ranks(rank):
    check_mixed_precision(on_a_rank(mixed_precision="bf16"), torch.bfloat16)


def test_pooled_memory_saves_and_resumes(sim, tmp_path):
    def build():
        torch.manual_seed(0)
        layers = [nn.Linear(6, 512), *(nn.Linear(512, 512) for _ in range(4)), nn.Linear(512, 5)]
        net = nn.Sequential(*layers).double()
        return net, torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)

    dataset = samples(8)
    twin, plain = build()
    for step in range(2):
        accelerator = in_one_process(sim, pool_memory=True)
        model, optimizer, loader = accelerator.prepare(*build(), DataLoader(dataset, BATCH))
        if step:
            accelerator.load_state(tmp_path)
        for x, y, _ in loader:
            accelerator.backward(F.cross_entropy(model(x), y))
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        accelerator.save_state(tmp_path)
        plain.zero_grad()
        F.cross_entropy(twin(dataset[:][0]), dataset[:][1]).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        plain.step()
    assert {p.device for p in model.parameters()} == {sim.device(0), sim.device(1)}
    same_weights(model, twin)


def masked(self, x, attention_mask):
    return (self.net(x) * attention_mask[..., None]).sum(1)


def check_trimming(accelerator):
    net, x, mask = Around(masked), rand(8, 64, 6), torch.arange(64) < torch.arange(1, 9)[:, None]
    twin, widths = copy.deepcopy(net), []
    net.net.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    model, loader = accelerator.prepare(net, DataLoader(TensorDataset(x, mask), BATCH))
    for own, own_mask in loader:
        accelerator.backward(model(own, attention_mask=own_mask).sin().mean())
    twin(x, mask).sin().mean().backward()
    same_gradients(net, twin)
    assert widths[-1] < 64


def test_trim_padding_in_one_process(sim):
    check_trimming(in_one_process(sim, trim_padding=True))


@launched
def test_trim_padding_on_ranks(rank):
    check_trimming(on_a_rank(trim_padding=True))


def lora_unet():
    diffusers, peft = library("diffusers"), library("peft")
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        **{"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 2},
        **{"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",)},
        **{"mid_block_type": None, "cross_attention_dim": 8, "attention_head_dim": 2},
    ).requires_grad_(False)
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    unet.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights="gaussian"))
    return unet


def lora_script(accelerator, size, folder=None, stop=None, resume=0):
    """This follows diffusers' train_text_to_image_lora.py, with the noise in the dataset."""
    diffusers, unet = library("diffusers"), lora_unet()
    latents, noises = torch.randn(2, 25, 4, 4, 4)
    dataset = TensorDataset(latents, noises, torch.randint(1000, (25,)), torch.randn(25, 3, 8))
    noising, trained = diffusers.DDPMScheduler(), [p for p in unet.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(trained, 2.0, momentum=0.5)
    length = 4 * accelerator.num_processes
    scheduler = diffusers.get_scheduler("linear", optimizer, 1, 0, length)
    unet, optimizer, loader, scheduler = accelerator.prepare(
        unet, optimizer, DataLoader(dataset, size, shuffle=True), scheduler
    )
    if resume:
        accelerator.load_state(folder)
    step, rows = resume, []
    for epoch in range(2):
        unet.train()
        loader.set_epoch(epoch)
        for latent, noise, time, text in accelerator.skip_first_batches(
            loader, resume * (not epoch)
        ):
            with accelerator.accumulate(unet):
                noisy = noising.add_noise(latent, noise, time)
                loss = F.mse_loss(unet(noisy, time, text, return_dict=False)[0], noise)
                mean = accelerator.gather(loss.repeat(size)).mean().item()
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(trained, 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            step += 1
            rows.append((mean, len(latent)))
            if step == stop:
                accelerator.save_state(folder)
                if dist.is_initialized():
                    dist.barrier()  # accelerate 1.15's own would look for simulated devices
                return unet, rows
    return unet, rows


LORA = {
    "gradient_accumulation_steps": 2,
    "dataloader_config": Configuration(use_seedable_sampler=True, data_seed=3),
}


@functools.cache
def lora_on_one_device():
    """The result is plain data, so that a rank can be given it."""
    with mock.patch.dict(os.environ):
        os.environ.pop("ACCELERATE_TORCH_DEVICE", None)
        forget()
        unet, rows = lora_script(accelerate.Accelerator(cpu=True, **LORA), 2 * BATCH)
    start = lora_unet().state_dict()
    assert max((unet.state_dict()[key] - value).abs().max() for key, value in start.items()) > 1e-2
    return {key: value.numpy() for key, value in unet.state_dict().items()}, rows


def check_lora(build, folder, expected):
    weights, expected_rows = expected
    _, before = lora_script(build(), BATCH, folder, stop=2)
    saved = library("safetensors.torch").load_file(folder / "model.safetensors")
    assert saved.keys() == weights.keys()
    unet, after = lora_script(build(), BATCH, folder, resume=2)
    for key, value in unet.module.state_dict().items():
        same(value, torch.from_numpy(weights[key]), 1e-5)
    losses, sizes = zip(*before, *after, strict=True)
    assert losses == pytest.approx([loss for loss, _ in expected_rows], rel=1e-5)
    return sizes


def test_a_diffusers_lora_script_in_one_process(sim, tmp_path):
    expected = lora_on_one_device()
    simgpu.configure(1, slowdown=3)
    with pytest.warns(UserWarning, match="step_scheduler_per_device") as caught:
        check_lora(lambda: in_one_process(sim, **LORA), tmp_path, expected)
    assert len(caught) == 2


@launched
def lora_on_ranks(rank, folder, expected):
    sizes = check_lora(lambda: on_a_rank(**LORA), folder, expected)
    assert sizes == (*[(6, 2)[rank]] * 3, 1) * 2


def test_a_diffusers_lora_script_on_ranks(pool, tmp_path):
    lora_on_ranks(pool, 2, folder=tmp_path, expected=lora_on_one_device())


@pytest.mark.parametrize(("per_device", "steps"), [(True, 2), (False, 1)])
def test_the_script_can_say_how_its_scheduler_counts(sim, per_device, steps):
    accelerator = in_one_process(sim, step_scheduler_per_device=per_device)
    assert accelerator.num_processes == 1
    _, optimizer, _, scheduler = accelerator.prepare(*parts(BATCH).values())
    optimizer.step()
    scheduler.step()
    assert scheduler.get_last_lr() == pytest.approx([0.3 * 0.9**steps])


def test_a_scheduler_sized_by_the_prepared_loader_advances_once(sim):
    accelerator, (_, optimizer, loader, _) = in_one_process(sim), parts(BATCH).values()
    optimizer, loader = accelerator.prepare(optimizer, loader)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer.optimizer, 1, 0, len(loader))
    with pytest.warns(UserWarning, match="prepared loader.*step_scheduler_per_device"):
        scheduler = accelerator.prepare(scheduler)
    optimizer.step()
    scheduler.step()
    assert scheduler.get_last_lr() == pytest.approx([0.3 * 4 / 5])


def test_a_scheduler_advances_once_for_a_batch_that_was_not_joined(sim):
    accelerator = in_one_process(sim)
    _, optimizer, _, scheduler = accelerator.prepare(*parts(BATCH).values())
    with pytest.warns(UserWarning, match="A step has one batch"):
        loader = accelerator.prepare(DataLoader(samples(8), batch_sampler=[[0, 1], [2, 3, 4]]))
    for _ in loader:
        optimizer.step()
        scheduler.step()
    assert scheduler.get_last_lr() == pytest.approx([0.3 * 0.9**2])


def test_split_batches_keeps_the_loaders_size(sim):
    accelerator = in_one_process(sim, dataloader_config=Configuration(split_batches=True))
    _, optimizer, loader, scheduler = accelerator.prepare(*parts(BATCH).values())
    optimizer.step()
    scheduler.step()
    assert len(next(iter(loader))[0]) == BATCH and scheduler.get_last_lr() == [0.3 * 0.9]


@launched
def test_a_stateful_loader_resumes_on_ranks(rank, tmp_path):
    warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # from torchdata

    def run(stop=None, resume=False):
        accelerator = on_a_rank(dataloader_config=Configuration(use_stateful_dataloader=True))
        model, loader = accelerator.prepare(mlp(), DataLoader(samples(33), BATCH, shuffle=True))
        if resume:
            accelerator.load_state(tmp_path)
        seen = []
        for x, _, index in itertools.chain(loader, loader):
            accelerator.backward(model(x).mean())
            seen.append(accelerator.gather_for_metrics(index).tolist())
            if len(seen) == stop:
                accelerator.save_state(tmp_path)
                dist.barrier()
        return seen

    for stop in (2, 5):
        whole = run(stop)
        assert whole[:5] != whole[5:] and run(resume=True) == whole[stop:]


def test_a_repeated_loss_counts_for_the_whole_batch_in_one_process(sim):
    accelerator, dataset = in_one_process(sim), samples(19)
    losses, hits = [], []
    for x, _, _ in accelerator.prepare(DataLoader(dataset, BATCH)):
        losses.append(accelerator.gather_for_metrics(x.mean().repeat(BATCH)))
        hits.append(accelerator.gather_for_metrics(torch.ones(len(x) // 2)))
    same(torch.cat(losses).mean(), dataset[:][0].mean())
    assert list(map(len, hits)) == [4, 4, 1]


@launched
def test_evaluation_on_ranks_counts_each_sample_once(rank):
    accelerator, dataset = on_a_rank(), samples(17)
    model, loader = accelerator.prepare(mlp(), DataLoader(dataset, BATCH))
    for training, sizes in ((False, [4, 4, 4]), (True, [(6, 2)[rank]] * 2 + [1])):
        model.train(training)
        logits, names, lengths, count = [], [], [], 0
        for x, _, index in loader:
            with torch.no_grad():
                logits.append(accelerator.gather_for_metrics({"logits": model(x)})["logits"])
            names += accelerator.gather_for_metrics([str(k) for k in index.tolist()])
            count += accelerator.reduce(torch.tensor(len(x))).item()
            lengths.append(len(x))
        same(torch.cat(logits), model.module(dataset[:][0]))
        assert names == [str(k) for k in range(17)] and lengths == sizes
    assert count == 17
    with pytest.warns(UserWarning, match="plain mean") as caught:
        for x, _, _ in loader:
            accelerator.gather(x.mean())
    assert len(caught) == 1


@launched
def test_a_validations_totals_count_a_rank_whose_training_batch_stands_in(rank):
    accelerator = on_a_rank()
    loaders = DataLoader(samples(9), BATCH), DataLoader(samples(16), BATCH)
    model, training, validation = accelerator.prepare(mlp(), *loaders)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x, y, _ in training:
            accelerator.backward(F.cross_entropy(model(x), y))
            with torch.no_grad():
                logits = torch.cat([model(x) for x, _, _ in validation])
            assert accelerator.reduce(torch.tensor(len(logits))) == 16
            assert len(accelerator.gather(logits)) == 16
    assert ["only stands in" in str(each.message) for each in caught] == [True] * rank


@launched
def test_joined_batches_that_hide_a_stand_in_warn(rank):
    accelerator = on_a_rank()
    loaders = DataLoader(samples(9), BATCH), DataLoader(samples(40), BATCH)
    model, *loaders = accelerator.prepare(mlp(), *loaders)
    pairs = zip(*loaders, strict=False)
    model(torch.cat([x for x, _, _ in next(pairs)])).sum().backward()
    with pytest.warns(UserWarning, match="join the batches of several loaders"):
        model(torch.cat([x for x, _, _ in next(pairs)])).sum().backward()


@launched
def test_ranks_that_train_two_models_in_eval_mode(rank):
    """The first step is accelerate's own. The last has a stand-in, which neither model counts."""
    accelerator, dataset = on_a_rank(), samples(17)
    nets = [mlp(6, 6).eval(), mlp().eval()]
    twins, splits = copy.deepcopy(nets), []
    first, loader, second = accelerator.prepare(nets[0], DataLoader(dataset, BATCH), nets[1])
    for x, y, _ in loader:
        accelerator.backward(F.cross_entropy(first(x), y) + F.cross_entropy(second(x), y))
        splits.append(second.plan.sizes)
    for x, y, _ in DataLoader(dataset, 2 * BATCH):
        sum(F.cross_entropy(twin(x), y) for twin in twins).backward()
    assert splits == [(4, 4), (6, 2), (1, 0)]
    for net, twin in zip(nets, twins, strict=True):
        same_gradients(net, twin)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples(16))


class Buckets(BatchSampler):
    pass


def check_one_warning(accelerator, loader, reason, rebuilt=lambda loader: loader):
    with pytest.warns(UserWarning, match=f"{reason}.*forward_backward_many") as caught:
        model, loader = accelerator.prepare(mlp(), loader)
        for x, y, _ in rebuilt(loader):
            accelerator.backward(F.cross_entropy(model(x), y))
    assert len(caught) == 1


def test_a_loop_that_cannot_be_balanced_is_told_once_in_one_process(sim):
    check_one_warning(in_one_process(sim), DataLoader(samples(8), 1), "2 samples for 2 devices")
    bucketed = DataLoader(samples(16), batch_sampler=Buckets(range(16), BATCH, False))
    check_one_warning(in_one_process(sim), bucketed, "Buckets")


@launched
def test_a_loop_that_cannot_be_balanced_is_told_once_on_ranks(rank):
    check_one_warning(on_a_rank(shares=None), DataLoader(samples(8), 1), "2 samples for 2 devices")
    check_one_warning(on_a_rank(), DataLoader(Stream(), BATCH), "IterableDataset")
    bucketed = DataLoader(samples(16), batch_sampler=Buckets(range(16), BATCH, False))
    check_one_warning(on_a_rank(), bucketed, "Buckets")
    skipping = functools.partial(accelerate.skip_first_batches, num_batches=1)
    check_one_warning(on_a_rank(), DataLoader(samples(24), BATCH), "rebuilt", skipping)


def check_window(accelerator):
    def one_by_one(window):
        return [(x[None], y[None]) for x, y, _ in window]

    net, dataset = mlp(), samples(17)
    twin, splits = copy.deepcopy(net), []
    model, loader = accelerator.prepare(net, DataLoader(dataset, BATCH, collate_fn=one_by_one))
    for window, (x, y, _) in zip(loader, DataLoader(dataset, 2 * BATCH), strict=True):
        expected = F.cross_entropy(twin(x), y)
        expected.backward()
        same(model.forward_backward_many(window), expected)
        splits.append(model.plan.sizes)
    same_gradients(net, twin)
    assert splits == [(6, 2), (6, 2), (1, 0)]


def test_a_window_at_batch_size_one_in_one_process(sim):
    check_window(in_one_process(sim, loss_fn=F.cross_entropy))


@launched
def test_a_window_at_batch_size_one_on_ranks(rank):
    check_window(on_a_rank(loss_fn=F.cross_entropy))


@launched
def test_batches_that_are_read_ahead_on_ranks(rank):
    """Scripts that count a window's tokens first do this. The last batch has a stand-in."""
    accelerator, net, dataset = on_a_rank(), mlp(), samples(17)
    twin = copy.deepcopy(net)
    model, loader = accelerator.prepare(net, DataLoader(dataset, BATCH))
    for x, y, _ in list(loader):
        accelerator.backward(F.cross_entropy(model(x), y))
    for x, y, _ in DataLoader(dataset, 2 * BATCH):
        F.cross_entropy(twin(x), y).backward()
    same_gradients(net, twin)


def test_a_stream_is_joined_in_one_process(sim):
    loader = in_one_process(sim).prepare(DataLoader(Stream(), BATCH))
    assert [index.tolist() for *_, index in loader] == [list(range(8)), list(range(8, 16))]


def test_a_compiled_model_unwraps(sim):
    warnings.filterwarnings("ignore", "The .grad attribute")  # the compiler hides it itself
    net, x = mlp(), rand(8, 6)
    twin, accelerator = copy.deepcopy(net), in_one_process(sim, dynamo_backend="eager")
    model = accelerator.prepare(net)
    same(model(x.to(accelerator.device)), twin(x))
    assert accelerator.unwrap_model(model, keep_torch_compile=False) is net
    assert accelerator.prepare(model) is model


def test_the_stock_prepare_warns_of_the_wrapper(sim):
    with pytest.warns(UserWarning, match="BalancedAccelerator") as caught:
        accelerate.Accelerator(cpu=True).prepare(BalancedDataParallel(mlp(), ["cpu", "cpu"]))
    assert [each.filename for each in caught] == [__file__]


@launched
def test_the_stock_prepare_refuses_the_sampler_on_ranks(rank):
    stock, model = accelerate.Accelerator(cpu=True), BalancedDistributedDataParallel(mlp())
    loader = DataLoader(samples(16), batch_sampler=model.batch_sampler(range(16), 8))
    with pytest.raises(TypeError, match=r"among 2 processes again.*BalancedAccelerator"):
        stock.prepare(loader)
    with pytest.raises(TypeError, match="plain DataLoader"):
        on_a_rank().prepare(loader)
    with pytest.warns(UserWarning, match="BalancedAccelerator"):
        stock.prepare(model)
    for name, value in (("device_ids", ["cpu"]), ("pool_memory", True), ("sync_batchnorm", True)):
        with pytest.raises((TypeError, ValueError), match=name):
            on_a_rank(**{name: value})


def test_bad_input_names_the_fix(sim):
    with pytest.raises(TypeError, match=r"does not take output_device.*accelerator\.device"):
        in_one_process(sim, output_device=1)
    with pytest.raises(TypeError, match="step_scheduler_per_device must be True, False or None"):
        in_one_process(sim, step_scheduler_per_device=2)
    with pytest.raises(ValueError, match=r"device_ids is \[1, 0\].*sim:0\. Put that first"):
        in_one_process(sim, device_ids=[1, 0])
    with pytest.raises(TypeError, match=r"Pass model\.module"):
        in_one_process(sim).prepare(sim.wrap(mlp()))
    os.environ["WORLD_SIZE"] = "2"
    with pytest.raises(ValueError, match=r"would train alone.*cpu=True"):
        in_one_process(sim)


def example(*arguments):
    forget()
    printed = []
    with (
        mock.patch.object(sys, "argv", [EXAMPLE.name, *map(str, arguments)]),
        mock.patch.object(BalancedAccelerator, "print", lambda _, text: printed.append(text)),
        mock.patch.object(BalancedAccelerator, "end_training"),  # the pool ends the group
    ):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    found = re.findall(r"epoch (\d), shards \((\d+), (\d+)\), accuracy: (.*)", "\n".join(printed))
    assert all(int(first) + int(second) == 100 for _, first, second, _ in found)
    return {int(epoch): float(accuracy) for epoch, *_, accuracy in found}


def test_the_example_learns_and_resumes(tmp_path):
    arguments = "--devices", "cpu", "cpu", "--checkpoint", tmp_path
    first, later = example("--epochs=1", *arguments), example(*arguments)
    assert (list(first), list(later)) == ([0], [1]) and later[1] > 0.9


@launched
def test_the_example_on_ranks(rank):
    assert example("--cpu")[1] > 0.9
