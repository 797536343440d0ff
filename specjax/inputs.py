"""The forms in which a program gives `LLM` its prompts, and the checks of the arguments beside them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal, NotRequired, Self, TypedDict

from pydantic import Field, field_validator

from specjax.config.base import Settings
from specjax.config.sampling import SamplingParams, checked_copy
from specjax.errors import InputError, locate


class TextPrompt(TypedDict):
    """A prompt as raw text. Only prompts with the same `cache_salt` reuse each other's pages and replies."""

    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """A prompt as token ids. Its `prompt`, if it has one, is only passed on to the result."""

    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


class Tokenization(Settings):
    """The keys of `tokenization_kwargs`."""

    add_special_tokens: bool | None = None
    """Whether the tokenizer adds tokens such as BOS. By default it does for raw text, and not for a chat."""
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    """The most tokens of a prompt to keep. -1 keeps as many as leave room for one token of output."""
    truncation_side: Literal["left", "right"] | None = None
    """The end of a long prompt to cut off. The default is the left."""

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _refuse_zero(cls, value: int | None) -> int | None:
        if value == 0:
            raise ValueError("it should be positive, or -1")
        return value

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> Self:
        try:
            return cls.of(**given or {})
        except (InputError, TypeError) as error:
            raise InputError(f"tokenization_kwargs: {error}", "tokenization_kwargs") from None


def truncate(token_ids: Sequence[int], count: int | None, side: str | None, max_len: int) -> Sequence[int]:
    """Keep `count` tokens, or for -1 as many as fit. The left side is cut off unless `side` is "right"."""
    if count is None:
        return token_ids
    kept = max_len - 1 if count == -1 else count
    return token_ids[:kept] if side == "right" else token_ids[-kept:]


def plain(value: Any) -> Any:
    """Turn an array, a tensor or a column of a data frame into a list, and leave any other value as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def for_each_prompt(name: str, given: Any, count: int) -> Sequence[Any]:
    """Spread the argument `name`, which is one value or a list with one for each of `count` prompts."""
    if not isinstance(given := plain(given), Sequence) or isinstance(given, str):
        return [given] * count
    if len(given) != count:
        raise InputError(
            f"There are {count} prompts, but {name} has {len(given)} entries. Give one, or one for each.",
            name,
        )
    return given


def checked_params(given: Any, count: int) -> Sequence[SamplingParams]:
    """Return a checked copy of the sampling parameters of each of `count` prompts."""
    if isinstance(given, SamplingParams):
        return [checked_copy(given)] * count
    if not isinstance(given, Sequence) or not all(isinstance(item, SamplingParams) for item in given):
        raise InputError(f"sampling_params must be a SamplingParams or a list of them, not {given!r:.80}.")
    copies = []
    for index, params in enumerate(for_each_prompt("sampling_params", given, count)):
        with locating("sampling_params", index, count):
            copies.append(checked_copy(params))
    return copies


@contextmanager
def locating(name: str, index: int, count: int) -> Iterator[None]:
    """Add the place of a mistake to its error, if the argument `name` has more than one entry."""
    try:
        yield
    except InputError as error:
        if count == 1:
            raise
        raise InputError(locate(error, f"{name}[{index}]"), error.field) from None


def refuse_unsupported(**arguments: Any) -> None:
    """Refuse each of these arguments of vLLM's that asks for something. None, or a list of None, does not."""
    for name, given in arguments.items():
        if any(given) if isinstance(given, list | tuple) else given:
            raise InputError(f"specjax does not support {name}. Remove that argument.", name)
