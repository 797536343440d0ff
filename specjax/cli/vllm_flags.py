"""Translating a `vllm serve` launch line into the flags that `specjax serve` declares.

The translation resolves vLLM's other spellings of a flag, merges in a --config file, and joins dotted flags
into JSON. It then drops or refuses the flags that specjax lacks, by the tables in `config/vllm_settings.py`.
"""

from __future__ import annotations

import difflib
import fnmatch
import functools
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import typer
import yaml

from specjax.cli.options import whole_size
from specjax.config.base import log, merged
from specjax.config.speculative import read_loose_json
from specjax.config.vllm_settings import ENGINE_RULES, FLAG_FAMILIES, NO_EFFECT, SERVER_RULES, Rule
from specjax.errors import InputError

_RULES = ENGINE_RULES | SERVER_RULES
_ALIASES = {
    "--device-memory-utilization": "gpu_memory_utilization",
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-O": "optimization_level",
    "-pcp": "prefill_context_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-r": "node_rank",
}


class Option(NamedTuple):
    """What one spelling of a flag stands for."""

    name: str  # The long name, with underscores. The positional model argument is "model".
    takes: str  # "nothing", "value" or "list".
    rule: Rule | None = None  # This is None if the command declares the flag.
    off: bool = False  # Whether this spelling turns a switch off.


class Entry(NamedTuple):
    """A flag that was given, with the keys after its dots and its values."""

    flag: str
    option: Option
    values: list[str]
    keys: tuple[str, ...] = ()


_MODEL = Option("model", "value")


def translate(args: list[str], declared: Collection[Any]) -> list[str]:
    """Rewrite a launch line's arguments for a command that has the `declared` Typer parameters."""
    spellings = _spellings(declared)
    given = _split(args, spellings)
    named = {entry.option.name for entry in given if not entry.keys}
    files = [entry.values for entry in given if entry.option.name == "config"]
    from_files = [entry for values in files for entry in _read_file(values, spellings)]
    entries = _join_dotted([entry for entry in from_files if entry.option.name not in named] + given)
    others = {entry.option.name: _value(entry) for entry in entries}
    result: list[str] = []
    for entry in entries:
        flag, (name, takes, rule, off), values, _ = entry
        if rule and off:
            if not rule.refused:
                log.warning(NO_EFFECT.format(flag))
        elif rule:
            if not (rule.refused and rule.passes(_value(entry), others)):
                rule.apply(flag)
        elif name == "model":
            result += values
        elif takes != "nothing" and not values:
            raise InputError(f"{flag} needs a value.")
        elif name != "config" and not _asks_for_default(entry):
            long = _long(f"no_{name}" if off else name)
            result += [long] if name == "help" or not values else [f"{long}={value}" for value in values]
    return result


def _long(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _spellings(declared: Collection[Any]) -> dict[str, Option]:
    """Every spelling of every flag. Where the command declares a flag, that wins over vLLM's meaning."""
    options = {name: Option(name, rule.takes, rule) for name, rule in _RULES.items()} | {"model": _MODEL}
    own: dict[str, Option] = {}
    for param in (param for param in declared if param.param_type_name == "option"):
        name = max(param.opts, key=len).lstrip("-").replace("-", "_")
        options[name] = Option(name, "nothing" if param.is_flag else "list" if param.multiple else "value")
        own |= dict.fromkeys(param.opts, options[name])
    negations, own_negations = {}, {flag for param in declared for flag in param.secondary_opts}
    for name, option in options.items():
        if option.takes == "nothing" and (option.rule or _long(f"no_{name}") in own_negations):
            negations[_long(f"no_{name}")] = option._replace(off=True)
            verb, _, rest = name.partition("_")
            if opposite := {"enable": "disable", "disable": "enable"}.get(verb):
                negations[_long(f"{opposite}_{rest}")] = option._replace(off=True)
    aliases = {flag: options[name] for flag, name in _ALIASES.items()}
    return negations | aliases | {_long(name): option for name, option in options.items()} | own


def _look_up(flag: str, spellings: Mapping[str, Option]) -> tuple[str, Option]:
    """Return a flag's full spelling and its meaning. As in vLLM, a flag may be cut short if that is clear."""
    long = f"--{flag.lstrip('-')}"
    for known in (flag, long):
        if known in spellings:
            return known, spellings[known]
    longer = [known for known in spellings if flag.startswith("--") and known.startswith(flag)]
    if len({spellings[known] for known in longer}) == 1:
        return longer[0], spellings[longer[0]]
    name = long.removeprefix("--no-").lstrip("-").replace("-", "_")
    for pattern, rule in FLAG_FAMILIES.items():
        if fnmatch.fnmatchcase(name, pattern):
            return long, Option(name, rule.takes, rule)
    near = difflib.get_close_matches(long, longer or spellings, n=1, cutoff=0 if longer else 0.6)
    raise InputError(f"No such option: {flag}. " + (f"Did you mean {near[0]}?" if near else "See --help."))


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))


def _entry(word: str, spellings: Mapping[str, Option]) -> Entry:
    """Make an entry without values for a word such as --flag or --flag.key.key."""
    base, *keys = word.split(".")
    flag, option = _look_up(base.replace("_", "-"), spellings)
    shown = flag if flag.startswith("--") else _long(option.name)
    return Entry(shown, option, [], tuple(key.replace("-", "_") for key in keys))


def _split(args: list[str], spellings: Mapping[str, Option]) -> list[Entry]:
    """Group the words of a launch line into flags and their values."""
    entries: list[Entry] = []
    has_model = any(word.partition("=")[0] == "--model" for word in args)
    words = args[::-1]
    while words:
        word = words.pop()
        if not _is_flag(word):
            entries.append(Entry("--model", _MODEL, [word]))
            has_model = True
            continue
        flag, equals, value = re.sub(r"^-O=?(?=.)", "-O=", word).partition("=")
        entries.append(entry := _entry(flag, spellings))
        if equals:
            entry.values.append(value)
        elif entry.option.takes != "nothing":
            while words and not _is_flag(words[-1]):
                entry.values.append(words.pop())
                # Until the model has been given, a list takes one value, as the next word may be the model.
                if entry.option.takes != "list" or not has_model:
                    break
    return entries


def _read_file(values: list[str], spellings: Mapping[str, Option]) -> list[Entry]:
    """Read the flags in the YAML file that --config names."""
    if not values:
        raise InputError("--config needs a YAML file.")
    try:
        content = yaml.safe_load(Path(values[0]).expanduser().read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read --config {values[0]}: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"--config {values[0]} should hold flags and their values, such as `port: 8000`.")
    entries = []
    for key, value in content.items():
        flag = f"--{str(key).lstrip('-')}"
        if value is False and "." not in flag:  # Only a switch of the command's own needs to be turned off.
            flag, value = f"--no-{flag[2:]}".replace("_", "-"), True
            if flag not in spellings or spellings[flag].rule:
                continue
        if value is None or value == []:
            continue
        entries.append(entry := _entry(flag, spellings))
        if value is not True or entry.keys:
            items = value if isinstance(value, list) and entry.option.takes == "list" else [value]
            entry.values.extend(x if isinstance(x, str) else json.dumps(x, default=str) for x in items)
    return entries


def _join_dotted(entries: list[Entry]) -> list[Entry]:
    """Merge each `--flag.key value` into the JSON object that `--flag` takes."""
    dotted = {entry.option: entry.flag for entry in entries if entry.keys}
    objects: dict[Option, Any] = {option: {} for option in dotted}
    for flag, option, values, keys in (entry for entry in entries if entry.option in dotted):
        if not values:
            raise InputError(f"{'.'.join([flag, *keys])} needs a value.")
        if keys:
            # A key that ends in + takes a list, with commas between its items.
            leaf = values[0].split(",") if keys[-1].endswith("+") else _read_text(values[0])
            part = functools.reduce(lambda inner, key: {key.removesuffix("+"): inner}, keys[::-1], leaf)
        elif not isinstance(part := read_loose_json(values[0]), dict):
            raise InputError(f"{flag} must be a JSON object, not {values[0]!r}. Put it in single quotes.")
        objects[option] = merged(objects[option], part)
    plain = [entry for entry in entries if entry.option not in dotted]
    return plain + [Entry(flag, option, [json.dumps(objects[option])]) for option, flag in dotted.items()]


def _read_text(text: str) -> Any:
    """Read a value whose type is not known: as JSON, as a size such as 32K, or else as text."""
    with suppress(ValueError):
        return json.loads(text)
    with suppress(typer.BadParameter):
        return whole_size(text)
    return text


def _value(entry: Entry) -> Any:
    """The value that an entry would have as a keyword of `LLM`."""
    values = [None if text == "None" else _read_text(text) for text in entry.values]
    return values[0] if len(values) == 1 else values or True


def _asks_for_default(entry: Entry) -> bool:
    """Whether a declared flag has a value with which vLLM leaves the setting unset."""
    if entry.option.name == "max_model_len" and entry.values in (["-1"], ["auto"]):
        return True
    return entry.option.takes == "value" and entry.values == ["None"]
