"""Finds hostpin's device for DeepSpeed's, and waits for it."""

import os
from typing import Any

import torch

from .._cuda_builds import cuda_driver
from .._errors import UnavailableError, UnknownDriverError
from .._native import Accelerator, drivers
from ..torch._devices import cuda_contexts, device_in_use
from ..torch._quarantine import Quarantine


class Devices:
    """The driver is chosen at once. The device is whichever is current when memory is wanted."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self.opened: dict[int, Accelerator] = {}
        self._choice = os.environ.get("HOSTPIN_DRIVER", "").strip() or _driver_for(stock)
        name, known = self._choice.partition(":")[0].strip().lower(), drivers()
        if all(driver.name != name for driver in known):
            raise UnknownDriverError(
                f"cannot pin for DeepSpeed's {stock.device_name()}: no driver is called {name}; "
                f"there are {', '.join(driver.name for driver in known)}. "
                "HOSTPIN_DRIVER_PATH adds plugins, and HOSTPIN_DRIVER chooses one"
            )
        self._follows = ":" not in self._choice and name != "host"
        self.quarantine = Quarantine(stock.device_name(), self._with_streams, self._wait_for)

    def current(self) -> tuple[int, Accelerator]:
        """DeepSpeed's number for its current device, and hostpin's handle to that device."""
        # DeepSpeed's CPU accelerator calls the rank its device.
        kind = self.stock.device_name()
        index = 0 if kind == "cpu" else int(self.stock.current_device())
        if kind == "cuda" and cuda_contexts():
            index = device_in_use(kind)
        if index not in self.opened:
            name = f"{self._choice}:{self._ordinal(index)}" if self._follows else self._choice
            self.opened[index] = Accelerator.open(name)
        return index, self.opened[index]

    def _ordinal(self, index: int) -> int:
        """The driver's number for DeepSpeed's device."""
        driver = next(it for it in drivers() if it.name == self._choice.lower())
        if (self.stock.device_name(), driver.name, driver.source) != ("xpu", "xpu", "built-in"):
            return index
        # PyTorch leaves some of Level Zero's devices out, and may list the rest in another order.
        uuid = str(torch.xpu.get_device_properties(index).uuid)
        for ordinal, device in enumerate(driver.devices()):
            if uuid in device.name:
                return ordinal
        raise UnavailableError(
            f"cannot pin for xpu:{index}: Level Zero lists no device with its UUID, {uuid}; "
            "HOSTPIN_DRIVER=xpu:NUMBER chooses one"
        )

    def _with_streams(self) -> list[int]:
        return [] if self.stock.is_synchronized_device() else list(self.opened)

    def _wait_for(self, index: int) -> None:
        # A wait would go back to this thread's device afterwards, and may make a context there.
        self.stock.set_device(index)
        self.stock.synchronize(index)


def _driver_for(stock: Any) -> str:
    name: str = stock.device_name()
    if name == "cpu":
        return "host"
    return cuda_driver() if name == "cuda" else name
