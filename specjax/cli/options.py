"""The flags that commands share. Their values are checked by the settings that they fill."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Annotated, Any, NamedTuple, TypeVar

import typer

from specjax.config import EngineConfig, SamplingParams, SpeculativeConfig
from specjax.errors import InputError

Command = TypeVar("Command", bound=Callable[..., None])

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face id or folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the text as it is, without the chat template.")]
TemplateOptions = Annotated[
    str | None, typer.Option("--chat-template-kwargs", help='JSON, such as {"enable_thinking": false}.')
]


class Flag(NamedTuple):
    type: Any
    help: str
    short: tuple[str, ...] = ()
    parser: Callable[[Any], Any] | None = None


def whole_size(text: Any) -> int:
    """As in vLLM, k, m and g are powers of 1000, and K, M and G powers of 1024."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", str(text).strip().replace("_", ""))
    if found:
        number, unit = found.groups()
        size = Fraction(number) * (1024 if unit.isupper() else 1000) ** " kmg".index(unit.lower())
        if size >= 1 and size.denominator == 1:
            return int(size)
    raise typer.BadParameter(f"{text!r} is not a positive whole number, such as 32768, 32K or 32k (32,000).")


ENGINE_FLAGS = {
    "speculative_config": Flag(
        str, 'vLLM\'s JSON, such as {"model": "DRAFTER"} or {"method": "ngram"}.', ("-sc",)
    ),
    "spec_method": Flag(str, "Short for the method in --speculative-config."),
    "spec_model": Flag(str, "Short for its model."),
    "spec_tokens": Flag(str, "Short for its num_speculative_tokens."),
    "revision": Flag(str, "A branch, tag or commit of the model."),
    "dtype": Flag(str, "auto, bfloat16, float16 or float32."),
    "quantization": Flag(str, "int8, fp8, int4 or mxfp4, applied while loading.", ("-q",)),
    "kv_cache_dtype": Flag(str, "auto, bfloat16, float16 or fp8."),
    "load_format": Flag(str, "auto, or dummy for random weights."),
    "max_model_len": Flag(int, "The context: prompt plus output.", parser=whole_size),
    "max_num_seqs": Flag(int, "Requests that run at once."),
    "max_num_batched_tokens": Flag(int, "Tokens in one pass.", parser=whole_size),
    "gpu_memory_utilization": Flag(float, "The share of each device's memory to use."),
    "kv_cache_memory_bytes": Flag(int, "The size of the KV cache.", parser=whole_size),
    "kernels": Flag(str, "auto, or reference for plain XLA."),
    "tensor_parallel_size": Flag(int, "Devices that share each copy of the model.", ("-tp",)),
}
_SAMPLING_FLAGS = {
    "max_tokens": Flag(int, "The longest output."),
    "min_tokens": Flag(int, "The shortest output."),
    "temperature": Flag(float, "0 is greedy."),
    "top_k": Flag(int, "Keep this many tokens."),
    "top_p": Flag(float, "Keep this much probability."),
    "min_p": Flag(float, "Drop tokens below this share of the likeliest."),
    "seed": Flag(int, "Gives the same text with any drafter."),
    "n": Flag(int, "How many samples to draw.", ("-n",)),
    "presence_penalty": Flag(float, "-2 to 2."),
    "frequency_penalty": Flag(float, "-2 to 2."),
    "repetition_penalty": Flag(float, "Above 1 discourages repeats."),
    "logit_bias": Flag(str, 'JSON, such as {"42": -100}.'),
    "stop": Flag(list[str], "A stop string; may be repeated."),
    "stop_token_ids": Flag(list[int], "A stop id; may be repeated."),
    "ignore_eos": Flag(bool, "Go on past the model's end of text."),
    "structured_outputs": Flag(str, 'What the answer must match, such as {"regex": "[0-9]+"}.'),
    "logprobs": Flag(int, "Alternatives to score at each output token (with --json)."),
    "prompt_logprobs": Flag(int, "The same for the prompt."),
    "max_speculative_tokens": Flag(int, "Caps the drafts of each request; 0 is plain decoding."),
}
_SHORTHAND = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}


def with_setting_flags(without: Iterable[str] = ()) -> Callable[[Command], Command]:
    return with_flags(
        {name: flag for name, flag in (ENGINE_FLAGS | _SAMPLING_FLAGS).items() if name not in without}
    )


def with_flags(flags: dict[str, Flag]) -> Callable[[Command], Command]:
    """Give a command these flags. It receives them as `**flags`, with None for those left out."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command, eval_str=True)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for name, flag in flags.items():
            option = typer.Option(
                f"--{name.replace('_', '-')}",
                *flag.short,
                help=flag.help,
                parser=flag.parser,
                metavar="SIZE" if flag.parser else None,
            )
            annotation = Annotated[flag.type | None, option]  # type: ignore[name-defined]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def json_object(flag: str, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise InputError(f"{flag} must be a JSON object, not {text!r}. Put it in single quotes.")
    return value


def split_flags(flags: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The engine's settings and the sampling settings that were given, checked before anything loads."""
    given = {name: value for name, value in flags.items() if value is not None}
    for name in given.keys() & {"logit_bias", "structured_outputs"}:
        given[name] = json_object(f"--{name.replace('_', '-')}", given[name])
    if short := {key: given.pop(flag) for flag, key in _SHORTHAND.items() if flag in given}:
        config = SpeculativeConfig.parse(given.get("speculative_config"))
        long = config.model_dump(exclude_unset=True) if config else {}
        for key in short.keys() & long.keys():
            raise InputError(f"{key} is given both in --speculative-config and by a --spec flag. Keep one.")
        given["speculative_config"] = long | short
    sampling = {name: given.pop(name) for name in given.keys() & SamplingParams.model_fields.keys()}
    SamplingParams.of(**{"max_tokens": None, **sampling})
    return {name: given[name] for name in EngineConfig.model_fields if name in given}, sampling
