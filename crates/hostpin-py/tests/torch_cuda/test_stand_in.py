"""The stand-in libcudart does what it claims, and says so where it cannot."""

import ctypes

import pytest
from rig import on_cuda, sim

import torch


@on_cuda()
def test_an_unknown_kernel_or_function_fails_by_name():
    with pytest.raises(RuntimeError, match=r"lacks the kernel .*sin_kernel"):
        torch.ones(64, device="cuda").sin()
    with pytest.raises(RuntimeError, match="lacks cudaProfilerStart"):
        torch.cuda.profiler.start()


@on_cuda()
def test_the_driver_gives_the_function_that_a_version_means():
    driver, function = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    for name, version, symbol in [
        ("cuInit", 13000, "cuInit"),
        ("cuMemAlloc", 13000, "cuMemAlloc_v2"),
        ("cuMemcpyBatchAsync", 12080, "cuMemcpyBatchAsync"),
        ("cuMemcpyBatchAsync", 13000, "cuMemcpyBatchAsync_v2"),
        ("cuCtxSynchronize", 13000, None),
        ("malloc", 13000, None),
    ]:
        asked = (name.encode(), ctypes.byref(function), version, ctypes.c_uint64(0))
        assert driver.cuGetProcAddress(*asked) == (0 if symbol else 500)
        assert driver.cuGetProcAddress_v2(*asked, None) == 0
        assert function.value == (symbol and ctypes.cast(driver[symbol], ctypes.c_void_p).value)


@on_cuda()
def test_fills_and_sleeps_run_in_their_stream():
    for dtype in (torch.uint8, torch.bfloat16, torch.float32, torch.int64):
        assert torch.full((1001,), 3, dtype=dtype, device="cuda").cpu().eq(3).all()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(), torch.cuda._sleep(100_000_000), end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 50 and sim()["pending"] == 0
