"""Builds the optional CPU library and ships the CUDA source. The rest is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

CUDA_SOURCE = Path("csrc", "weighted_sum.cu")

# These come after the user's flags, and keep the arithmetic IEEE and unfused whatever those say.
GNU_FLAGS = ["-std=c++17", "-O3", "-pthread", "-fno-fast-math", "-ffp-contract=off"]
MSVC_FLAGS = ["/std:c++17", "/O2", "/EHsc", "/fp:precise"]


class BuildLibrary(build_ext):
    """Builds a plain shared library for ctypes, or nothing where it cannot."""

    def run(self) -> None:
        try:
            super().run()
        except Exception as error:  # a missing or broken compiler fails in many ways
            self.warn(f"the CPU kernel was not built, so balancedp will use its twin: {error}")

    def build_extension(self, ext: Extension) -> None:
        # An earlier build's library may come from other sources or flags.
        Path(self.get_ext_fullpath(ext.name)).unlink(missing_ok=True)
        if self.compiler.compiler_type == "msvc":
            ext.extra_compile_args = MSVC_FLAGS
        else:
            ext.extra_compile_args = [*GNU_FLAGS, "-fvisibility=hidden", "-g0"]
            ext.extra_link_args = GNU_FLAGS
        super().build_extension(ext)

    def get_ext_filename(self, fullname: str) -> str:
        # With the extra dot, tools that list modules do not take it for one.
        suffix = ".cpu.dll" if sys.platform == "win32" else ".cpu.so"
        return str(Path(*fullname.split("."))) + suffix

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []  # it has no PyInit function


class BuildPython(build_py):
    """Puts the CUDA source in the package. An editable install reads it from csrc/."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            target = Path(self.build_lib, "balancedp", "reduce", CUDA_SOURCE.name)
            self.copy_file(str(CUDA_SOURCE), str(target))


class BuildWheel(bdist_wheel):
    """Tags the wheel for any Python 3, since the library uses none of Python's interface."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            "balancedp.reduce.weighted_sum",
            sources=sorted(path.as_posix() for path in Path("csrc").glob("*.cpp")),
            language="c++",
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildLibrary, "build_py": BuildPython, "bdist_wheel": BuildWheel},
)
