"""Launches train.py on two ranks."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from support import clean_environment, limit_memlock, simulator

TRAIN = Path(__file__).with_name("train.py")
STAGES = [2, 3]


def launch(launcher, folder, width, ways, memlock=None):
    """What each of two ranks saw."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    start = {
        "torchrun": ["-m", "torch.distributed.run", "--nnodes=1", "--nproc_per_node=2"],
        "deepspeed": [
            Path(sys.executable).with_name("deepspeed"),
            f"--hostfile={folder / 'none'}",
            "--num_accelerators=2",
        ],
    }[launcher]
    command = [*start, "--master_addr=127.0.0.1", f"--master_port={port}", TRAIN, folder, width]
    environment = clean_environment(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    environment |= simulator("cuda") | {"DS_ACCELERATOR": "cpu"}
    with subprocess.Popen(
        [sys.executable, *map(str, command), *ways],
        env=environment,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=memlock and (lambda: limit_memlock(memlock)),
    ) as job:
        try:
            said, _ = job.communicate()
        except BaseException:
            os.killpg(job.pid, signal.SIGTERM)
            raise
    assert job.returncode == 0, said
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
