"""A DataLoader that pins its batches feeds non_blocking copies to a stalled stream."""

import pytest
from rig import install_if, on_cuda, remove_the_shims_fence, sim, stalled, stock_and_installed

import torch
from fresh import needs_install

BATCHES = 40


def feed(workers):
    """Drops each batch as soon as its copy is queued. Gives how many of them arrived wrong."""
    data = torch.randint(256, (BATCHES * 8, 10_007), dtype=torch.uint8)
    loader = torch.utils.data.DataLoader(data, batch_size=8, pin_memory=True, num_workers=workers)
    arrived = []
    with stalled() as stream, torch.cuda.stream(stream):
        for batch in loader:
            assert batch.is_pinned()
            arrived.append(batch.to("cuda", non_blocking=True))
        assert len(arrived) == BATCHES <= sim()["pending"] and sim()["copied_bytes"] == 0
    assert (sim()["copied_bytes"], sim()["pageable_copies"]) == (data.nbytes, 0)
    pairs = zip(arrived, data.split(8), strict=True)
    return sum(not torch.equal(got.cpu(), sent) for got, sent in pairs)


@stock_and_installed
@pytest.mark.parametrize("workers", [0, 2])
@on_cuda("abort_after_fork")
def test_every_byte_arrives(ours, workers):
    import hostpin

    install_if(ours)
    assert feed(workers) == 0
    stats = hostpin.stats()
    assert sum(pool["allocations"] for pool in stats["pools"]) == (BATCHES if ours else 0)
    # PyTorch's own allocator asks the runtime for memory, and hostpin's driver registers its own.
    assert (sim()["host_allocations"] == 0) == (sim()["registrations"] > 0) == ours
    assert not ours or stats["drivers"]["cuda"]["register_calls"] == sim()["calls:register"]


@needs_install
@pytest.mark.parametrize("workers", [0, 2])
@on_cuda()
def test_without_the_shims_fence_batches_arrive_wrong(workers, tmp_path):
    remove_the_shims_fence(tmp_path)
    install_if(True)
    assert feed(workers) > 0
