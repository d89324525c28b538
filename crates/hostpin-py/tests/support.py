"""What the Python tests share: processes of their own, simulators, and the guides' examples."""

import ctypes
import functools
import os
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
KIB, MIB = 1 << 10, 1 << 20
VENDORS = {
    "cuda": "libcuda.so.1",
    "rocm": "libamdhip64.so.6",
    "supa": "libsupart.so.2",
    "npu": "libascendcl.so",
    "xpu": "libze_loader.so.1",
}
PATIENCE = 120


def clean_environment(**extra):
    """This process's environment without the settings that hostpin reads, on the host driver."""
    ours = re.compile(r"HOSTPIN_|DS_|LOCAL_|OMPI_|MPI_|MV2_|SLURM_")
    kept = {name: value for name, value in os.environ.items() if not ours.match(name)}
    path = os.pathsep.join(filter(None, [kept.get("PYTHONPATH"), str(Path(__file__).parent)]))
    return kept | {"PYTHONPATH": path, "HOSTPIN_DRIVER": "host"} | extra


def simulator(*vendors):
    """The variables that load these vendors' simulators. A lone vendor is also chosen."""
    folder = TARGET / "simulators"
    files = {f"HOSTPIN_{name.upper()}_LIBRARY": str(folder / VENDORS[name]) for name in vendors}
    return files | {"HOSTPIN_DRIVER": "" if len(vendors) > 1 else [*vendors, "host"][0]}


def limit_memlock(nbytes):
    """Lowers RLIMIT_MEMLOCK, and drops CAP_IPC_LOCK from this thread so that it binds root too."""
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (nbytes, nbytes))
    libc, cap_ipc_lock = ctypes.CDLL(None), 14
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    for index in range(3):
        sets[index] &= ~(1 << cap_ipc_lock)
    assert libc.capset(header, sets) == 0
    # Otherwise root would have it back after an exec.
    no_new_privileges = 38
    assert libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0


def run_python(*arguments, env=None, **options):
    """Runs this interpreter in a clean environment, with `env` added."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=clean_environment(**(env or {})),
        capture_output=True,
        text=True,
        timeout=options.pop("timeout", PATIENCE),
        **options,
    )


def isolated(*vendors, env=None, memlock=None):
    """Runs a test in a new process, with the vendors' simulators, or the one that its `vendor`
    parameter names. It must write nothing to standard error, where simulators report leaks."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            named = [arguments["vendor"]] if arguments.get("vendor") in VENDORS else vendors
            script = f"""
import gc, runpy, support
from pathlib import PosixPath
{f"support.limit_memlock({memlock})" if memlock else ""}
runpy.run_path({test.__code__.co_filename!r})[{test.__name__!r}].__wrapped__(**{arguments!r})
import hostpin
gc.collect()
hostpin.trim()
"""
            done = run_python("-c", script, env=simulator(*named) | (env or {}))
            assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr

        return launch

    return decorate


class Sim:
    """The controls of the simulator that `vendor`'s driver loads. See docs/simulators.md."""

    def __init__(self, vendor):
        self._library = ctypes.CDLL(str(TARGET / "simulators" / VENDORS[vendor]))
        self._library.hostpin_sim_get.restype = ctypes.c_int64

    def set(self, settings):
        assert self._library.hostpin_sim_set(settings.encode()) == 0, settings

    def __getitem__(self, figure):
        value = self._library.hostpin_sim_get(figure.encode())
        assert value >= 0, figure
        return value

    def list(self, name):
        text = ctypes.create_string_buffer(1 << 16)
        self._library.hostpin_sim_list(name.encode(), text, ctypes.c_size_t(len(text)))
        return text.value.decode().splitlines()

    def framework(self, function, *arguments):
        """Calls one of the functions that play a framework."""
        call = getattr(self._library, f"hostpin_sim_{function}")
        gives_handle = function in ("create_stream", "alloc_device", "end_capture")
        call.restype = ctypes.c_size_t if gives_handle else ctypes.c_int
        return call(*map(ctypes.c_size_t, arguments))


def c_function(slot, *types):
    """The function at `slot` of the capsule's table, whose result and parameters have `types`."""
    find = ctypes.pythonapi.PyCapsule_Import
    find.restype = ctypes.POINTER(ctypes.c_size_t)
    return ctypes.CFUNCTYPE(*types)(find(b"hostpin._C_API", 0)[slot])


def keep_until_through_capsule(address, has_passed):
    """Gives the memory around `address` a fence, as an extension module would."""
    fence = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(lambda _: bool(has_passed()))
    # The callback must outlive every poll.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(fence))
    keep_until = c_function(26, ctypes.c_int, *[ctypes.c_void_p] * 4)
    assert keep_until(address, fence, None, None) == 0


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE / 4
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


def status_bytes(field):
    """A figure of /proc/self/status, such as VmLck."""
    return (
        int(re.search(rf"^{field}:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.M)[1])
        * KIB
    )


def in_forked_child(work):
    """Runs `work` in a child, and gives its exit code: 0, 1 for an exception, or minus a signal."""
    child = os.fork()
    if child == 0:
        try:
            work()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def run_guide(name, folder, env=None):
    """Runs the Python examples of docs/`name` in order, as one script, in `folder`.

    Line numbers in a traceback are the guide's.
    """
    guide = ROOT / "docs" / name
    lines, inside = [], False
    for line in guide.read_text().splitlines():
        if line.startswith("```"):
            inside = line.strip() == "```python"
            line = ""
        lines.append(line if inside else "")
    assert any(lines), f"{guide} has no examples"
    script = Path(folder) / f"{guide.stem}_guide.py"
    script.write_text("\n".join(lines))
    done = run_python(script, env=env, cwd=folder, timeout=4 * PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
