"""These checks run the project's own tests, and record each outcome as it comes."""

import os
from collections import Counter
from collections.abc import Sequence

import pytest
import torch
from common.virtual_devices import virtual_devices

from gpu.checks.backends import Backend
from gpu.figures import Recorder

_MOST_WORKERS = 8
_WORKER_BYTES = 2 << 30  # of the card, for a context, its libraries and a test
_TEST_SECONDS = 60
_MOST_NAMED = 40  # failures; the log has the rest


def kernel_and_hardware(backend: Backend, record: Recorder) -> int:
    return _run(["tests/reduce", "tests/hardware", "tests/cli/test_doctor.py"], backend, record)


def wrapper_memory_and_verify(backend: Backend, record: Recorder) -> int:
    folders = ["tests/cuda", "tests/wrapper", "tests/memory", "tests/test_verify.py"]
    return _run(folders, backend, record)


def between_devices(backend: Backend, record: Recorder) -> int:
    """The test of contexts is left out, since virtual devices share one."""
    folders = ["comm", "cuda", "integrations", "lengths", "models", "pooling", "wrapper"]
    arguments = [f"tests/{name}" for name in folders] + ["--ignore=tests/cuda/test_contexts.py"]
    with virtual_devices(4):  # for pytest's workers
        return _run(arguments, backend, record)


def ranks(backend: Backend, record: Recorder) -> int:
    return _run(["tests/distributed"], backend, record)


def _run(arguments: Sequence[str], backend: Backend, record: Recorder) -> int:
    outcomes = _Outcomes(record)
    plugins = [outcomes, _OneFromEachFile()] if backend.simulated else [outcomes]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider"]
    options += [] if backend.simulated else ["-m", "gpu", *_in_parallel()]
    status = pytest.main([*options, *arguments], plugins)
    passed = outcomes.counts()["passed"]
    record.expect("tests passed", passed, ok=passed > 0)  # pytest is content if all skip
    return status


def _in_parallel() -> list[str]:
    """A worker that hangs or loses its context is replaced, so that costs one test."""
    cores, memory = len(os.sched_getaffinity(0)), torch.cuda.get_device_properties(0).total_memory
    workers = max(1, min(_MOST_WORKERS, cores // 2, memory // _WORKER_BYTES))
    os.environ["OMP_NUM_THREADS"] = "2"  # or each worker would take every core
    return [f"--numprocesses={workers}", f"--timeout={_TEST_SECONDS}", "--timeout-method=thread"]


class _Outcomes:
    """This plugin keeps the counts up to date, since pytest's own summary is lost in a kill."""

    def __init__(self, record: Recorder) -> None:
        self._record = record
        self._outcomes: dict[str, str] = {}

    def counts(self) -> Counter[str]:
        return Counter(self._outcomes.values())

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._record.note("tests selected", len(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._record.note("tests selected", len(ids))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        uneventful = report.passed and report.when != "call"
        if uneventful or self._outcomes.get(report.nodeid) == "failed":
            return
        self._outcomes[report.nodeid] = report.outcome
        counts = self.counts()
        for outcome in ("passed", "failed", "skipped"):
            self._record.note(f"tests {outcome}", counts[outcome])
        if report.failed and counts["failed"] <= _MOST_NAMED:
            crash = getattr(report.longrepr, "reprcrash", None)
            self._record.expect(report.nodeid, crash.message if crash else report.longrepr, False)


class _OneFromEachFile:
    """This plugin keeps each file's first test on simulated devices. `pytest` runs them all."""

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        first = {}
        for item in items:
            if hasattr(item, "callspec") and item.callspec.params.get("rig") == "sim":
                first.setdefault(item.path, item)
        items[:] = first.values()
