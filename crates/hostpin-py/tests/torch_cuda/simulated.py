"""Puts this interpreter's CUDA build of PyTorch, unmodified, on the CUDA simulator.

Only libcudart is replaced, by the stand-in in cudart/. As a command, this takes Python's own
arguments, and runs them on the simulator that HOSTPIN_CUDA_LIBRARY names or on the checkout's:

    python simulated.py ../../kit/torch_check.py
"""

import functools
import hashlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = HERE / "cudart"
TARGET = HERE.parents[3] / os.environ.get("CARGO_TARGET_DIR", "target")
SIMULATOR = TARGET / "simulators/libcuda.so.1"


def real_runtime():
    """NVIDIA's own library, or None with a PyTorch that is not built for CUDA."""
    return next(Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/libcudart.so.*"), None)


@functools.cache
def stand_in():
    """The stand-in, built on first need against the real library's headers."""
    real, digest = real_runtime(), hashlib.sha256()
    for file in [real, Path(__file__), *sorted(SOURCES.rglob("*.*"))]:
        digest.update(file.read_bytes())
    library = TARGET / "cudart" / digest.hexdigest()[:16] / real.name
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            _build(real, Path(scratch)).replace(library)
    return library


def _build(real, folder):
    """Every function of `real` gets a weak definition that fails, which the sources override."""
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", real], text=True)
    names = [line.split()[2].partition("@")[0] for line in symbols.splitlines() if " T " in line]
    stub = '__attribute__((weak)) int {0}() {{ return stand_in_lacks("{0}"); }}'
    stubs = "\n".join(["int stand_in_lacks(const char*);", *map(stub.format, names)])
    (folder / "stubs.cpp").write_text(f'extern "C" {{\n{stubs}\n}}\n')
    # Each symbol has one version, whose name is the soname.
    (folder / "versions").write_text(f"{real.name} {{ global: cuda*; __cuda*; local: *; }};")
    command = [
        *("c++", "-std=c++20", "-shared", "-fPIC", "-Wall", "-Werror", "-o", real.name),
        *(f"-I{SOURCES}", "-isystem", real.parents[1] / "include"),
        *(*SOURCES.glob("*.cpp"), "stubs.cpp", SIMULATOR),
        f"-Wl,-soname,{real.name},--version-script=versions,--no-undefined",
    ]
    subprocess.run(command, cwd=folder, check=True)
    return folder / real.name


def variables(simulator=SIMULATOR):
    """PyTorch's libraries have an RPATH, so only preloading takes the real library's place."""
    # The loader splits LD_PRELOAD at spaces, which the folders' names may have.
    return {
        "LD_LIBRARY_PATH": f"{Path(simulator).parent}:{stand_in().parent}",
        "LD_PRELOAD": stand_in().name,
        "HOSTPIN_CUDA_LIBRARY": str(simulator),
        "HOSTPIN_DRIVER": "",
        # PyTorch never frees its streams or its caches.
        "HOSTPIN_SIM": "report_leaks:0",
    }


if __name__ == "__main__":
    arguments = sys.argv[1:]
    if arguments and arguments[0].endswith(".py"):
        arguments.insert(0, str(HERE / "arithmetic.py"))
    added = variables(os.environ.get("HOSTPIN_CUDA_LIBRARY", SIMULATOR))
    added["HOSTPIN_SIM"] += "," + os.environ.get("HOSTPIN_SIM", "")
    os.execve(sys.executable, [sys.executable, *arguments], os.environ | added)
