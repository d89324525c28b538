"""What ``hostpin run`` and the servers' plugins share: their default, and how they decline."""

import contextlib
import inspect
import logging
import os
import re
import zlib
from collections.abc import Mapping

from . import _native
from ._errors import ForkedError, UnavailableError, UnsupportedError

_WARNED = "_HOSTPIN_WARNED"

_log = logging.getLogger("hostpin")


def default_node_budget() -> None:
    """Caps the node at 75%, unless the user has chosen a cap or chosen to have none."""
    config = _native.config()
    named = re.search(r"\bnode_budget\W*:", os.environ.get("HOSTPIN_CONF", ""), re.IGNORECASE)
    if not named and config["node_budget"] is None and "node_budget_share" not in config:
        _native.apply_settings("node_budget:75%")


def warn_once(message: str) -> None:
    """Warns, unless this process has already, or had its parent before it started this one."""
    mark, warned = f"{zlib.crc32(ascii(message).encode()):x}", os.environ.get(_WARNED, "").split()
    if mark not in warned:
        os.environ[_WARNED] = " ".join([*warned, mark])
        _log.warning("%s", message)


def decline(what: str, why: Exception) -> None:
    """Says that ``what`` goes on without hostpin, or raises if the policy requires pinning."""
    # A forked child cannot even read the settings.
    with contextlib.suppress(ForkedError):
        if _native.config()["pin"] == "require":
            raise UnavailableError(
                f"hostpin cannot serve {what}, and the policy is pin:require: {why}"
            ) from why
    warn_once(f"hostpin cannot serve {what}, which goes on without it: {why}")


def require_signatures(owner: object, expected: Mapping[str, str]) -> None:
    """Raises unless each of ``owner``'s functions has these parameters, separated by spaces."""
    for name, parameters in expected.items():
        function = getattr(owner, name, None)
        if not callable(function):
            raise UnsupportedError(f"it no longer has {name}")
        found = [it for it in inspect.signature(function).parameters if it != "self"]
        if found != parameters.split():
            raise UnsupportedError(
                f"its {name} takes ({', '.join(found)}), and not ({', '.join(parameters.split())})"
            )


def check_version(project: str, found: str, tested: str) -> None:
    """Warns of a release series other than the one that was tested, whose hooks look the same."""
    if found.split(".")[:2] != tested.split(".")[:2]:
        warn_once(
            f"hostpin's plugin was tested with {project} {tested}, and this is {found}; "
            "its hooks take the same arguments, so the plugin is used"
        )
