"""The record of the settings that filled a work folder, by which a later run resumes only its own work."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

from specjax.checkpoint import writing
from specjax.checkpoint.source import read_json
from specjax.errors import InputError

FORMAT_VERSION = 1
RECORD = "settings.json"


def is_claimed(folder: Path) -> bool:
    return (folder / RECORD).exists()


def noted(folder: Path) -> dict[str, Any]:
    """The settings that are recorded in `folder`. There are none if no run has claimed it."""
    return read_json(folder / RECORD) if is_claimed(folder) else {}


def digest(value: Any) -> str:
    """A short stand-in for a setting that is too long to record."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def claim(folder: Path, settings: dict[str, Any]) -> None:
    """Record the settings in `folder`, or check them against the settings that are recorded there.

    A setting that the record lacks counts as None.
    """
    ours = json.loads(json.dumps({"format_version": FORMAT_VERSION, **settings}))
    if not is_claimed(folder):
        with writing(folder / RECORD) as path:
            path.write_text(json.dumps(ours, indent=2) + "\n", encoding="utf-8")
        return
    theirs = noted(folder)
    for key in (key for key, value in ours.items() if theirs.get(key) != value):
        raise InputError(
            f"{folder} was made with {key}={theirs.get(key)!r}, not {ours[key]!r}. Repeat the settings to "
            "resume, or start anew: delete that folder, or give another --work."
        )
