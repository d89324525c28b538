"""The real SGLang's hook registry and host pool module, through the plugin.

Its pools for each kind of attention import compiled kernels, so a small pool here takes their
place, on their real base class.
"""

import logging.handlers
import os
import sys

import pytest
from rig import on_cuda, sim

import torch
from support import MIB

named = on_cuda(SGLANG_PLUGINS="other, hostpin")


def start():
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.srt.mem_cache.pool_host import common

    return common


def counted():
    import hostpin

    return hostpin.stats()["tags"].get("sglang", 0)


def new_pool(allocator_type, padded=False):
    """A pool of 8 MiB, in pages of 64 KiB."""
    from sglang.srt.mem_cache.pool_host import base, common

    class Pool(base.HostKVCache):
        _transfer_device = torch.device("cuda")
        layer_num = target_layer_num = 1

        def init_kv_buffer(self):
            allocate = common.ALLOC_MEMORY_FUNCS["cuda"]
            where = {"device": "cpu", "pin_memory": True, "allocator": self.allocator}
            if padded:
                return common.alloc_padded_pages(
                    allocate, (1000,), 128, 1 << 16, self.dtype, **where
                )
            return allocate(
                (128, 1 << 16), self.dtype, **where, registration_granularity_bytes=1 << 16
            )

    Pool.__abstractmethods__ = frozenset()
    base.host_memory_preflight = lambda lengths, *_: (sum(lengths), 1 << 40)
    sizes = {"device_capacity_tokens": 64, "size_per_token": 1 << 16, "host_token_capacity": 128}
    return Pool(
        **sizes,
        **dict.fromkeys(["start_layer", "end_layer", "host_to_device_ratio", "host_size"], 0),
        dtype=torch.uint8,
        page_size=1,
        layout="page_first",
        pin_memory=True,
        device="cpu",
        allocator_type=allocator_type,
    )


@named
def test_a_host_pool_pins_copies_and_unpins_through_the_plugin():
    common = start()
    import hostpin

    assert common.device_uses_allocator("cuda") and hostpin.config()["node_budget_share"] == "75%"
    for way in [("default",), ("shm",), ("default", True)]:
        pool = new_pool(*way)
        buffer, data = pool.kv_buffer, torch.randint(256, (1000,), dtype=torch.uint8)
        assert counted() == sim()["registered_bytes"] == 8 * MIB and not buffer.any()
        buffer[3, :1000] = data
        buffer[127, :1000].copy_(buffer[3, :1000].to("cuda", non_blocking=True), non_blocking=True)
        torch.cuda.synchronize()
        assert torch.equal(buffer[127, :1000], data)
        pool.destroy()
        assert counted() == sim()["registered_bytes"] == 0
    assert sim()["pageable_copies"] == sim()["nonresident_pages"] == 0
    assert sim()["calls:register"] == hostpin.stats()["drivers"]["cuda"]["register_calls"] == 3


@named
def test_a_pool_that_is_never_destroyed_is_unpinned_before_it_is_unmapped():
    start()
    pool = new_pool("default")
    view = pool.kv_buffer[5]
    del pool
    assert counted() == 8 * MIB and view.is_pinned()
    del view
    assert counted() == sim()["registrations"] == 0


@on_cuda(SGLANG_PLUGINS="hostpin", SGLANG_HICACHE_HOST_REGISTER_CHUNK_GB="1")
def test_registrations_are_split_only_between_records():
    common, record = start(), 3 * MIB + 512
    allocate = common.ALLOC_MEMORY_FUNCS["cuda"]
    for granularity, count in (record, 2), (None, 1):
        buffer = allocate(
            (350, record), torch.uint8, "cpu", True, common.HostTensorAllocator(), granularity
        )
        lengths = [int(line.split()[1], 0) for line in sim().list("registrations")]
        assert [it % record for it in lengths] == [0] * count and sum(lengths) == buffer.nbytes
        del buffer


@on_cuda(SGLANG_PLUGINS="hostpin", HOSTPIN_CONF="budget:4MiB")
def test_a_pool_beyond_the_budget_is_an_error():
    start()
    import hostpin

    for allocator in "default", "shm":
        with pytest.raises(hostpin.OverBudgetError):
            new_pool(allocator)
    assert (sim()["calls:register"], hostpin.stats()["pageable"]) == (0, {})


def pins_by_itself():
    import hostpin

    pool = new_pool("default")
    assert sim()["registered_bytes"] == 8 * MIB
    assert (hostpin.stats()["drivers"], "node_budget_share" in hostpin.config()) == ({}, False)
    pool.destroy()


@on_cuda()
def test_it_does_nothing_unless_it_is_named():
    start()
    assert "hostpin._sglang" in sys.modules
    pins_by_itself()


@named
def test_it_declines_without_a_driver_for_the_device():
    os.environ["HOSTPIN_CUDA_LIBRARY"] = "none"
    start()
    pool = new_pool("default")
    assert (sim()["registered_bytes"], counted()) == (8 * MIB, 0)
    pool.destroy()
    assert sim()["registered_bytes"] == 0


@named
def test_it_declines_when_a_hook_has_changed():
    from sglang.srt.mem_cache.pool_host import common

    log, theirs = logging.handlers.BufferingHandler(9), common._cuda_host_unregister
    logging.getLogger("hostpin").addHandler(log)
    common._cuda_host_unregister = lambda buffer, stream=None: theirs(buffer)
    start()
    (warning,) = (it.getMessage() for it in log.buffer)
    assert "SGLang 1.0.1" in warning and "_cuda_host_unregister takes (buffer, stream)" in warning
    pins_by_itself()
