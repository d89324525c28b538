"""The mode ``registration``: the two hooks that DeepSpeed's native back end calls."""

from .._adapters import warn_once
from .._native import Accelerator
from ._devices import Devices

# By address. DeepSpeed unregisters from a finalizer, when another device may be current.
_registered: dict[int, tuple[Devices, Accelerator]] = {}


class Registration:
    """Mixed into DeepSpeed's accelerator class."""

    _hostpin_devices: Devices

    def register_host_memory(self, address: int, num_bytes: int) -> bool:
        _, accelerator = self._hostpin_devices.current()
        if accelerator.driver == "host":
            warn_once(
                "with no accelerator the mode registration adds nothing to DeepSpeed's own lock; "
                "the mode allocator works here"
            )
        if accelerator.register_host_memory(address, num_bytes, tag="deepspeed") == "pageable":
            # DeepSpeed never unregisters what it is told was not registered.
            accelerator.unregister_host_memory(address)
            return False
        _registered[address] = self._hostpin_devices, accelerator
        return True

    def unregister_host_memory(self, address: int) -> None:
        if address not in _registered:
            # It dates from before `install`.
            super().unregister_host_memory(address)  # type: ignore[misc]
            return
        devices, accelerator = _registered[address]
        # DeepSpeed frees the memory next, whatever copies are running.
        devices.quarantine.synchronize()
        accelerator.unregister_host_memory(address)
        del _registered[address]
