import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

sys.path.append(str(Path(__file__).parent))

# The native back end and the present arguments of pin_memory came with this version.
IS_OLD = Version(version("deepspeed")) < Version("0.19.6")
collect_ignore = ["test_accelerator.py", "test_training.py"] if IS_OLD else ["test_old_versions.py"]


@pytest.fixture(scope="session")
def native_op():
    """DeepSpeed's `pin_memory` op, left where its builder looks first.

    Its own sources are compiled, but as one unoptimised file, which takes a third of the time.
    """
    from deepspeed.ops.op_builder import PinMemoryBuilder
    from torch.utils.cpp_extension import load_inline

    builder = PinMemoryBuilder()
    sources = [Path(builder.deepspeed_src_path(path)).resolve() for path in builder.sources()]
    sys._deepspeed_pin_memory_op_module = load_inline(
        "quick_pin_memory", [f'#include "{path}"' for path in sources], extra_cflags=["-O0"]
    )
    return builder.load()
