"""The examples in the frameworks' guides."""

import pytest

from support import run_guide


@pytest.mark.parametrize("guide", ["pytorch.md", "deepspeed.md"])
def test_the_examples_run(tmp_path, guide):
    run_guide(guide, tmp_path, env={"DS_ACCELERATOR": "cpu"})
    assert guide != "pytorch.md" or (tmp_path / "step.json").exists()
