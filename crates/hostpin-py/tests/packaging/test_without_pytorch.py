"""The installed package on a machine with nothing else."""

import json

import pytest

from installs import Environment


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_package_and_its_command_work(tmp_path, source):
    environment = Environment(tmp_path, sees_base=False)
    environment.install(source)
    environment.python("""
import importlib.metadata, pathlib, sys, hostpin
package = pathlib.Path(hostpin.__file__).parent
assert package.is_relative_to(sys.prefix)
assert (package / "py.typed").exists() and (package / "_native.pyi").exists()
assert importlib.metadata.version("hostpin") == hostpin.__version__
names = {driver.name for driver in hostpin.drivers()}
assert names == {"cuda", "host", "npu", "rocm", "supa", "xpu"}
assert hostpin.Accelerator.auto().alloc("1MiB").state == "locked"
for framework in "torch", "deepspeed":
    try:
        getattr(hostpin, framework)
    except ImportError as error:
        assert framework in str(error).lower()
    else:
        raise AssertionError(f"{framework} is installed")
""")
    report = environment.run(environment.bin / "hostpin", "roundtrip", "--size=1MiB", "--json")
    assert json.loads(report)["verified"]

    # The framework here is an empty module, so the adapter's warning shows that it was tried.
    (tmp_path / "deepspeed.py").write_text("")
    (tmp_path / "sitecustomize.py").write_text("mine = True")
    script = """
import logging, sitecustomize, sys
logging.basicConfig(stream=sys.stdout)
assert sitecustomize.mine
print([name for name in sys.modules if "hostpin" in name])
import deepspeed
"""
    # A job's script may well replace PYTHONPATH.
    job = ["env", f"PYTHONPATH={tmp_path}", environment.bin / "python", "-c", script]
    assert environment.run(*job) == "[]\n"
    for command in [environment.bin / "hostpin"], [environment.bin / "python", "-m", "hostpin"]:
        early, warning = environment.run(*command, "run", "--", *job).splitlines()
        assert early == "['_hostpin_run']" and "cannot serve DeepSpeed" in warning
    environment.python("""
import importlib.metadata
points = importlib.metadata.distribution("hostpin").entry_points
assert points.groups == {"console_scripts", "lmcache.device_plugins", "sglang.srt.plugins"}
(sglang,) = points.select(group="sglang.srt.plugins")
sglang.load()()
""")
