"""The hardware kit's script, on the simulator."""

import contextlib
import io
import runpy

import pytest
import simulated
from rig import KIT, on_cuda, remove_the_shims_fence

import support
import torch
from fresh import needs_install


def test_every_check_passes():
    done = support.run_python(simulated.__file__, KIT, "--size=2MiB", env={"HOSTPIN_DRIVER": ""})
    assert done.returncode == 0 and "violation" not in done.stderr, done.stdout + done.stderr
    passed, skipped = (16, 0) if torch.__version__ >= "2.11" else (7, 9)
    assert done.stdout.endswith(f"\n{passed} passed, 0 failed, {skipped} skipped.\n"), done.stdout


def report_of(*words):
    """The kit's status and report, from those of its checks whose names have any of `words`."""
    kit = runpy.run_path(str(KIT))
    for table in (kit["CHECKS"], kit["ALLOCATORS"]):
        for name in [name for name in table if not any(word in name for word in words)]:
            del table[name]
    with contextlib.redirect_stdout(io.StringIO()) as report:
        return kit["report"](support.MIB, support.PATIENCE), report.getvalue()


@needs_install
@on_cuda()
def test_it_fails_when_memory_is_reused_early(tmp_path):
    import hostpin.torch

    remove_the_shims_fence(tmp_path)
    hostpin.torch._tensors._keep = lambda memory, stream: None
    hostpin.torch._quarantine.of_pytorch = lambda: None
    status, report = report_of("`DataLoader`", "reuse")
    assert status == 1 and report.endswith("2 passed, 3 failed, 0 skipped.\n"), report
    assert "batches arrived wrong" in report and report.count("was reused during its copy") == 2


@needs_install
@on_cuda()
def test_a_shim_that_does_not_build_is_tried_once(tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\necho >> "{tmp_path}/runs"\nexit 1\n')
    compiler.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", str(compiler))
        patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
        status, report = report_of("`install()`")
    assert status == 1 and report.endswith("1 passed, 1 failed, 7 skipped.\n"), report
    assert (tmp_path / "runs").read_text() == "\n"
