"""Checks hostpin under this machine's PyTorch and device, and prints a report in Markdown.

Run it with hostpin on PYTHONPATH. It exits with 1 if a check fails. A check that needs a device or
a compiler that is not here is reported as skipped. The most telling checks come first, and each row
is written as soon as it is known, so a run that is killed keeps them.

Each check has a process of its own, since an allocator cannot be uninstalled and a check may crash.
They are forked from this one, which imports PyTorch and builds the shim once, and starts no driver.
"""

import argparse
import contextlib
import ctypes
import functools
import json
import os
import select
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import time
import traceback

try:
    import torch
except ImportError as missing:
    print(f"## PyTorch\n\nEvery check was skipped: {missing}.")
    sys.exit(0)

import hostpin.torch
from hostpin.torch import _install

KIB, MIB = 1 << 10, 1 << 20
PR_SET_PDEATHSIG = 1
NO_DEVICE = "PyTorch has no device here"

# Why the checks of install() cannot run, if they cannot.
no_shim = None


class Skipped(Exception):
    pass


def expect(condition, otherwise):
    if not condition:
        raise AssertionError(otherwise)


def device():
    if not torch.accelerator.is_available():
        raise Skipped(NO_DEVICE)
    kind = torch.accelerator.current_accelerator().type
    return torch.device(kind, torch.accelerator.current_device_index())


def pytorch_pinned(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)


def hostpin_pinned(nbytes):
    return hostpin.torch.empty(nbytes, dtype=torch.uint8)


def registered(nbytes):
    return hostpin.torch.register(torch.empty(nbytes, dtype=torch.uint8))


def seen_as_pinned():
    # PyTorch calls nothing pinned until it has used the device.
    torch.ones(1).to(device())
    expect(not torch.empty(MIB).is_pinned(), "PyTorch calls ordinary memory pinned")
    for make in (hostpin_pinned, registered):
        expect(make(MIB).is_pinned(), f"PyTorch calls the tensor from {make.__name__} pageable")
    return "`empty` and `register`"


@contextlib.contextmanager
def busy_stream():
    """Makes current a new stream, which is busy for longer than a few allocations take."""
    before, stream = torch.accelerator.current_stream(), torch.Stream(device())
    torch.accelerator.set_stream(stream)
    occupy()
    yield stream
    torch.accelerator.set_stream(before)


def occupy():
    if device().type == "cuda":
        torch.cuda._sleep(2_000_000_000)
        return
    ballast = torch.empty(64 * KIB, dtype=torch.uint8, device=device())
    for _ in range(200):
        ballast.copy_(ballast.flip(0))


def survives_a_busy_stream(make):
    """Frees a tensor whose copy is still queued, and overwrites all that can then be allocated."""
    to = torch.empty(MIB - 4096, dtype=torch.uint8, device=device())
    # Pinning more may wait for the stream, which would hide the race.
    [make(MIB) for _ in range(10)]
    source = make(MIB).fill_(1)
    with busy_stream() as stream:
        to.copy_(source[4096:], non_blocking=True)
    was_busy = not stream.query()
    del source
    others = [make(MIB).fill_(2) for _ in range(8)]
    stream.synchronize()
    expect(to.cpu().eq(1).all(), f"memory from {make.__name__} was reused during its copy")
    expect(was_busy, f"the copy from {make.__name__} had already ended, so it was not asynchronous")
    return f"{len(others)} later allocations left the copy intact"


def offload_keeps_gradients():
    where = device() if torch.accelerator.is_available() else torch.device("cpu")
    layer = torch.nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).to(where)
    batch = torch.randn(8, 64, 64).to(where)

    def gradients(context):
        # The fused attention kernels add in an order that changes from run to run.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), context:
            loss = model(batch).square().sum()
        getattr(context, "synchronize", list)()
        return torch.cat([g.cpu().view(-1) for g in torch.autograd.grad(loss, model.parameters())])

    stock = gradients(contextlib.nullcontext())
    if not torch.equal(stock, gradients(contextlib.nullcontext())):
        raise Skipped("PyTorch's own gradients differ from run to run here")
    for pin_memory in (True, False):
        offload = hostpin.torch.offload_activations(pin_memory)
        expect(torch.equal(gradients(offload), stock), f"they differ with {pin_memory=}")
        moved = offload.stats()[str(where)]["prefetches"]["bytes"]
        expect(moved > 0, "nothing came back from the host")
    return f"on `{where}`, pinned and pageable, {hostpin.format_size(moved)} each way"


def build_shim():
    compiler = (shlex.split(os.environ.get("CXX", "")) or ["c++"])[0]
    try:
        _install.require_interface()
    except hostpin.UnavailableError as why:
        raise Skipped(why) from why
    try:
        return f"in {seconds(_install.load_shim):.1f} s"
    except hostpin.UnavailableError as why:
        if shutil.which(compiler) is None:
            raise Skipped(f"there is no C++ compiler called {compiler}") from why
        raise


def install():
    if no_shim:
        raise Skipped(no_shim)
    expect(hostpin.torch.install(), "install() found no accelerator")


def loader_feeds_a_busy_stream():
    install()
    data = torch.randint(256, (32, 8, 10_007), dtype=torch.uint8)
    to = torch.empty_like(data, device=device())
    loader = torch.utils.data.DataLoader(data, batch_size=None, pin_memory=True, num_workers=1)
    # Pinning more, or forking, may wait for the stream, which would hide the race.
    list(loader)
    batches = iter(loader)
    with busy_stream() as stream:
        for row, batch in zip(to, batches, strict=True):
            expect(batch.is_pinned() and served() >= batch.nbytes, "a batch is not hostpin's")
            row.copy_(batch, non_blocking=True)
    was_busy = not stream.query()
    stream.synchronize()
    wrong = int(to.cpu().ne(data).flatten(1).any(1).sum())
    expect(wrong == 0, f"{wrong} of {len(data)} batches arrived wrong")
    expect(was_busy, "the copies had already ended, so they were not asynchronous")
    return f"{len(data)} batches arrived whole"


def uploads_follow_a_fork():
    """Some kernels move the parent to new pages at such a write, and leave the device behind."""
    install()
    source, (waiting, ended) = pytorch_pinned(4 * MIB).fill_(1), os.pipe()
    if os.fork() == 0:
        os.close(ended)
        os.read(waiting, 1)
        os._exit(0)
    stale = int(source.fill_(2).to(device(), non_blocking=True).cpu().ne(2).sum())
    expect(stale == 0, f"{stale} bytes reached the device as they were before the fork")
    return "pinned, forked, rewritten, uploaded and compared"


def child_uses_the_device():
    def upload():
        source = pytorch_pinned(MIB).fill_(3)
        expect(source.to(device(), non_blocking=True).cpu().eq(3).all(), "the copy differs")
        expect(served() == MIB, "the child did not use hostpin")

    install()
    result, detail = attempt_apart(upload, None)
    expect(result == "passed", f"in the child: {detail}")
    return "a child forked after it pinned and uploaded"


def exits_quietly():
    if no_shim:
        raise Skipped(no_shim)
    script = f"""
import torch, hostpin.torch as ht
ht.install()
kept = [torch.ones(1 << 18).pin_memory(), ht.empty(1 << 18), ht.register(torch.ones(1 << 18))]
torch.kept = kept + [tensor.to({device().type!r}, non_blocking=True) for tensor in kept]
"""
    status = subprocess.run([sys.executable, "-c", script]).returncode
    expect(status == 0, f"the interpreter exited with {status}")
    return "with three kinds of pinned tensor alive"


def served():
    return hostpin.stats()["tags"].get("torch", 0)


def unchanged_code_is_served():
    install()
    tensor = torch.ones(MIB, dtype=torch.uint8).pin_memory()
    expect(tensor.is_pinned() and served() == MIB, "pin_memory() did not use hostpin")
    loader = torch.utils.data.DataLoader(
        tensor.view(16, -1), batch_size=4, pin_memory=True, num_workers=1
    )
    batches = list(loader)
    expect(all(batch.is_pinned() for batch in batches), "DataLoader's batches are pageable")
    expect(served() == 2 * MIB, "DataLoader did not use hostpin")
    if device().type == "cuda":
        active = torch.cuda.host_memory_stats()["active_bytes.current"]
        expect(active == 2 * MIB, f"host_memory_stats gives {active} active bytes")
    del tensor, loader, batches
    # In PyTorch 2.11 only CUDA has such a function.
    (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()
    expect(hostpin.stats()["pools"][0]["held"]["current"] == 0, "empty_host_cache left memory")
    return f"`pin_memory()`, `DataLoader` and cache emptying, in the `{device().type}` slot"


def installed_under_a_busy_stream():
    install()
    return survives_a_busy_stream(pytorch_pinned)


def graphs_keep_their_memory():
    install()
    if device().type != "cuda":
        raise Skipped("it needs CUDA or HIP graphs")
    to, graph = torch.zeros(MIB, dtype=torch.uint8, device=device()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        to.copy_(pytorch_pinned(MIB).fill_(1), non_blocking=True)
    others = [pytorch_pinned(MIB).fill_(2) for _ in range(8)]
    graph.replay()
    expect(to.cpu().eq(1).all(), "a captured block was reused")
    return f"{len(others)} later allocations left the replay intact"


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def measure(make, size):
    """One row of the comparison. Each runs in a new process, so its first pin is cold."""
    to = torch.empty(size, dtype=torch.uint8, device=device())
    make(1)
    held = []
    cold = seconds(lambda: held.append(make(size)))
    warm = [seconds(lambda: [make(4 * KIB) is None for _ in range(200)]) for _ in range(21)]

    def upload():
        to.copy_(held[0], non_blocking=True)
        torch.accelerator.synchronize()

    uploads = [seconds(upload) for _ in range(5)]
    before = resident()
    held += [make(size * sixteenths // 16).fill_(0) for sixteenths in range(3, 15)]
    return [
        cold * 1e3,
        statistics.median(warm) / 200 * 1e9,
        size / statistics.median(uploads) / 1e9,
        (resident() - before) / sum(map(len, held[1:])),
    ]


def measure_installed(size):
    install()
    return measure(pytorch_pinned, size)


CHECKS = {
    "`install()` feeds a busy stream from a `DataLoader`": loader_feeds_a_busy_stream,
    "`install()` uploads what is written after a fork": uploads_follow_a_fork,
    "`install()` leaves the device to a forked child": child_uses_the_device,
    "`install()` reuses nothing under a busy stream": installed_under_a_busy_stream,
    "`install()` keeps a graph's memory": graphs_keep_their_memory,
    "`install()` serves unchanged code": unchanged_code_is_served,
    "PyTorch sees hostpin's memory as pinned": seen_as_pinned,
    "`empty` is not reused under a busy stream": lambda: survives_a_busy_stream(hostpin_pinned),
    "`register` outlasts a busy stream": lambda: survives_a_busy_stream(registered),
    "`offload_activations` keeps gradients identical": offload_keeps_gradients,
    "The interpreter exits cleanly": exits_quietly,
}
ALLOCATORS = {
    "Stock PyTorch": lambda size: measure(pytorch_pinned, size),
    "`hostpin.torch.empty`": lambda size: measure(hostpin_pinned, size),
    "`install()`": measure_installed,
}


def attempt(check):
    try:
        return "passed", check()
    except Skipped as why:
        return "skipped", str(why)
    except Exception as why:
        traceback.print_exc()
        return "FAILED", f"{type(why).__name__}: {why}"


def attempt_apart(check, time_limit):
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            # Whatever a library prints must stay out of the table.
            os.dup2(sys.stderr.fileno(), 1)
            os.write(writer, json.dumps(attempt(check)).encode() + b"\n")
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as answers:
        if not select.select([answers], [], [], time_limit)[0]:
            # A process that is stuck in a driver may never end, so it is not waited for.
            os.kill(child, signal.SIGKILL)
            return "FAILED", f"it did not end in {time_limit:g} s"
        answer = answers.readline()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return tuple(json.loads(answer)) if answer else ("FAILED", f"its process exited with {status}")


def row(*cells):
    cells = (" ".join(str(cell).replace("|", "\\|").split()) for cell in cells)
    print("|", " | ".join(cells), "|", flush=True)


def report(size, time_limit):
    global no_shim
    print(f"## PyTorch\n\nhostpin {hostpin.__version__}, PyTorch {torch.__version__}.\n")
    print("| Check | Result | Detail |\n|---|---|---|", flush=True)
    results = []

    def conclude(name, result, detail):
        results.append(result)
        row(name, result, detail)

    found, detail = attempt_apart(lambda: f"`{device()}`", time_limit)
    conclude("PyTorch starts its device", found, detail)
    built, detail = attempt(build_shim) if found == "passed" else ("skipped", NO_DEVICE)
    conclude("The shim builds", built, detail)
    no_shim = {"passed": None, "skipped": detail, "FAILED": "the shim did not build"}[built]
    for name, check in CHECKS.items():
        conclude(name, *attempt_apart(check, time_limit))

    print(
        f"\n| Allocator | First pin of {hostpin.format_size(size)}, ms | Warm allocation, ns "
        "| Upload, GB/s | Memory grown ÷ asked for, 12 sizes |\n|---|--:|--:|--:|--:|",
        flush=True,
    )
    for name, work in ALLOCATORS.items():
        result, detail = attempt_apart(functools.partial(work, size), time_limit)
        if result == "passed":
            results.append(result)
            row(name, *(f"{figure:.2f}" for figure in detail))
        else:
            conclude(name, result, detail)
    passed, failed, skipped = map(results.count, ("passed", "FAILED", "skipped"))
    print(f"\n{passed} passed, {failed} failed, {skipped} skipped.")
    return int(failed > 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--size", type=hostpin.parse_size, default="320MiB", help="the buffer that is timed"
    )
    parser.add_argument("--time-limit", type=float, default=60, help="the seconds for each check")
    options = parser.parse_args()
    return report(options.size, options.time_limit)


if __name__ == "__main__":
    sys.exit(main())
