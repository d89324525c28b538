"""The ``hostpin`` command."""

import signal
import sys
from pathlib import Path

from . import _native


def main() -> int:
    # Python's handler only sets a flag, which nothing reads while the command runs.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Python ignores this signal, and a program under `run` would inherit that.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # A child must not import from the current folder, unless that is where this package is.
    found_here = Path(__file__).parents[1].samefile(".")
    this_program = [sys.executable, *([] if found_here else ["-P"]), "-m", "hostpin"]
    return _native.run_command(["hostpin", *sys.argv[1:]], this_program)


if __name__ == "__main__":
    sys.exit(main())
