"""The hardware kit's script, where PyTorch has no device."""

import os
import runpy
import subprocess
import sys
import time

import support
from fresh import fresh

KIT = support.ROOT / "crates/hostpin-py/kit/torch_check.py"


def test_the_kit_says_what_it_skipped_without_a_device():
    done = support.run_python(KIT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "keeps gradients identical | passed | on `cpu`" in done.stdout
    assert done.stdout.count("| skipped | PyTorch has no device here |") == 15
    assert done.stdout.endswith("1 passed, 0 failed, 15 skipped.\n")


@fresh()
def test_the_kit_survives_a_check_that_crashes_or_hangs():
    apart = runpy.run_path(str(KIT))["attempt_apart"]
    assert apart(lambda: os._exit(3), support.PATIENCE) == ("FAILED", "its process exited with 3")
    assert apart(lambda: time.sleep(600), 0.1) == ("FAILED", "it did not end in 0.1 s")


def test_a_killed_kit_has_written_its_rows_and_leaves_no_process():
    script = f"""
import runpy, time
kit = runpy.run_path({str(KIT)!r})
kit["CHECKS"].clear()
hang = lambda: print("hung", flush=True) or time.sleep(600)
kit["CHECKS"].update(first=lambda: "done", second=hang)
kit["main"]()
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, env=support.clean_environment(), **pipes) as kit:
        assert "hung\n" in kit.stderr
        kit.kill()
        # The pipes close only once the check's process has ended too.
        report, _ = kit.communicate(timeout=support.PATIENCE)
    assert report.endswith("| first | passed | done |\n")
