"""Which driver serves PyTorch's ``npu`` and ``xpu`` devices."""

import pytest

from support import run_python, simulator

ASK = "from hostpin.torch._devices import driver_for; print(driver_for('npu'), driver_for('xpu'))"


@pytest.mark.parametrize(
    ("variables", "drivers"),
    [
        (simulator("npu", "xpu"), "npu None"),
        (simulator("npu", "cuda") | {"HOSTPIN_DRIVER": "cuda"}, "cuda cuda"),
        ({"HOSTPIN_NPU_LIBRARY": "none", "HOSTPIN_DRIVER": ""}, "None None"),
    ],
)
def test_the_built_in_driver_is_used_if_it_knows_streams_and_no_other_is_named(variables, drivers):
    assert run_python("-c", ASK, env=variables).stdout.strip() == drivers
