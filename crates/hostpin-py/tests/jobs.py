"""Runs the scripts in unedited/, which print their results and then wait for their input's end."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

from support import clean_environment, run_python

SCRIPTS = Path(__file__).with_name("unedited")
UNDER_HOSTPIN = [sys.executable, "-m", "hostpin", "run", "--summary", "--"]


def watch(command, processes, **variables):
    """Gives the results, the job's rows of `hostpin ps` at that time, and its standard error."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    environment = clean_environment(**variables)
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=environment, stderr=log, text=True, **options) as job,
    ):
        try:
            results = sorted(islice((it for it in job.stdout if it[:7] == "result "), processes))
            listed = json.loads(run_python("-m", "hostpin", "ps", "--json").stdout)["processes"]
            job.communicate()
        except BaseException:
            os.killpg(job.pid, signal.SIGTERM)
            raise
        log.seek(0)
        said = log.read()
    assert (job.returncode, len(results)) == (0, processes), said
    # The summary names only the job's own processes.
    return results, [it for it in listed if f"\n{it['pid']}  " in said], said
