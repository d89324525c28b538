"""DeepSpeed from 0.18 to 0.19.5, which `cargo xtask matrix` installs."""

import mmap
import os

import pytest
from deepspeed.accelerator import get_accelerator
from ranks import STAGES, launch

import hostpin.deepspeed
import torch


def test_training_pins_through_the_pool_and_gives_the_same_losses(tmp_path):
    ways = [f"{mode}/{stage}" for mode in ("stock", "allocator") for stage in STAGES]
    for rank in launch("torchrun", tmp_path, 128, ways):
        for stage in STAGES:
            stock, ours = rank[f"stock/{stage}"], rank[f"allocator/{stage}"]
            assert ours["losses"] == stock["losses"] and len(set(ours["losses"])) == 5
            assert (stock["pinned"], ours["pinned"]) == ([False], [True])
            assert ours["stats"]["tags"]["deepspeed"] > 0


def test_the_alignment_that_swapping_asks_for_is_not_mistaken_for_a_flag():
    hostpin.deepspeed.install()
    source = torch.arange(5000.0)
    pin = get_accelerator().pin_memory
    for pinned in (pin(source, 0), pin(source, align_bytes=0)):
        assert torch.equal(pinned, source) and get_accelerator().is_pinned(pinned)
        assert pinned.data_ptr() % mmap.PAGESIZE == 0
    hostpin.deepspeed.uninstall()


def test_the_mode_registration_names_the_version_that_it_needs():
    stock = get_accelerator()
    with pytest.raises(hostpin.UnsupportedError, match=r"needs DeepSpeed 0\.19\.6"):
        hostpin.deepspeed.install("registration")
    assert get_accelerator() is stock and "DS_PIN_MEMORY_BACKEND" not in os.environ
