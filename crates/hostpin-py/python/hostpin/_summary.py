"""Tells ``hostpin run --summary`` this process's peaks and warnings.

They are lines of JSON, in a file that has the process's id for its name. The command also reads
the node's ledger, which covers a process that is killed and cannot write its last line.
"""

import atexit
import contextlib
import functools
import json
import logging
import os
from collections import Counter
from typing import Any

from . import _native
from ._errors import Error

_FOLDER = os.environ.get("_HOSTPIN_SUMMARY")

_peaks: Counter[str] = Counter()


@functools.cache
def start() -> None:
    if _FOLDER:
        # A handler would take the place of the one that prints warnings by default.
        logging.getLogger("hostpin").addFilter(_copy_warning)
        os.register_at_fork(after_in_child=_peaks.clear)
        atexit.register(_report)


def note_peaks() -> None:
    """Called after pinning outside the pools, where the statistics keep no peak for each tag."""
    if _FOLDER:
        for tag, nbytes in _native.stats()["tags"].items():
            _peaks[tag] = max(_peaks[tag], nbytes)


def _copy_warning(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.WARNING:
        _write({"warnings": [record.getMessage()]})
    return True


def _report() -> None:
    # A forked child has no statistics of its own.
    with contextlib.suppress(Error):
        stats = _native.stats()
        tags = _peaks | Counter(stats["tags"])
        for pool in stats["pools"]:
            tags |= Counter({tag: gauge["peak"] for tag, gauge in pool["tags"].items()})
        pageable = {reason: it["bytes"]["peak"] for reason, it in stats["pageable"].items()}
        _write({"pinned": stats["budget"]["pinned"]["peak"], "tags": tags, "reasons": pageable})


def _write(facts: dict[str, Any]) -> None:
    # The folder is on the node where the command was started, and goes when the command ends.
    with contextlib.suppress(OSError), open(f"{_FOLDER}/{os.getpid()}", "a") as file:
        with open("/proc/self/cmdline", errors="replace") as words:
            command = words.read(256).replace("\0", " ").strip()
        file.write(json.dumps({"command": command} | facts) + "\n")
