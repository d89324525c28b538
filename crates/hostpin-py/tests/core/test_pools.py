"""Pools with a cap of their own, and pools over a region."""

import gc
import mmap
import weakref

import numpy as np
import pytest

import hostpin
from hostpin import Accelerator, Backing
from support import KIB, MIB, wait_until


@pytest.fixture
def host():
    return Accelerator.open("host")


def test_at_its_cap_a_pools_policy_decides(host):
    pool = host.new_pool(max_pinned="256KiB", policy="require")
    block = pool.alloc(256 * KIB)
    with pytest.raises(hostpin.Error, match="max_pinned is 256"):
        pool.alloc(1)
    assert (block.state, pool.alloc(1, policy="prefer").state) == ("locked", "pageable")


def test_another_mapping_of_a_region_sees_its_pools_buffers(host):
    region = host.region(Backing.memfd(MIB))
    pool = region.new_pool("cache")
    pages = [pool.alloc(256 * KIB) for _ in range(4)]
    with mmap.mmap(region.fd, MIB) as other:
        for mark, page in enumerate(pages, 1):
            np.from_dlpack(page)[:] = mark
            assert other[page.address - region.address] == mark
    with pytest.raises(MemoryError, match="region"):
        pool.alloc(1)
    assert (pool.stats()["name"], page.state) == ("cache", region.state)

    del pool, pages
    with pytest.raises(hostpin.InUseError):
        region.close()
    del page
    region.close()
    with pytest.raises(hostpin.Error, match="closed"):
        region.new_pool()


def test_a_buffer_keeps_the_object_that_its_region_registered(host):
    class Cache(bytearray):
        pass

    owner = Cache(MIB)
    owner.region = host.register(owner)
    page, alive = owner.region.new_pool().alloc(100 * KIB), weakref.ref(owner)
    del owner
    gc.collect()
    memoryview(page)[0] = 7
    assert 7 in alive() and page.state == alive().region.state == "locked"
    del page
    wait_until(lambda: gc.collect() >= 0 and alive() is None)


def test_a_read_only_region_has_no_pool(host):
    with host.register(bytes(8 * KIB)) as region, pytest.raises(ValueError, match="read-only"):
        region.new_pool()
