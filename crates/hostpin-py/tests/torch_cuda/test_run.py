"""Unedited programs under `hostpin run`."""

import sys

import simulated

from fresh import needs_install
from jobs import SCRIPTS, UNDER_HOSTPIN, watch
from support import run_python

pytestmark = needs_install


def test_a_loader_pins_through_hostpin_and_gives_the_same_batches():
    command, variables = [sys.executable, SCRIPTS / "loader.py"], simulated.variables()
    results, listed, said = watch([*UNDER_HOSTPIN, *command], 1, **variables)
    assert results == watch(command, 1, **variables)[0]
    (process,) = listed
    assert process["drivers"] == ["cuda"] and process["pinned_bytes"] >= 8 * 10_007
    assert said.startswith("hostpin: the peaks") and "  by tag    torch " in said


def test_a_program_may_import_the_adapter_before_the_framework():
    script = """
import hostpin.torch, torch
assert not torch.cuda.is_initialized()
pooled, plain = torch.empty(100, dtype=torch.uint8, pin_memory=True), torch.empty(1 << 20)
assert int(torch.cuda.cudart().cudaHostRegister(plain.data_ptr(), plain.nbytes, 0)) == 0
assert int(torch.cuda.cudart().cudaHostUnregister(plain.data_ptr())) == 0
"""
    done = run_python(*UNDER_HOSTPIN[1:], sys.executable, "-c", script, env=simulated.variables())
    assert done.returncode == 0, done.stderr
    assert done.stderr.endswith("  by tag    torch-in-place 4.0 MiB, torch 100 B\n")
