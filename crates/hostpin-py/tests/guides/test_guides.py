"""The examples in the frameworks' guides."""

import pytest

from fresh import needs_install
from support import run_guide


@pytest.mark.parametrize("guide", [pytest.param("pytorch.md", marks=needs_install), "deepspeed.md"])
def test_the_examples_run(tmp_path, guide):
    run_guide(guide, tmp_path, env={"DS_ACCELERATOR": "cpu"})
    assert guide != "pytorch.md" or (tmp_path / "step.json").exists()
