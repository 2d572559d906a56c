"""This module runs scripts that were written for accelerate on unequal devices."""

import contextlib
import inspect
import os
from collections.abc import Iterator, Sized
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import AutocastKwargs, recursively_apply
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

from balancedp.distributed.options import refuse_pooling
from balancedp.distributed.sampler import BalancedBatchSampler
from balancedp.hardware.devices import parse_device
from balancedp.integrations._accelerate_loaders import (
    BalancedLoader,
    JoinedBatches,
    why_whole,
    widened,
)
from balancedp.integrations._accelerate_metrics import (
    AFTER_ANOTHER_PASS,
    UNWEIGHTED,
    for_all_devices,
    gather_objects,
    gather_unequal,
    only_tensors,
)
from balancedp.integrations._accelerate_models import InOneProcess, OnRanks
from balancedp.integrations._accelerate_scheduler import PerDeviceScheduler
from balancedp.integrations._options import NAMES, check_options, refuse
from balancedp.request.settings import integer, kept, usable_devices
from balancedp.request.warn import WarnOnce

__all__ = ["BalancedAccelerator"]

_MANY = "pass a list of batches to model.forward_backward_many, which deals them out whole"


class BalancedAccelerator(Accelerator):  # type: ignore[misc]
    """This `Accelerator` trains as one device would with the whole batch.

    It takes `Accelerator`'s arguments and, by keyword, `BalancedDataParallel`'s. A step has the
    loader's batch size times `num_devices` samples, in one process as under a launcher. A model
    comes back from `prepare` in its wrapper, which has `plan` and `report()`.

    Args:
        step_scheduler_per_device: Whether, in one process, a scheduler advances once for each
            device in a step, as under a launcher. None says that it does, unless the script may
            have sized it for one process.
    """

    def __init__(
        self, *args: Any, step_scheduler_per_device: bool | None = None, **kwargs: Any
    ) -> None:
        self._options = {name: kept(kwargs.pop(name)) for name in NAMES if name in kwargs}
        check_options(
            "BalancedAccelerator",
            self._options,
            output_device="Results come back on accelerator.device.",
        )
        if not isinstance(step_scheduler_per_device, bool | None):
            raise TypeError(
                "step_scheduler_per_device must be True, False or None, got "
                f"{step_scheduler_per_device!r}."
            )
        self._per_device, self._warn = step_scheduler_per_device, WarnOnce()
        self._wrappers: list[InOneProcess | OnRanks] = []
        self._counted_processes = False  # the script has read num_processes
        self._most_samples = 0  # in a step so far, since an epoch's last may be short
        self._left_whole: list[Any] = []  # the dataset of each loader that could not be widened
        self._joined: list[Any] = []  # the batch sampler of each loader that was widened
        super().__init__(*args, **kwargs)
        self._on_ranks = self.distributed_type != DistributedType.NO
        self._check_launch()
        if self._on_ranks:
            self._narrow_to_ranks()
        else:
            self._options["device_ids"] = self._devices()

    @property
    def num_devices(self) -> int:
        """This many devices share a step, whether they are in one process or in several."""
        return int(self.state.num_processes) if self._on_ranks else len(self._options["device_ids"])

    @property
    def num_processes(self) -> int:
        frame = inspect.currentframe()
        caller = frame.f_back.f_globals.get("__name__", "") if frame and frame.f_back else ""
        self._counted_processes |= caller.partition(".")[0] != "accelerate"
        return int(self.state.num_processes)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        for wrapper in self._wrappers:
            if model is wrapper or (model is wrapper.module and not evaluation_mode):
                return wrapper
        if isinstance(model, InOneProcess | OnRanks):  # from before free_memory
            super().prepare_model(model.module, device_placement=False, evaluation_mode=True)
            return self._register(model)
        if isinstance(model, nn.DataParallel | DistributedDataParallel):
            raise TypeError(
                f"model is already in a {type(model).__name__}. Pass model.module to prepare, and "
                "the wrapper's keywords to BalancedAccelerator."
            )
        # Ranks have nothing to agree on for a frozen model, but one process has its batch to split.
        needed = any(p.requires_grad or not self._on_ranks for p in model.parameters())
        wraps = needed and not evaluation_mode
        if wraps and self._options.get("pool_memory") and self.device.type != "cpu":
            device_placement = False  # it may not fit there
        elif wraps and not self._on_ranks and self.verify_device_map(model):
            raise ValueError(
                f"model has a device_map that puts weights elsewhere than {self.device}. Pass "
                "pool_memory=True to BalancedAccelerator, or load it whole on that device."
            )
        # accelerate keeps the bare model, so checkpoints have its keys, and compiles it alone.
        model = super().prepare_model(model, device_placement, evaluation_mode=True)
        return self._register(self._wrap(model)) if wraps else model

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            getattr(data_loader, "_is_accelerate_prepared", False)
            or data_loader in self._dataloaders
        ):
            data_loader._is_accelerate_prepared = True
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        if isinstance(data_loader.batch_sampler, BalancedBatchSampler):
            raise TypeError(
                "the loader's batch_sampler is from model.batch_sampler, and prepare would divide "
                "its shards again. Pass a plain DataLoader(dataset, batch_size=...)."
            )
        if not self._on_ranks:
            return super().prepare_data_loader(self._for_all(data_loader), *args, **kwargs)
        stock = super().prepare_data_loader(data_loader, *args, **kwargs)
        if self.num_devices == 1 or self._why_equal(data_loader):
            stock.why_equal = self._why_equal(data_loader)
            return stock
        self._dataloaders[-1] = BalancedLoader(stock)
        self._connect()
        return self._dataloaders[-1]

    def prepare_scheduler(self, scheduler: Any) -> Any:
        stock = super().prepare_scheduler(scheduler)
        repeats = self.step_scheduler_with_optimizer and not (self._on_ranks or self.split_batches)
        if stock is scheduler or not repeats or self.num_devices == 1 or self._per_device is False:
            return stock
        read = "accelerator.num_processes, which is 1" if self._counted_processes else None
        if any(batches.counted for batches in self._joined):
            read = "the length of a prepared loader"
        if self._per_device is None and read:
            self._warn(
                "scheduler",
                f"The script has read {read}, so its scheduler is taken to count optimizer steps, "
                "and advances once in each. If its length comes from len(loader) before prepare, "
                f"which is {self.num_devices} times the steps, pass step_scheduler_per_device=True "
                "to BalancedAccelerator. Otherwise pass False.",
            )
            return stock
        self._schedulers[-1] = PerDeviceScheduler(stock, self._batches_in_step)
        return self._schedulers[-1]

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        loader = self.gradient_state.active_dataloader
        if isinstance(loader, BalancedLoader):
            loader.shards.trains, loader.interrupted = True, False
        if self.num_devices > 1 and (why := self._why_unbalanced(loader)):
            self._warn("unbalanced", f"This loop cannot be balanced, because {why}, or {_MANY}.")
        super().backward(loss, **kwargs)

    def gather(self, tensor: Any) -> Any:
        loader = self._unequal_loader()
        if loader is None or loader.samples is None:
            return super().gather(tensor)
        usual = loader.shards.global_batch_size // self.num_devices
        return gather_unequal(tensor, self._samples(loader), usual, self._warn)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        batches = getattr(self.gradient_state.active_dataloader, "batch_sampler", None)
        if isinstance(batches, JoinedBatches) and only_tensors(input_data):
            usual = batches.batch_size // self.num_devices
            input_data = for_all_devices(input_data, usual, self.num_devices)
        loader = self._unequal_loader()
        if loader is None or loader.samples is None:
            return super().gather_for_metrics(input_data, use_gather_object)
        if use_gather_object or not only_tensors(input_data):
            return gather_objects(input_data, self._samples(loader))
        return self.gather(input_data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        loader = None if tensor is self.flag_tensor else self._unequal_loader()  # check_trigger's
        if loader is not None and reduction == "mean":
            self._warn("unweighted", UNWEIGHTED)
        elif loader is not None and reduction == "sum" and not self._samples(loader):
            tensor = recursively_apply(torch.zeros_like, tensor)  # a stand-in adds nothing
        return super().reduce(tensor, reduction, scale)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if isinstance(dataloader, BalancedLoader):
            return dataloader.skipping(integer("num_batches", num_batches, least=0))
        return super().skip_first_batches(dataloader, num_batches)

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # accelerate looks for a compiled module only outside the wrapper.
        inner = model.module if isinstance(model, InOneProcess | OnRanks) else model
        return super().unwrap_model(inner, *args, **kwargs)

    @contextlib.contextmanager
    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Balanced loaders give every rank the same number of steps, so there is none to join."""
        loaders = self._dataloaders
        even = loaders and all(isinstance(loader, BalancedLoader) for loader in loaders)
        with contextlib.nullcontext() if even else super().join_uneven_inputs(*args, **kwargs):
            yield

    def free_memory(self, *objects: Any) -> Any:
        self._wrappers, self._joined, self._left_whole = [], [], []
        return super().free_memory(*objects)

    def _check_launch(self) -> None:
        kind = self.distributed_type.value
        if self.parallelism_config or (self._on_ranks and not kind.startswith("MULTI_")):
            what = "a parallelism_config" if self.parallelism_config else kind
            raise ValueError(
                f"BalancedAccelerator keeps a whole model on each rank, but this run has {what}. "
                "Turn that off. For a large model, start one process with pool_memory=True."
            )
        if not self._on_ranks and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise ValueError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but accelerate found no devices to "
                "connect, so each process would train alone. For ranks on the CPU, pass cpu=True."
            )

    def _narrow_to_ranks(self) -> None:
        refuse_pooling(self._options.get("pool_memory", False))
        given = {name: self._options.pop(name, None) for name in ("device_ids", "sync_batchnorm")}
        refuse(
            "Under a launcher, BalancedAccelerator",
            {name: value for name, value in given.items() if value},
            {
                "device_ids": "Each rank has one device. Choose them with CUDA_VISIBLE_DEVICES.",
                "sync_batchnorm": "Call nn.SyncBatchNorm.convert_sync_batchnorm before prepare.",
            },
        )

    def _devices(self) -> list[torch.device]:
        first, named = (
            parse_device(self.device, "accelerator.device"),
            self._options.get("device_ids"),
        )
        if named is None:
            others = [] if first.type == "cpu" else usable_devices(None)[0]
            return [first, *(device for device in others if device != first)]
        devices = usable_devices(named)[0]
        if devices[:1] != [first]:
            raise ValueError(
                f"device_ids is {named!r}, but accelerate puts the model and the batches on "
                f"{first}. Put that first, reorder the cards with CUDA_VISIBLE_DEVICES, or pass "
                "cpu=True for CPU workers."
            )
        return devices

    def _wrap(self, model: nn.Module) -> InOneProcess | OnRanks:
        autocast = (self.autocast_handler or AutocastKwargs()) if self.native_amp else None
        if not self._on_ranks:
            return InOneProcess(model, autocast, self._options)
        bypass = os.environ.get("ACCELERATE_BYPASS_DEVICE_MAP", "").lower() == "true"
        options = {"device_ids": None if bypass or self.device.type == "cpu" else [self.device]}
        handler = self.ddp_handler
        wrapper = OnRanks(
            model, autocast, options | (handler.to_kwargs() if handler else {}) | self._options
        )
        if handler is not None:
            handler.register_comm_hook(wrapper)
        return wrapper

    def _register(self, wrapper: InOneProcess | OnRanks) -> nn.Module:
        self._wrappers.append(wrapper)
        self._connect()
        return wrapper

    def _connect(self) -> None:
        """Loaders and models may be prepared in any order."""
        wrappers = [each for each in self._wrappers if isinstance(each, OnRanks)]
        for loader in self._dataloaders:
            if isinstance(loader, BalancedLoader):
                loader.shards.serve(wrappers)

    def _for_all(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """The result has a batch of the loader's size for each device, in one."""
        if self.split_batches or self.num_devices == 1:
            return loader
        if why := why_whole(loader):
            self._left_whole.append(loader.dataset)
            self._warn(
                "whole",
                f"A step has one batch, not one for each of the {self.num_devices} devices, "
                f"because {why}. Make its batches larger and say so with DataLoaderConfiguration("
                f"split_batches=True), or {_MANY}.",
            )
            return loader
        wide = widened(loader, self.num_devices)
        self._joined.append(wide.batch_sampler)
        return wide

    def _batches_in_step(self) -> int:
        dataset = getattr(self.gradient_state.active_dataloader, "dataset", None)
        whole = any(dataset is each for each in self._left_whole)
        return self.num_devices if self._joined and not whole else 1

    def _why_equal(self, loader: Any) -> str | None:
        if self.dispatch_batches:
            return "dispatch_batches is on"
        if isinstance(loader.dataset, IterableDataset):
            return "the dataset is an IterableDataset"
        unsized = not (why_whole(loader) or isinstance(loader.batch_sampler.sampler, Sized))
        return "the loader's sampler has no length" if unsized else why_whole(loader)

    def _why_unbalanced(self, loader: Any) -> str | None:
        """The result has the reason and one remedy."""
        plans = [plan for wrapper in self._wrappers if (plan := wrapper.plan) is not None]
        if not plans:
            return None
        if self._on_ranks and not isinstance(loader, BalancedLoader):
            if why := getattr(loader, "why_equal", None):
                return f"{why}. Prepare a DataLoader(dataset, batch_size=...) of indexed samples"
            if loader is not None:
                return "its loader was rebuilt after prepare. Use accelerator.skip_first_batches"
            if not self._dataloaders:
                return "it has no prepared loader. Pass its DataLoader to prepare"
        largest = self._most_samples = max(self._most_samples, *(sum(p.sizes) for p in plans))
        if largest <= self.num_devices and not self.gradient_state.end_of_dataloader:
            return f"a step has {largest} samples for {self.num_devices} devices. Raise batch_size"
        return None

    def _samples(self, loader: BalancedLoader) -> int:
        """After a pass over another loader, the values are likelier that one's than the batch's."""
        if loader.interrupted and not loader.samples:
            self._warn("stand-in", AFTER_ANOTHER_PASS)
        return loader.samples or int(loader.interrupted)

    def _unequal_loader(self) -> BalancedLoader | None:
        loader = self.gradient_state.active_dataloader
        return loader if isinstance(loader, BalancedLoader) and loader.samples is not None else None
