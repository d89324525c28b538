"""An unedited ZeRO job under `hostpin run`."""

import socket
import sys
from pathlib import Path

from jobs import SCRIPTS, UNDER_HOSTPIN, watch

ON_THE_CPU = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def test_two_ranks_pin_through_hostpin_and_train_as_they_did(tmp_path):
    # A launcher would only add its own imports to the control's time.
    both = 'exec 3<&0; for i in 0 1; do RANK=$i LOCAL_RANK=$i "$@" <&3 & done; wait'
    by_hand = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    control = ["sh", "-c", both, "sh", sys.executable, SCRIPTS / "zero.py"]
    expected, _, _ = watch(control, 2, **ON_THE_CPU, **by_hand)

    launcher = [Path(sys.executable).with_name("deepspeed"), f"--hostfile={tmp_path / 'none'}"]
    launcher += ["--num_accelerators=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    command = [*UNDER_HOSTPIN, *launcher, SCRIPTS / "zero.py"]
    results, listed, said = watch(command, 2, **ON_THE_CPU, HOSTPIN_CONF="pin:require")
    assert results == expected
    assert [it["pinned_bytes"] >= it["tags"]["deepspeed"] > 0 for it in listed] == [True] * 2, said
    assert said.count("  by tag    deepspeed ") == 2
