"""hostpin for PyTorch.

``install`` puts unchanged code on hostpin's pool, and needs a C++ compiler once. The rest needs
none. Importing this opens no device.
"""

from ._export import export_step
from ._in_place import install_in_place
from ._install import install
from ._offload import offload_activations
from ._register import register, unregister
from ._tensors import HostTensor, empty, is_pinned, pin, record_stream

__all__ = [
    "HostTensor",
    "empty",
    "export_step",
    "install",
    "install_in_place",
    "is_pinned",
    "offload_activations",
    "pin",
    "record_stream",
    "register",
    "unregister",
]
