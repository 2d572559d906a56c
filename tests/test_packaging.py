"""The package builds from a copy of the tree, and works however it is installed."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from cli.printed import check_demo_on_the_compiled_kernel
from reduce.toolchain import COMPILER, require

ROOT = Path(__file__).parents[1]
FILES = ["pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"]
LIBRARY = "balancedp/reduce/weighted_sum.cpu.so"
CUDA_SOURCE = "balancedp/reduce/weighted_sum.cu"
PIP_OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]

USE = """
import site, sys, warnings
site.addsitedir(sys.argv[1])
sys.path.append(sys.argv[2])
import torch
import balancedp
from balancedp.reduce import nvrtc, reduction_path, weighted_sum
warnings.simplefilter("always")
near = torch.full((70,), 1 + 2**-13)
for _ in range(3):
    assert weighted_sum([near, near], [1 + 2**-13, -1 - 2**-13]).tolist() == [0] * 70
    assert weighted_sum([torch.tensor(1e-40)], [1]).view(torch.int32) != 0
print(balancedp.__file__, nvrtc.kernel_source(), reduction_path(torch.device("cpu")), sep="\\n")
"""

COMMAND = """
import runpy, site, sys
installed, packages = sys.argv.pop(1), sys.argv.pop(1)
site.addsitedir(installed)
sys.path.append(packages)
runpy.run_path(f"{installed}/bin/balancedp", run_name="__main__")
"""


def run(*command, cwd, **variables):
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


class Project:
    """A copy of the sources, whose builds stop if anything imports torch."""

    def __init__(self, folder):
        self.folder, self.tree, self.site = folder, folder / "tree", folder / "site"
        leftovers = shutil.ignore_patterns("__pycache__", "*.so")
        for name in ("balancedp", "csrc"):
            shutil.copytree(ROOT / name, self.tree / name, ignore=leftovers)
        for name in FILES:
            shutil.copy(ROOT / name, self.tree)
        self.trap = folder / "trap"
        self.trap.mkdir()
        (self.trap / "torch.py").write_text("import os; os._exit(9)")

    def python(self, *arguments, **variables):
        path = os.pathsep.join([str(self.trap), *filter(None, [os.environ.get("PYTHONPATH")])])
        run(sys.executable, *arguments, cwd=self.tree, PYTHONPATH=path, **variables)

    def sdist(self):
        self.python("-c", "from setuptools.build_meta import build_sdist; build_sdist('dist')")
        return next(self.tree.glob("dist/*.tar.gz"))

    def wheel(self, source=".", **variables):
        self.python("-m", "pip", "wheel", *PIP_OFFLINE, "-w", self.folder, source, **variables)
        return next(self.folder.glob("*.whl"))

    def install(self, *source, **variables):
        target = ["--target", self.site]
        self.python("-m", "pip", "install", *PIP_OFFLINE, *target, *source, **variables)

    def isolated(self, script, *arguments):
        # -S leaves out the developer's own editable install.
        packages = str(Path(torch.__file__).parents[1])
        command = sys.executable, "-I", "-S", "-c", script, self.site, packages, *arguments
        return run(*command, cwd=self.folder, CUDA_VISIBLE_DEVICES="")

    def use(self, home):
        """Sums with the installed package. Returns the path that served, and the warnings."""
        result = self.isolated(USE)
        package, cuda_source, path = result.stdout.splitlines()
        assert Path(package).is_relative_to(home)
        assert Path(cuda_source).is_relative_to(home)
        assert Path(cuda_source).read_bytes() == (ROOT / "csrc/weighted_sum.cu").read_bytes()
        return path, result.stderr.count("balancedp uses the torch twin")

    def assert_uses_the_kernel(self, home):
        path, warnings = self.use(home)
        assert path.startswith("compiled C++ kernel")
        assert warnings == 0

    def assert_runs_the_demo(self):
        """Through the script that pip wrote, with the sources gone."""
        shutil.rmtree(self.tree)
        check_demo_on_the_compiled_kernel(self.isolated(COMMAND, "demo", "--steps", "10").stdout)


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def compiler():
    require(shutil.which(COMPILER), "a C++ compiler")


def test_a_wheel_built_from_the_sdist(project, compiler):
    wheel = project.wheel(project.sdist())
    assert "-py3-none-" in wheel.name
    assert not wheel.name.endswith("-any.whl")
    sources = project.tree.glob("balancedp/**/*.py")
    modules = {path.relative_to(project.tree).as_posix() for path in sources}
    assert contents(wheel) == modules | {LIBRARY, CUDA_SOURCE, "balancedp/py.typed"}
    project.install(wheel)
    project.assert_uses_the_kernel(project.site)
    project.assert_runs_the_demo()


def test_from_a_git_url_with_flags_that_would_break_ieee(project, compiler):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *command, cwd=project.tree)
    flags = "-ffast-math -march=native"
    project.install(f"git+{project.tree.as_uri()}", CFLAGS=flags, CXXFLAGS=flags)
    project.assert_uses_the_kernel(project.site)
    project.assert_runs_the_demo()


def test_editable(project, compiler):
    project.install("--editable", ".")
    project.assert_uses_the_kernel(project.tree)


def test_with_no_compiler_it_installs_and_says_once_that_it_uses_the_twin(project):
    project.install(".", PATH=str(project.trap), CC="absent-cc", CXX="absent-c++")
    assert project.use(project.site) == ("torch twin (no compiled library)", 1)


@pytest.mark.parametrize(
    "command", ["false", "true", "'"], ids=["fails", "writes nothing", "cannot be parsed"]
)
def test_a_broken_compiler_does_not_fail_the_build(project, command):
    found = contents(project.wheel(CC=command, CXX=command))
    assert CUDA_SOURCE in found
    assert LIBRARY not in found
