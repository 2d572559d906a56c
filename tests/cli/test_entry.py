"""The command line, and what importing costs."""

import os
import resource
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from balancedp.cli import main

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]

IMPORT_THE_WRAPPER = """
import os, torch
# With no GPU the attempt itself is all there is to see.
torch.cuda._lazy_init = torch._C._cuda_init = lambda: os._exit(8)
torch._C._cuda_getDeviceCount = lambda: os._exit(9)
from balancedp import BalancedDataParallel, weighted_sum
print(torch.cuda.is_initialized())
"""


def python(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, *arguments], text=True, timeout=120, **options)


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        (["-c", "import balancedp; print(dir(balancedp))"], "BalancedDataParallel"),
        (["-m", "balancedp", "--help"], "demo"),
        (["-m", "balancedp", "demo", "--help"], "--steps"),
        (["-m", "balancedp", "--version"], f"balancedp {PROJECT['version']}\n"),
    ],
    ids=["import", "help", "demo help", "version"],
)
def test_loads_nothing_heavy(arguments, printed):
    result = python("-X", "importtime", *arguments)
    assert result.returncode == 0, result.stderr
    assert printed in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "balancedp" in imported
    assert not imported & {"torch", "numpy", "pynvml"}


def test_importing_the_wrapper_does_not_initialise_cuda():
    result = python("-c", IMPORT_THE_WRAPPER)
    assert (result.returncode, result.stdout) == (0, "False\n"), result.stderr


@pytest.mark.parametrize(
    ("arguments", "named"), [([], "{demo"), (["demon"], "'demon'"), (["demo", "--fast"], "--fast")]
)
def test_a_usage_error_is_returned(arguments, named, capsys):
    assert main(arguments) == 2
    printed = capsys.readouterr()
    assert named in printed.err
    assert not printed.out


@pytest.mark.parametrize("steps", ["9", "0", "-3", "12.5", "many", ""])
def test_bad_steps(steps, capsys):
    assert main(["demo", "--steps", steps]) == 2
    assert f"--steps: got {steps!r}; give a whole number of at least 10" in capsys.readouterr().err


def test_the_exit_code_reaches_the_shell():
    assert python("-m", "balancedp", "demon").returncode == 2


def test_a_reader_that_has_gone_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stdout:
        result = python("-E", "-m", "balancedp", "--help", stdout=stdout)  # -E keeps it buffered
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.parametrize("arguments", [["--help"], ["devices", "--json"]])
def test_a_file_that_cannot_grow_gets_one_line(arguments, tmp_path):
    def limit():
        # An import may test the temporary folder with a few bytes.
        resource.setrlimit(resource.RLIMIT_FSIZE, (8, 8))

    with (tmp_path / "out").open("w") as stdout:
        result = python("-E", "-B", "-m", "balancedp", *arguments, stdout=stdout, preexec_fn=limit)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and "cannot write to stdout" in result.stderr


def test_a_closed_stdout_gets_one_line():
    result = python("-m", "balancedp", "devices", preexec_fn=lambda: os.close(1))
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and "stdout is closed" in result.stderr
