"""The errors that specjax raises on purpose. Each message names the cause and how to fix it."""

import difflib
import logging
import traceback
from collections.abc import Iterable, Sequence
from typing import Any, Self


class SpecjaxError(Exception):
    """The base of every error that specjax raises on purpose."""


class InputError(SpecjaxError, ValueError):
    """A setting, prompt or data set is not valid. `field` names the setting at fault, if one is known."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class PromptTooLong(InputError):
    """A prompt leaves no room for output in the model's context.

    Clients recognise this error by its words, so nothing may be put before its message. LiteLLM looks for
    vLLM's first sentence, and Anthropic's clients for "prompt is too long".
    """

    @classmethod
    def of(cls, size: str, max_len: int) -> Self:
        """Make the error for a prompt whose `size` is, for example, "9000 tokens"."""
        return cls(
            f"This model's maximum context length is {max_len} tokens. The prompt is too long: it has "
            f"{size}, which leaves no room for output. Shorten it, or raise max_model_len if the model "
            "allows.",
            "prompt",
        )


def locate(error: InputError, place: str) -> str:
    """Return an error's message with the `place` of the mistake, such as "prompts[3]"."""
    return f"{error} ({place})" if isinstance(error, PromptTooLong) else f"{place}: {error}"


class CheckpointError(SpecjaxError):
    """A model cannot be found, read or run."""


class DeviceError(SpecjaxError):
    """The device is absent, or has too little memory."""


class GenerationError(SpecjaxError):
    """A request failed after it had started.

    When a call that waits for whole replies raises this, `outputs` has a `RequestOutput` for each of the
    call's prompts, including those that succeeded.
    """

    outputs: Sequence[Any] = ()


class GrammarError(InputError):
    """A grammar reached a dead end or a limit in the middle of a reply.

    The library does not raise this: the sample ends as "abort", with the message in `Completion.error`. The
    server reports it as a mistake in the request.
    """


def log_failure(log: logging.Logger, error: BaseException) -> None:
    """Log an error's type and traceback. Its message is left out, since that may quote a prompt."""
    trace = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    log.error("A request failed with %s:\n%s", type(error).__name__, trace)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to `word`, or else lists them if they are few."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), options, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(options)}." if len(options) <= 60 else "Check its spelling."
