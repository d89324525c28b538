"""A server whose workers share one cache, swap blocks in batches, and survive a killed worker.

Run it with ``python shared_cache.py``. With no accelerator it uses the host driver.
"""

import multiprocessing
import os
import random
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import hostpin

WORKERS, BLOCKS, BLOCK = 2, 16, 64 << 10
CACHE_BYTES = WORKERS * BLOCKS * BLOCK


def slot(rank: int, block: int) -> int:
    """Where a worker's share of a block lies in the cache. The shares of one block are adjacent."""
    return (block * WORKERS + rank) * BLOCK


def contents(rank: int, block: int) -> bytes:
    """This stands for what a model computes."""
    return random.Random(slot(rank, block)).randbytes(BLOCK)


def work(name: str, rank: int, server: Connection) -> None:
    gpu = hostpin.Accelerator.auto()
    # The worker answers at once, while its own slots are pinned in the background.
    cache = gpu.region(
        hostpin.Backing.transient(name, CACHE_BYTES),
        background=True,
        only=[(slot(rank, block), BLOCK) for block in range(BLOCKS)],
        dont_dump=True,
        tag="kv-cache",
    )
    stream, on_device = gpu.stream(), gpu.alloc_device(BLOCKS * BLOCK)
    for request, blocks in iter(server.recv, None):
        parts = [(slot(rank, block), block * BLOCK, BLOCK) for block in blocks]
        if request == "swap out":
            computed = b"".join(contents(rank, block) for block in range(BLOCKS))
            stream.upload(computed, on_device)
            stream.download_parts(on_device, cache, parts).wait()
            server.send(blocks)
        else:
            stream.upload_parts(cache, on_device, parts)
            found = bytearray(BLOCKS * BLOCK)
            stream.download(on_device, found).wait()
            server.send([it for it in blocks if found[it * BLOCK :][:BLOCK] == contents(rank, it)])


def start(name: str, rank: int) -> tuple[BaseProcess, Connection]:
    # A forked child could not use the device.
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=work, args=(name, rank, theirs), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def serve() -> None:
    name = f"shared-cache-{os.getpid()}"
    backing = hostpin.Backing.transient(name, CACHE_BYTES)
    # The server pins nothing. It keeps the cache alive while workers come and go.
    with hostpin.Accelerator.open("host").region(backing, only=[]):
        workers = [start(name, rank) for rank in range(WORKERS)]
        for _, line in workers:
            line.send(("swap out", list(range(0, BLOCKS, 2))))
        # A block counts as stored only once its copy has ended, so no torn one is ever read.
        stored = [line.recv() for _, line in workers]
        print(f"swapped out {sum(map(len, stored))} blocks")

        workers[0][0].kill()
        workers[0][0].join()
        workers[0] = start(name, 0)
        print("worker 0 was killed, and has been replaced")

        for (process, line), blocks in zip(workers, stored, strict=True):
            line.send(("swap in", blocks))
            print(f"swapped in {len(line.recv())} of {len(blocks)} blocks intact")
            line.send(None)
            process.join()
    print("the cache is", "still there" if os.path.exists(f"/dev/shm/{name}") else "gone")


if __name__ == "__main__":
    serve()
