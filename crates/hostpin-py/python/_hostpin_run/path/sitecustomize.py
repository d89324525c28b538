"""Does the work of ``hostpin-run.pth`` for a package that is found through ``PYTHONPATH``.

Python reads no ``.pth`` file there, so ``hostpin run`` puts this folder first in that variable.
Any version of Python may run this.
"""

import os
import sys

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
try:
    if os.environ.get("HOSTPIN_RUN") == "1" and sys.hexversion >= 0x030B0000:
        __import__("_hostpin_run")
except ImportError:
    # The package has been taken out of PYTHONPATH since.
    pass

# The user's own module takes this one's place. If there is none, Python ignores the error.
_this = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
