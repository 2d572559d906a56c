"""Real processes that run a test's body together, over gloo. They last from test to test."""

import contextlib
import datetime
import faulthandler
import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
import simgpu
import torch
import torch.distributed as dist
import torch.distributed.nn  # a later import would make one test's group its functions' default

DIED = "died"
_BODIES, _LOADED = {}, set()


def on_ranks(*worlds):
    """Runs the test on every rank of each world size. It may take `rank` and `world`."""

    def decorate(body):
        _BODIES[body.__module__, body.__name__] = body

        @functools.wraps(body)
        def test(pool, world, **parameters):
            assert DIED not in pool.run(world, body, **parameters)

        names = [n for n in inspect.signature(body).parameters if n not in ("rank", "world")]
        kind = inspect.Parameter.KEYWORD_ONLY
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, kind) for name in ("pool", "world", *names)]
        )
        return pytest.mark.parametrize("world", worlds)(test)

    return decorate


class Pool:
    def __init__(self):
        self._members = {}

    def run(self, world, body, timeout=60, **parameters):
        """Each rank's result, or DIED. `timeout` is the process group's."""
        pipes = [self._pipe(rank) for rank in range(world)]
        for pipe in pipes:
            pipe.recv()  # it is ready, so that starting up does not count against the timeout
        with tempfile.TemporaryDirectory() as folder:
            name = body.__module__, body.__name__
            for rank, pipe in enumerate(pipes):
                pipe.send((name, f"file://{folder}/store", rank, world, timeout, parameters))
            outcomes = {}
            try:
                while len(outcomes) < world:
                    for pipe in wait([p for k, p in enumerate(pipes) if k not in outcomes]):
                        outcomes[pipes.index(pipe)] = self._outcome(pipes.index(pipe))
            except BaseException:
                self.close()
                raise
        failures = [f"rank {k}: {text}" for k, (_, text) in sorted(outcomes.items()) if text]
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        return [outcomes[rank][0] for rank in range(world)]

    def close(self):
        while self._members:
            process, _ = self._members.popitem()[1]
            process.kill()
            process.join()

    def _outcome(self, rank):
        try:
            return self._members[rank][1].recv()
        except (EOFError, ConnectionError):
            process = self._members.pop(rank)[0]
            process.join()
            print(f"rank {rank} ended with exit code {process.exitcode}")
            return DIED, None

    def _pipe(self, rank):
        if rank not in self._members:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._members[rank] = process, ours
        return self._members[rank][1]


def _serve(pipe):
    multiprocessing.set_start_method("fork", force=True)  # for DataLoader's workers
    faulthandler.enable()  # or a rank that crashes would leave no trace
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    simgpu.install(1)
    simgpu.enable_gloo()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send("ready")
            job = pipe.recv()
            try:
                outcome = _run(*job), None
            except BaseException:
                outcome = None, traceback.format_exc()
            dist.destroy_process_group()
            gc.collect()
            simgpu.repeatable_time(False)
            simgpu.reset()
            pipe.send(outcome)


def _run(name, store, rank, world, timeout, parameters):
    limit = datetime.timedelta(seconds=timeout)
    module = importlib.import_module(name[0])
    if name[0] not in _LOADED:  # collecting after each test need not search its libraries
        _LOADED.add(name[0])
        gc.freeze()
    dist.init_process_group("gloo", store, limit, world, rank)
    dist.barrier()  # a rank with nothing to do must not leave while the others connect
    body = _BODIES.get(name) or getattr(module, name[1])
    wanted = inspect.signature(body).parameters
    place = {key: value for key, value in (("rank", rank), ("world", world)) if key in wanted}
    torch.manual_seed(0)
    simgpu.check_races(True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Each rank counts")
        result = body(**place, **parameters)
    assert not simgpu.races()
    return result
