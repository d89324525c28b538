"""Changes the settings from keywords."""

import os

from ._native import apply_settings

_UNSET = {"budget": "auto", "ranks": "auto", "threads": "auto"}


def configure(text: str = "", /, **settings: str | int | os.PathLike[str] | None) -> None:
    """Changes the named settings, and keeps the rest.

    ``text`` has the form of ``HOSTPIN_CONF``, and each keyword is one of its keys. After an error
    nothing has changed.
    """
    items = [f"{key}:{_spell(key, value)}" for key, value in settings.items()]
    apply_settings(",".join([text, *items]))


def _spell(key: str, value: str | int | os.PathLike[str] | None) -> str:
    if value is None:
        return _UNSET.get(key, "none")
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    return '"' + text.replace('"', '""') + '"'
