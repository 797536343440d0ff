"""The errors that a user can cause, and mend. Each message names the cause and the fix."""

import difflib
import logging
import traceback
from collections.abc import Iterable, Sequence
from typing import Any


class SpecjaxError(Exception):
    """The base of every error that specjax raises on purpose."""


class InputError(SpecjaxError, ValueError):
    """A setting, prompt or data set is not valid. `field` names the setting, where it is one."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class CheckpointError(SpecjaxError):
    """A model cannot be found, read or run."""


class DeviceError(SpecjaxError):
    """The device is absent, or has too little memory."""


class GenerationError(SpecjaxError):
    """A request failed after it had started. `outputs` has the results of all the call's prompts."""

    outputs: Sequence[Any] = ()


class GrammarError(InputError):
    """A grammar reached a dead end or a limit in the middle of a reply."""


def log_failure(log: logging.Logger, error: BaseException) -> None:
    """Without the exception's text, which may quote a prompt."""
    trace = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    log.error("A request failed with %s:\n%s", type(error).__name__, trace)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them if none is near."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), options, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(options)}."
