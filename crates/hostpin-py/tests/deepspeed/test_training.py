"""Real ZeRO jobs on two ranks, with and without hostpin."""

import subprocess
import sys
from importlib.metadata import version

import pytest
from ranks import STAGES, launch

from support import MIB, clean_environment

MODES = ["allocator", "registration"]


@pytest.fixture(scope="module", params=["torchrun", "deepspeed"])
def ranks(request, tmp_path_factory, native_op):
    ways = [f"{mode}/{stage}" for mode in ["stock", *MODES] for stage in STAGES]
    ways += ["stock/swap", "allocator/swap", f"--native_op={native_op.__file__}"]
    return launch(request.param, tmp_path_factory.mktemp("job"), 128, ways)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("mode", MODES)
def test_losses_are_bit_identical_to_stock(ranks, mode, stage):
    for rank in ranks:
        stock = rank[f"stock/{stage}"]["losses"]
        assert len(set(stock)) == 5
        assert rank[f"{mode}/{stage}"]["losses"] == stock
        assert rank["warnings"] == []


@pytest.mark.parametrize("stage", STAGES)
def test_the_pool_served_every_buffer(ranks, stage):
    for rank in ranks:
        stock, ours = rank[f"stock/{stage}"], rank[f"allocator/{stage}"]
        assert (stock["pinned"], stock["stats"]["budget"]["pinned"]["peak"]) == ([False], 0)
        assert (ours["pinned"], ours["stats"]["pageable"]) == ([True], {})
        assert ours["allocations"] == ours["asked"] > 0
        held = ours["stats"]["tags"]["deepspeed"]
        assert ours["stats"]["budget"]["pinned"]["current"] >= held > ours["asked_bytes"] // 2


@pytest.mark.parametrize("stage", STAGES)
def test_every_native_buffer_was_registered_through_hostpin(ranks, stage):
    for rank in ranks:
        ours = rank[f"registration/{stage}"]
        assert ours["registrations"] == ours["asked"] > 0
        assert ours["registered_bytes"] == ours["asked_bytes"]


def test_the_ranks_split_the_budget(ranks):
    script = "import hostpin; print(hostpin.stats()['budget']['limit_bytes'])"
    whole = int(subprocess.check_output([sys.executable, "-c", script], env=clean_environment()))
    for rank in ranks:
        budget = rank["allocator/2"]["stats"]["budget"]
        assert (budget["ranks"], budget["limit_bytes"]) == (2, whole // 2)


@pytest.mark.parametrize("stage", STAGES)
def test_destroy_unpins_the_optimizers_buffers(ranks, stage):
    for rank in ranks:
        assert not any(rank[f"allocator/{stage}"]["pinned_after_destroy"])
        registered = rank[f"registration/{stage}"]
        assert registered["held_after_destroy"] < registered["stats"]["tags"]["deepspeed"]


@pytest.mark.parametrize("stage", STAGES)
def test_nothing_stays_locked_once_a_destroyed_engine_has_gone(ranks, stage):
    if stage == 3 and version("deepspeed").startswith("0.19."):
        pytest.skip("this DeepSpeed keeps a destroyed ZeRO-3 optimizer alive, without hostpin too")
    assert {rank[f"allocator/{stage}"]["locked_at_end"] for rank in ranks} == {0}


def test_states_that_are_put_away_each_step_are_pinned_and_reuse_the_pool(ranks):
    for rank in ranks:
        ours = rank["allocator/swap"]
        assert (ours["losses"], ours["pinned"]) == (rank["stock/swap"]["losses"], [True] * 5)
        warm, last = ours["counters"][2], ours["counters"][-1]
        assert last["allocations"] > warm["allocations"]
        assert last["slabs"] == warm["slabs"]


def test_training_goes_on_with_a_warning_beyond_the_memlock_limit(tmp_path):
    ways = [f"{mode}/{stage}" for mode in ["stock", "allocator"] for stage in STAGES]
    for rank in launch("torchrun", tmp_path, 1536, ways, memlock=8 * MIB):
        for stage in STAGES:
            ours = rank[f"allocator/{stage}"]
            assert ours["losses"] == rank[f"stock/{stage}"]["losses"]
            assert ours["asked_bytes"] > 8 * MIB
            assert ours["stats"]["pageable"]["memlock"]["bytes"]["current"] > 0
            assert 0 < ours["stats"]["budget"]["pinned"]["peak"] <= 8 * MIB
        assert len(rank["warnings"]) == 1
        assert "RLIMIT_MEMLOCK" in rank["warnings"][0]
