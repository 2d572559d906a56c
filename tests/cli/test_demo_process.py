"""The demo as a user runs it, on CPU workers beside real load."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import pytest
from reduce.toolchain import require_cpu_library

from cli.printed import check_demo_on_the_compiled_kernel, find
from cli.process import Command

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores"
)


class Demo(Command):
    """It leads its own process group, as a shell's job does."""

    def __init__(self, steps, folder):
        super().__init__(folder, "demo", "--steps", str(steps), process_group=0)

    def group(self):
        """Its living members, orphans included."""
        members = set()
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, _, group = stat.read_text().rpartition(")")[2].split()[:3]
                if int(group) == self.pid and state != "Z":
                    members.add(int(stat.parent.name))
        return members

    def pinned_threads(self):
        """The cores of the threads that have only one, by thread id."""
        threads = sorted(map(int, os.listdir(f"/proc/{self.pid}/task")))
        return [cores for cores in map(os.sched_getaffinity, threads) if len(cores) == 1]

    def wait_for_training(self):
        wait_until(lambda: self.poll() is not None or len(self.pinned_threads()) >= 2)
        assert self.poll() is None, self.communicate()
        assert len(self.group()) == 3


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def end(demo):
            if demo.group():
                os.killpg(demo.pid, signal.SIGKILL)

        def start(steps):
            demo = stack.enter_context(Demo(steps, tmp_path))
            stack.callback(end, demo)
            return demo

        yield start


def test_it_trains_beside_load_on_the_second_workers_core(start):
    require_cpu_library()
    demo = start(10)
    demo.wait_for_training()
    first, second = demo.pinned_threads()[:2]
    load = [os.sched_getaffinity(pid) for pid in demo.group() - {demo.pid}]
    output, errors = demo.communicate()
    assert demo.returncode == 0, errors
    check_demo_on_the_compiled_kernel(output)
    (core,) = find(r"slowed by real load: 2 busy processes share core (\d+)", output)
    assert first != second == {int(core)}
    assert load == [second, second]
    assert [line.split()[0] for line in errors.splitlines()] == ["training"] * 5
    assert not demo.group()


def test_ctrl_c_while_it_trains(start):
    demo = start(10_000)
    demo.wait_for_training()
    os.killpg(demo.pid, signal.SIGINT)  # as a terminal does
    assert demo.communicate(timeout=120)[1] == "balancedp: interrupted\n"
    assert demo.returncode == 130
    assert not demo.group()


def test_ctrl_c_while_torch_loads(start):
    demo = start(10_000)
    wait_until(lambda: "libtorch" in Path(f"/proc/{demo.pid}/maps").read_text())
    demo.send_signal(signal.SIGINT)
    assert "Traceback" not in demo.communicate(timeout=120)[1]
    assert demo.returncode in (130, -signal.SIGINT)
    assert not demo.group()


def test_the_load_ends_when_the_demo_is_killed(start):
    demo = start(10_000)
    demo.wait_for_training()
    demo.kill()
    wait_until(lambda: not demo.group())
