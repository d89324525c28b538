"""Compiles a C++ file against the running PyTorch, once for all the processes that want it."""

import contextlib
import ctypes
import fcntl
import hashlib
import inspect
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch

from .._errors import UnavailableError
from .._native import __version__

SHIM = Path(__file__).parent / "shim"

_log = logging.getLogger("hostpin")


def load(source: Path) -> ctypes.CDLL:
    """The library built from ``source``. Its functions hold the GIL."""
    name = f"{source.stem}-{_key(source)}.so"
    with contextlib.ExitStack() as stack:
        try:
            folder = _cache()
            if _is_whole(folder / name):
                return _open(folder / name)
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / f"{name}.lock").open("a"))
        except (OSError, KeyError) as why:
            _log.warning("cannot cache %s: %s; set TORCH_EXTENSIONS_DIR to a folder", name, why)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        else:
            # The lock only saves work, so a file system that has none is no obstacle.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
        if not _is_whole(folder / name):
            _compile(source, folder / name)
        return _open(folder / name)


def _cache() -> Path:
    if folder := os.environ.get("TORCH_EXTENSIONS_DIR"):
        return Path(folder).absolute() / "hostpin"
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if not os.path.isabs(home):
        raise KeyError("HOME")
    return Path(home) / "hostpin"


def _key(source: Path) -> str:
    facts = (torch.__version__, torch.version.git_version, __version__, _flags())
    digest = hashlib.sha256(repr((facts, platform.machine(), platform.libc_ver())).encode())
    for file in (source, *sorted(SHIM.glob("*.h"))):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _flags() -> list[str]:
    package = Path(torch.__file__).parent
    # Conda keeps the headers beside the real libraries, outside the package.
    prefix = (package / "lib/libc10.so").resolve().parent.parent
    options = inspect.signature(torch.cuda.memory._record_memory_history).parameters
    return [
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-w"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(["-DHOSTPIN_SNAPSHOTS"] if "record_pinned_host_memory" in options else []),
        *(f"-I{folder}" for folder in (SHIM.resolve(), package / "include", prefix / "include")),
        *(f"-L{package / 'lib'}", "-ltorch_cpu", "-lc10"),
    ]


def _is_whole(library: Path) -> bool:
    """Whether it ends in its own digest. Loading a truncated library would kill the process."""
    try:
        contents = library.read_bytes()
    except FileNotFoundError:
        return False
    return hashlib.sha256(contents[:-32]).digest() == contents[-32:]


def _compile(source: Path, library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    tried = f"cannot build {source.name} for PyTorch {torch.__version__} with {compiler[0]}"
    _log.info("building %s", library)
    try:
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch, library.name)
            command = [*compiler, str(source), "-o", str(built), *_flags()]
            run = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if run.returncode != 0:
                lines = run.stderr.splitlines()
                said = "\n".join(([line for line in lines if "error" in line] or lines)[:10])
                raise UnavailableError(
                    f"{tried}: it exited with {run.returncode}; this needs a C++20 compiler, "
                    f"named by CXX, and a PyTorch whose interface hostpin knows\n{said}"
                )
            contents = built.read_bytes()
            built.write_bytes(contents + hashlib.sha256(contents).digest())
            built.replace(library)
    except OSError as why:
        raise UnavailableError(f"{tried}: {why}; install g++, or name a compiler in CXX") from why


def _open(library: Path) -> ctypes.CDLL:
    try:
        return ctypes.PyDLL(str(library))
    except OSError as why:
        raise UnavailableError(
            f"cannot load {why}; delete it, and set CXX to a compiler that suits this PyTorch"
        ) from why
