"""Times a pinned tensor's whole life after install(), beside stock PyTorch in the same run.

One cycle allocates with pin_memory=True, copies with non_blocking=True, and frees. Run it on a
release build, with PyTorch's CUDA build. `cargo xtask bench-torch` does so on the simulator.

An allocator cannot be uninstalled, so each has a process of its own. The two take turns at short
rounds, and the ratio is the median over neighbouring rounds, so that the machine's load cancels.
The processor time is that of the threads that run the cycles, and suffers less from other load.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import hostpin.torch
import torch

SIZES = (4 << 10, 4 << 20)
THREADS = (1, 2)
# A round is a number of steps. Each ends by waiting for the stream, as a training step does.
STEPS, CYCLES_IN_STEP = 32, 16

# Each process starts its own threads, when it first gives them work.
workers = ThreadPoolExecutor(max(THREADS))


def run_steps(stream: torch.cuda.Stream, size: int) -> int:
    """Gives the nanoseconds of processor time that this thread took."""
    began = time.thread_time_ns()
    with torch.cuda.stream(stream):
        target = torch.empty(size, dtype=torch.uint8, device="cuda")
        for _ in range(STEPS):
            for _ in range(CYCLES_IN_STEP):
                source = torch.empty(size, dtype=torch.uint8, pin_memory=True)
                target.copy_(source, non_blocking=True)
                del source
            stream.synchronize()
    return time.thread_time_ns() - began


def time_round(size: int, threads: int) -> tuple[float, float]:
    """One cycle's elapsed and processor time, while each thread copies in a stream of its own."""
    streams = [torch.cuda.Stream() for _ in range(threads)]
    began = time.perf_counter_ns()
    used = sum(workers.map(run_steps, streams, [size] * threads))
    cycles = threads * STEPS * CYCLES_IN_STEP
    return (time.perf_counter_ns() - began) / cycles, used / cycles


def compare(ours: Sequence[float], stock: Sequence[float]) -> str:
    """Both medians, and the median ratio with its quartiles."""
    low, middle, high = statistics.quantiles(a / b for a, b in zip(ours, stock, strict=True))
    medians = f"{statistics.median(ours):.0f} | {statistics.median(stock):.0f}"
    return f"{medians} | {middle:.2f} ({low:.2f} to {high:.2f})"


def install() -> None:
    if not hostpin.torch.install():
        raise RuntimeError("this needs PyTorch's CUDA build, and a device or the simulator")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200, help="for each row and allocator")
    count = parser.parse_args().rounds
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, fork) as ours, ProcessPoolExecutor(1, fork) as stock:
        ours.submit(install).result()
        print("| Size | Threads | Time | hostpin, ns | Stock, ns | Ratio (quartiles) |")
        print("|---|--:|---|--:|--:|--:|")
        for size in SIZES:
            for threads in THREADS:
                times = {ours: [], stock: []}
                for turn in range(count):
                    for arm in (ours, stock) if turn % 2 else (stock, ours):
                        times[arm].append(arm.submit(time_round, size, threads).result())
                row = f"| {hostpin.format_size(size)} | {threads}"
                for index, clock in enumerate(("elapsed", "processor")):
                    figures = ([pair[index] for pair in rounds] for rounds in times.values())
                    print(f"{row} | {clock} | {compare(*figures)} |", flush=True)


if __name__ == "__main__":
    main()
