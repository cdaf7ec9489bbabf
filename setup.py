"""Builds the extension with CMake and Ninja. It does not link torch, so torch is not needed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

OLDEST_ARCHITECTURE = 80
DEFAULT_ARCHITECTURES = ["80-real", "90"]
NAMED_ARCHITECTURES = {
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


def find_nvcc() -> str | None:
    if os.environ.get("D2F_CUDA") == "0":
        return None
    in_cuda_home = os.path.join(os.environ.get("CUDA_HOME", os.devnull), "bin", "nvcc")
    candidates = [in_cuda_home, "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, candidates)), None)


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def requested_architectures(request: str) -> list[str]:
    """Reads TORCH_CUDA_ARCH_LIST, leaving out what is too old for the kernels."""
    for name, versions in NAMED_ARCHITECTURES.items():
        request = request.replace(name, versions)
    architectures = []
    for major, minor, ptx in re.findall(r"(\d+)\.(\d)[af]?(\+PTX)?", request):
        if int(major + minor) >= OLDEST_ARCHITECTURE:
            architectures.append(major + minor + ("" if ptx else "-real"))
    if not architectures:
        sys.exit(f"TORCH_CUDA_ARCH_LIST={request!r} names no architecture of 8.0 or newer")
    return architectures


def cuda_architectures(nvcc: str) -> list[str]:
    if request := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return requested_architectures(request)
    if shutil.which("nvidia-smi"):
        capabilities = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        local = set(re.findall(r"^\d+$", capabilities.replace(".", ""), re.MULTILINE))
        known = set(re.findall(r"\d+", output_of(nvcc, "--list-gpu-arch")))
        if local and local <= known and min(map(int, local)) >= OLDEST_ARCHITECTURE:
            return sorted(local)
    return DEFAULT_ARCHITECTURES


def with_hopper_instructions(architectures: list[str]) -> list[str]:
    """wgmma needs machine code for sm_90a; the PTX for later GPUs must be plain sm_90."""
    hopper = {"90": ["90a-real", "90-virtual"], "90-real": ["90a-real"]}
    return [new for old in architectures for new in hopper.get(old, [old])]


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        module = Path(self.get_ext_fullpath(ext.name)).resolve()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": module.parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        if nvcc := find_nvcc():
            options["CMAKE_CUDA_COMPILER"] = nvcc
            options["CMAKE_CUDA_ARCHITECTURES"] = ";".join(
                with_hopper_instructions(cuda_architectures(nvcc))
            )
        else:
            print("d2f_ext: building without CUDA, so with the CPU kernels only", file=sys.stderr)
        source = str(Path(__file__).resolve().parent)
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        # --fresh: a cache from an earlier install names a build environment that is gone.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", source, "-B", self.build_temp]
        subprocess.run([*configure, *definitions], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


# The module is top-level so that `import d2f_ext` also works from inside the checkout, where the
# source folder hides the installed package.
setup(ext_modules=[Extension("_d2f_ext", sources=[])], cmdclass={"build_ext": CMakeBuild})
