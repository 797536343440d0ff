"""The flags that several commands share.

Most flags are derived from the fields of a settings class, which gives each its type, help text and default,
and checks its value. A flag that is left out reaches its command as None, unless its `Flag` has a default.
"""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Container
from fractions import Fraction
from typing import Annotated, Any, NamedTuple, TypeVar

import typer

from specjax.config import EngineConfig, SamplingParams
from specjax.config.base import Settings, log
from specjax.config.engine import without_shorthand
from specjax.errors import InputError

Command = TypeVar("Command", bound=Callable[..., None])

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face id or folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, without the chat template.")]
TemplateOptions = Annotated[
    str | None,
    typer.Option("--chat-template-kwargs", help='Template variables, such as {"enable_thinking": false}.'),
]

_SHORT_FLAGS = {
    "speculative_config": ("-sc",),
    "quantization": ("-q",),
    "tensor_parallel_size": ("-tp",),
    "data_parallel_size": ("-dp",),
    "n": ("-n",),
}
_SIZES = {"max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes", "max_request_bytes"}
_OBJECTS = {
    "default_chat_template_kwargs",
    "hf_overrides",
    "logit_bias",
    "override_generation_config",
    "reasoning_effort_map",
    "structured_outputs",
}


class Flag(NamedTuple):
    """A command-line option. `parser` turns its text into a value, if Typer cannot do that from `type`."""

    type: Any
    help: str
    short: tuple[str, ...] = ()
    parser: Callable[[Any], Any] | None = None
    default: Any = None


def whole_size(text: Any) -> int:
    """Parse a size such as 32K. As in vLLM, k, m and g are powers of 1000, and K, M and G of 1024."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", str(text).strip().replace("_", ""))
    if found:
        number, unit = found.groups()
        size = Fraction(number) * (1024 if unit.isupper() else 1000) ** " kmg".index(unit.lower())
        if size >= 1 and (unit or size.denominator == 1):
            return round(size)
    raise typer.BadParameter(f"{text!r} is not a positive whole number, such as 32768, 32K or 32k (32,000).")


def flags_of(model: type[Settings], without: Container[str] = (), defaults: bool = True) -> dict[str, Flag]:
    """Make a flag for each field of a settings class. With `defaults`, the help gives each default."""
    flags = {}
    for name, field in model.model_json_schema()["properties"].items():
        schema = field.get("anyOf", [field])[0]  # An optional field's schema lists its type, then null.
        text = field.get("description", "")
        if "enum" in schema:
            text += f" Choices: {', '.join(schema['enum'])}."
        if defaults and field.get("default"):
            text += f" Default: {field['default']}."
        parser = whole_size if name in _SIZES else None
        flags[name] = Flag(_flag_type(schema), text, _SHORT_FLAGS.get(name, ()), parser)
    return {name: flag for name, flag in flags.items() if name not in without}


def _flag_type(schema: dict[str, Any]) -> Any:
    """The Python type of a flag with this JSON schema. A list's flag repeats, and an object is JSON text."""
    if schema.get("type") == "array":
        return list[_flag_type(schema["items"])]  # type: ignore[misc]
    return {"integer": int, "number": float, "boolean": bool}.get(schema.get("type", ""), str)


# The engine's settings that only `serve` has flags for. Elsewhere, --seed is the sampling seed.
_SERVE_ONLY = (
    "seed",
    "data_parallel_size",
    "num_gpu_blocks_override",
    "reasoning_parser",
    "tool_call_parser",
    "scheduling_policy",
    "skip_tokenizer_init",
    "default_chat_template_kwargs",
    "max_logprobs",
)
ENGINE_FLAGS = flags_of(EngineConfig, without=["model", "enable_prefix_caching", *_SERVE_ONLY])
# The help omits these defaults, because the model's generation_config.json or the command replaces them.
_SAMPLING_FLAGS = flags_of(
    SamplingParams, ["include_stop_str_in_output", "skip_special_tokens", "detokenize"], False
)


def with_settings(without: Container[str] = ()) -> Callable[[Command], Command]:
    """Give a command the flags of the engine's settings and of the sampling settings."""
    flags = ENGINE_FLAGS | _SAMPLING_FLAGS
    return with_flags({name: flag for name, flag in flags.items() if name not in without})


def with_flags(flags: dict[str, Flag]) -> Callable[[Command], Command]:
    """Give a command these flags. The command receives them as `**flags`, with None for those left out."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command, eval_str=True)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for name, flag in flags.items():
            words, metavar = name.replace("_", "-"), "SIZE" if flag.parser else None
            long = f"--{words}/--no-{words}" if flag.type is bool else f"--{words}"
            option = typer.Option(long, *flag.short, help=flag.help, parser=flag.parser, metavar=metavar)
            annotation = Annotated[flag.type | None, option]  # type: ignore[name-defined]
            parameters.append(
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=flag.default, annotation=annotation
                )
            )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def json_object(flag: str, text: str | None) -> dict[str, Any]:
    """Parse a flag's text as a JSON object. A flag that was left out gives an empty object."""
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise InputError(f"{flag} must be a JSON object, not {text!r}. Put it in single quotes.")
    return value


def given_settings(model: type[Settings], flags: dict[str, Any]) -> dict[str, Any]:
    """The values that the command line gave for the fields of a settings class."""
    given = {name: flags[name] for name in model.model_fields if flags.get(name) is not None}
    for name in given.keys() & _OBJECTS:
        given[name] = json_object(f"--{name.replace('_', '-')}", given[name])
    return given


def engine_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """The engine's settings that were given, with the --spec flags merged into `speculative_config`."""
    return without_shorthand(given_settings(EngineConfig, flags))


def without_learning(config: EngineConfig) -> EngineConfig:
    """Drop the `learn_dir` for a command that measures or tries a drafter, whose prompts are not traffic."""
    if not ((given := config.speculative_config) and given.learn_dir):
        return config
    log.warning(
        "This command ignores learn_dir. To use a learned drafter, give its folder, which `specjax learned` "
        'shows, as the "model" in --speculative-config.'
    )
    rest = {key: x for key, x in given.model_dump(exclude_unset=True).items() if not key.startswith("learn_")}
    return config.model_copy(update={"speculative_config": type(given).of(**rest)})


def split_flags(flags: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The engine's settings and the sampling settings that were given. --seed counts among the latter."""
    sampling = given_settings(SamplingParams, flags)
    SamplingParams.of(**{"max_tokens": None, **sampling})  # A mistake should show before the model loads.
    return engine_settings(flags | {"seed": None}), sampling
