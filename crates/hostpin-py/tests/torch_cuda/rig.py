"""What the tests on PyTorch's CUDA build share."""

import contextlib
import functools

import pytest
import simulated

import support
import torch
from fresh import fresh, needs_install

KIT = support.ROOT / "crates/hostpin-py/kit/torch_check.py"


def sim():
    return support.Sim("cuda")


def on_cuda(settings="", **variables):
    """Runs a test in a process of its own, on a simulator with `settings`."""

    def decorate(test):
        @functools.wraps(test)
        def start(**arguments):
            sim().set(settings)
            test(**arguments)

        chosen = {"HOSTPIN_CUDA_LIBRARY": str(simulated.SIMULATOR), "HOSTPIN_DRIVER": ""}
        return fresh(**chosen, **variables)(start)

    return decorate


def with_control(*marks):
    """Runs a test with `ours` false, on stock PyTorch, and then with it true."""
    ways = [pytest.param(False, id="stock"), pytest.param(True, id="hostpin", marks=marks)]
    return pytest.mark.parametrize("ours", ways)


stock_and_installed = with_control(needs_install)


def install_if(ours):
    import hostpin.torch

    assert not ours or hostpin.torch.install()


def remove_the_shims_fence(folder):
    """Makes install() use a copy of the shim that never keeps a block for a stream."""
    from hostpin.torch import _build, _install

    source = (_build.SHIM / "allocator.cpp").read_text()
    for fence in ("api_.keep_until_stream(", "api_.fence_at_free("):
        assert fence in source
        source = source.replace(fence, "[](auto...) { return HOSTPIN_OK; }(")
    broken = folder / "unfenced.cpp"
    broken.write_text(source)
    _install.load_shim = lambda: _build.load(broken)


def served():
    import hostpin

    return hostpin.stats()["tags"].get("torch", 0)


def pinned(nbytes, fill=0):
    return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True).fill_(fill)


def on_device(*size, dtype=torch.uint8):
    return torch.empty(*size, dtype=dtype, device="cuda")


def churn(nbytes):
    """Overwrites whatever of that size is free."""
    return [pinned(nbytes, 0xEE) for _ in range(8)]


@contextlib.contextmanager
def stalled():
    """A new stream, in which nothing runs until the end."""
    stream = torch.cuda.Stream()
    sim().set(f"hold:{stream.cuda_stream}")
    try:
        yield stream
    finally:
        sim().set(f"release:{stream.cuda_stream}")
    stream.synchronize()
