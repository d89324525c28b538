"""Under ``hostpin run``, installs each framework's adapter when the program imports the framework.

Python imports this as it starts, through ``hostpin-run.pth``, if ``HOSTPIN_RUN`` is 1. Most such
processes never import a framework. So this lies outside the package, and imports nothing new.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

BACK_ENDS = ("torch_br", "torch_musa", "torch_npu", "torch_supa")
"""Vendors' packages, without which PyTorch does not know that it has their devices."""

# These import their frameworks, and cannot be used until they have come to their own end.
_ADAPTERS = frozenset({"hostpin", "hostpin.deepspeed", "hostpin.torch"})
_WATCHED = _ADAPTERS | {"deepspeed", "torch", *BACK_ENDS}

_importing: set[str] = set()


class _Finder:
    """Lets the other finders find a watched module, and puts a ``_Loader`` around its loader."""

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if name not in _WATCHED:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for a module's loader only until the module starts to run."""

    def __init__(self, spec: "Any") -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        self._spec.loader = module.__loader__ = self._loader
        _importing.add(self._spec.name)
        try:
            self._loader.exec_module(module)
        finally:
            _importing.discard(self._spec.name)
        if _FINDER in sys.meta_path and _importing.isdisjoint(_ADAPTERS):
            _adopt()


def is_imported(name: str) -> bool:
    """Whether the watched module ``name`` has been imported to its end."""
    return sys.modules.get(name) is not None and name not in _importing


def _adopt() -> None:
    try:
        from hostpin import _run
    except ImportError as why:
        message = f"hostpin cannot be used in {sys.executable}: {why}"
        # What reads the settings is what could not be loaded.
        if "pin:require" in os.environ.get("HOSTPIN_CONF", "").replace(" ", ""):
            raise RuntimeError(message) from why
        print(message, file=sys.stderr)
        sys.meta_path.remove(_FINDER)
    else:
        _run.adopt()


_FINDER = _Finder()
sys.meta_path.insert(0, _FINDER)
