"""Under torchrun, on one host and on two."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from .test_training import thirty_steps

ROOT = Path(__file__).parents[2]
# Two network namespaces, which only a virtual cable joins. $1 is Python.
TWO_HOSTS = """
set -eu
unshare --net sleep 600 >/dev/null 2>&1 & other=$!
trap 'kill $other' EXIT
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
ip link add cable type veth peer name cable netns $other
host='ip link set lo up; ip addr add 10.77.0.$(($2 + 1))/24 dev cable; ip link set cable up
GLOO_SOCKET_IFNAME=cable exec "$1" -m torch.distributed.run --nnodes 2 --node-rank $2 \
    --master-addr 10.77.0.1 -m distributed.test_launch'
nsenter --net=/proc/$other/ns/net sh -ec "$host" host "$1" 1 & second=$!
sh -ec "$host" host "$1" 0
wait $second
"""
ISOLATED = ["unshare", "--map-root-user", "--net"]


def example(ranks, *arguments, **environment):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command = [*launch, f"--nproc-per-node={ranks}", ROOT / "examples/distributed.py", *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **environment}
    printed = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, env=environment
    )
    return [float(loss) for loss in re.findall(r"loss: ([\d.]+)", printed.stdout)]


def test_the_example_learns_and_resumes(tmp_path):
    saved = ["--checkpoint", tmp_path / "a checkpoint.pt"]
    first = example(2, "--epochs=1", *saved, CUDA_VISIBLE_DEVICES="")
    later = example(1, "--epochs=3", *saved, CUDA_VISIBLE_DEVICES="")
    assert (len(first), len(later)) == (2, 4)
    assert later[0] < first[1] < first[0] and later[-1] < 0.2


@pytest.mark.gpu
def test_the_example_over_nccl():
    on_cpu = example(2, CUDA_VISIBLE_DEVICES="")
    assert example(min(2, torch.cuda.device_count())) == pytest.approx(on_cpu, abs=2e-3)


def test_two_network_namespaces_as_two_hosts():
    cable = [*ISOLATED, "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))) or subprocess.call(cable):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    printed = subprocess.run(
        [*ISOLATED, "sh", "-c", TWO_HOSTS, "hosts", sys.executable],
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    assert len(set(re.findall(r"equal weights in (net:\[\d+\])", printed))) == 2


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    thirty_steps(
        dist.get_rank(), "forward_backward", padded=True, accumulate=2, workers=1, cap=None
    )
    print(f"equal weights in {os.readlink('/proc/self/ns/net')}", flush=True)
    dist.destroy_process_group()
