"""`hostpin run` on a PyTorch that gets its devices from a vendor's package."""

import os
import sys

import pytest

import torch
from support import run_python


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="this PyTorch has devices of its own")
def test_the_allocator_waits_for_the_vendors_package(tmp_path):
    # This one brings no device, which the adapter then remarks on.
    (tmp_path / "torch_br.py").write_text("import sys; print('back end', file=sys.stderr)")
    command = ["-m", "hostpin", "run", sys.executable, "-c", "import torch, torch_br"]
    done = run_python(*command, env={"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"})
    assert done.stderr.splitlines() == [
        "back end",
        "PyTorch has no accelerator, so it pins nothing through hostpin",
    ]
