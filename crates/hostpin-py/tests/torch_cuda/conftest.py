"""Starts the process that these tests are forked from, with the stand-in libcudart preloaded."""

import multiprocessing.forkserver
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent))


@pytest.fixture(scope="session", autouse=True)
def simulated_pytorch():
    import simulated

    if simulated.real_runtime() is None:
        pytest.skip("this PyTorch is not PyPI's CUDA build")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in simulated.variables().items():
            patch.setenv(name, value)
        multiprocessing.forkserver.ensure_running()
