"""Translating a `vllm serve` launch line into the flags that `specjax serve` declares.

The translation resolves vLLM's other spellings of a flag, merges in a --config file, drops the flags that
have no effect in specjax with a notice, and refuses the flags that specjax does not support.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import yaml

from specjax.config.base import log
from specjax.config.engine import ReasoningParser, ToolCallParser
from specjax.config.speculative import read_loose_json
from specjax.errors import InputError, suggest


def _any_of(words: str) -> re.Pattern[str]:
    """A pattern that matches any of these flag names, with or without `no-`. A `*` matches any text."""
    return re.compile("(no-)?(" + "|".join(words.replace("*", ".+").split()) + ")")


_SHORT = {
    "-sc": "speculative-config",
    "-q": "quantization",
    "-tp": "tensor-parallel-size",
    "-dp": "data-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-ep": "enable-expert-parallel",
    "-cc": "compilation-config",
    "-ac": "attention-config",
    "--device-memory-utilization": "gpu-memory-utilization",
}
# These flags tune vLLM's own machinery, or ask for what specjax always does, so they only get a notice.
# A switch takes no value, and an option takes one.
_IGNORED_SWITCHES = _any_of("""
    aggregate-engine-logging allow-credentials allow-deprecated-quantization async-scheduling
    cudagraph-metrics disable-cascade-attn disable-chunked-mm-input disable-custom-all-reduce
    disable-fastapi-docs disable-hybrid-kv-cache-manager disable-log-requests disable-mm-preprocessor-cache
    disable-sliding-window enable-chunked-prefill enable-dbo enable-eplb
    enable-expert-parallel enable-extensible-kv-cache enable-flashinfer-autotune enable-log-*
    enable-mfu-metrics enable-offline-docs enable-per-request-metrics enable-prompt-tokens-details
    enable-request-id-headers enable-server-load-tracking enable-sleep-mode enable-ssl-refresh
    enable-tokenizer-info-endpoint enforce-eager exclude-tools-when-tool-choice-none kv-cache-metrics
    kv-sharing-fast-prefill language-model-only log-error-stack numa-bind skip-mm-profiling
    trust-remote-code use-tqdm-on-load
""")
_IGNORED_OPTIONS = _any_of("""
    *-backend additional-config allowed-headers allowed-local-media-path allowed-media-domains
    allowed-methods api-server-count attention-config block-size chat-template-content-format code-revision
    collect-detailed-traces compilation-config config-format cudagraph-capture-sizes
    disable-access-log-for-endpoints download-dir h11-* kernel-config limit-mm-per-prompt
    log-config-file log-level long-prefill-token-threshold mamba-* max-cudagraph-capture-size max-log-len
    max-parallel-loading-workers max-seq-len-to-capture media-io-kwargs mm-* model-impl
    model-loader-extra-config optimization-level otlp-traces-endpoint per-request-spec-decode-metrics
    performance-mode prefix-caching-hash-algo profiler-config reasoning-config
    safetensors-* stream-interval structured-outputs-config swap-space tokenizer-mode
    uvicorn-log-level
""")
# These flags would change what is served, or to whom. Each is refused, unless its value is a harmless one
# that changes nothing.
_UNSUPPORTED = _any_of("""
    convert cpu-offload-gb data-parallel-address data-parallel-rank data-parallel-size-local
    decode-context-parallel-size enable-lora enable-prompt-embeds headless hf-overrides hf-token
    kv-events-config kv-transfer-config logits-processors logprobs-mode lora-* max-lora*
    max-num-queued-tokens middleware nnodes pipeline-parallel-size response-role
    rope-scaling runner skip-tokenizer-init ssl-ciphers tokenizer tokenizer-revision
    trust-request-chat-template uds
""")
_HARMLESS_VALUES = {
    "convert": ("auto", "none"),
    "cpu-offload-gb": ("0",),
    "decode-context-parallel-size": ("1",),
    "logprobs-mode": ("raw_logprobs",),
    "nnodes": ("1",),
    "pipeline-parallel-size": ("1",),
    "response-role": ("assistant",),
    "runner": ("auto", "generate"),
}
_PARSERS = {"reasoning-parser": get_args(ReasoningParser), "tool-call-parser": get_args(ToolCallParser)}
# These flags take several values in a row, as in `--served-model-name a b`.
_LISTS = {"api-key", "served-model-name", "cudagraph-capture-sizes", "allowed-media-domains"}

# A flag's name without its leading dashes, and its values. The positional model argument is named "model".
Entry = tuple[str, list[str]]


def translate(args: list[str], switches: Collection[str]) -> list[str]:
    """Rewrite a launch line's arguments. `switches` names the flags of `specjax serve` that take no value."""
    given = _split(args, switches)
    named = {name.removeprefix("no-") for name, _ in given}
    from_file = [entry for name, values in given if name == "config" for entry in _read_file(values)]
    entries = [entry for entry in from_file if entry[0].removeprefix("no-") not in named] + given
    result: list[str] = []
    for name, values in _join_dotted(entries):
        if name == "config" or (name == "max-model-len" and values in (["-1"], ["auto"])):
            continue
        if name in _PARSERS and values and values[0] not in ("", *_PARSERS[name]):
            advice = suggest(values[0], _PARSERS[name])
            log.warning("--%s %s has no effect, as specjax has no such parser. %s", name, values[0], advice)
        elif _IGNORED_SWITCHES.fullmatch(name) or _IGNORED_OPTIONS.fullmatch(name):
            log.warning("--%s has no effect in specjax.", name)
        elif name == "load-format" and values and values[0].endswith(("safetensors", "streamer")):
            continue  # These formats are only other ways to read the same safetensors files.
        elif _UNSUPPORTED.fullmatch(name):
            if not name.startswith("no-") and not (values and values[0] in _HARMLESS_VALUES.get(name, ())):
                advice = "Set HF_TOKEN instead." if name == "hf-token" else "Remove that flag."
                raise InputError(f"specjax does not support --{name}. {advice}")
        elif name == "model":
            result += values
        elif not values and name not in switches and name in _LISTS:
            raise InputError(f"--{name} needs a value.")
        else:
            result += [f"--{name}={value}" for value in values] or [f"--{name}"]
    return result


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))


def _split(args: list[str], switches: Collection[str]) -> list[Entry]:
    """Group the words of a launch line into flags and their values, under each flag's long name."""
    entries: list[Entry] = []
    words = args[::-1]
    while words:
        word = words.pop()
        if not _is_flag(word):
            entries.append(("model", [word]))
            continue
        flag, equals, value = re.sub(r"^-O=?(?=\d)", "--optimization-level=", word).partition("=")
        base, dot, key = flag.partition(".")
        base = base.replace("_", "-")
        name = {**_SHORT, "-h": "help"}.get(base, base.lstrip("-")) + dot + key
        values = [value] if equals else []
        if not equals and name not in switches and not _IGNORED_SWITCHES.fullmatch(name):
            while words and not _is_flag(words[-1]):
                values.append(words.pop())
                # Until the model has been given, a list takes one value, as the next word may be the model.
                if name not in _LISTS or all(known != "model" for known, _ in entries):
                    break
        entries.append((name, values))
    return entries


def _read_file(values: list[str]) -> list[Entry]:
    """Read the flags in the YAML file that --config names."""
    if not values:
        raise InputError("--config needs a YAML file.")
    try:
        content = yaml.safe_load(Path(values[0]).expanduser().read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read --config {values[0]}: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"--config {values[0]} should hold flags and their values, such as `port: 8000`.")
    entries: list[Entry] = []
    for key, value in content.items():
        name = str(key).lstrip("-").replace("_", "-")
        if value is True or (value is False and name == "enable-prefix-caching"):
            entries.append((name if value else f"no-{name}", []))
        elif value is not None and value is not False:
            items = value if isinstance(value, list) and name in _LISTS else [value]
            entries.append(
                (name, [item if isinstance(item, str) else json.dumps(item, default=str) for item in items])
            )
    return entries


def _join_dotted(entries: list[Entry]) -> list[Entry]:
    """Merge each `--flag.key value` into the JSON object that `--flag` takes."""
    objects: dict[str, dict[str, Any]] = {name.partition(".")[0]: {} for name, _ in entries if "." in name}
    for name, values in entries:
        base, _, key = name.partition(".")
        if base not in objects:
            continue
        if not values:
            raise InputError(f"--{name} needs a value.")
        value: Any = values[0]
        if key:
            with suppress(ValueError):
                value = json.loads(value)
            objects[base][key.replace("-", "_")] = value
        elif isinstance(whole := read_loose_json(value), dict):
            objects[base] |= whole
        else:
            raise InputError(f"--{base} must be a JSON object, not {value!r}. Put it in single quotes.")
    plain = [entry for entry in entries if entry[0].partition(".")[0] not in objects]
    return plain + [(name, [json.dumps(value)]) for name, value in objects.items()]
