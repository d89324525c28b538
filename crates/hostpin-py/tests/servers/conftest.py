"""These tests run as those of torch_cuda/ do, on PyTorch's CUDA build and the simulator."""

import runpy
from pathlib import Path

_shared = runpy.run_path(str(Path(__file__).parents[1] / "torch_cuda/conftest.py"))
simulated_pytorch = _shared["simulated_pytorch"]
