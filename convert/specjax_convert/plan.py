"""Deciding all that a conversion will write, from configs and headers."""

from __future__ import annotations

import copy
import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from specjax.checkpoint import Checkpoint, Precision, Tensors, check_tensors
from specjax.checkpoint.converted import MANIFEST
from specjax.checkpoint.layouts import in_plain_layout
from specjax.checkpoint.placeholders import placeholders, tensor_shapes
from specjax.checkpoint.source import QUANT_CONFIG
from specjax.checkpoint.tensors import FLOATS
from specjax.drafters.formats import writing
from specjax.drafters.formats.identifying import Contents, contents_of
from specjax.errors import InputError
from specjax_convert.settings import ConvertConfig
from specjax_convert.steps import Step, expand
from specjax_kernels import BLOCK, Format

# Configs, tokenizers, templates and licences. Never code, and never weights in another format.
_COMPANIONS = ["*.json", "*.jinja", "*.model", "*.txt", "*.md", "LICENSE*", "NOTICE*", "mask_embedding.pt"]
_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


class Plan(NamedTuple):
    source: Checkpoint
    contents: Contents
    steps: list[Step]
    config: dict[str, Any] | None  # None keeps the source's file.
    files: list[Path]
    fingerprint: str  # Of the source and the settings.

    @property
    def size(self) -> int:
        return sum(step.size for step in self.steps)


def _formats(contents: Contents, stored: Tensors, quantize: str | None) -> dict[str, Format]:
    """Of the stored tensors that loading with this `quantization` would quantise."""
    precision = Precision("float32", quantize)
    wanted: dict[str | None, Format] = {}
    for weight in placeholders(contents.modules) if quantize else ():
        if weight.can_stay_packed and not any(contents.tensors[name].format for name in weight.parts):
            wanted |= dict.fromkeys(weight.parts, precision.format(weight))
    if "lm_head.weight" not in tensor_shapes(contents.modules) and "model.embed_tokens.weight" in wanted:
        # A stored copy of a tied head must stay equal to the embedding, or transformers unties them.
        wanted["lm_head.weight"] = wanted["model.embed_tokens.weight"]
    formats = {}
    for name, info in stored.items():
        parts = {wanted.get(contents.rename(part)) for part in in_plain_layout({name: info})}
        if len(parts) == 1 and (format := parts.pop()) and info.shape[-1] % BLOCK == 0:
            formats[name] = format
    return formats


def _expanded(source: Checkpoint, stored: Tensors) -> Tensors:
    """With values in place of what specjax itself quantised, which no other program reads."""
    ours = source.manifest.quantised if source.manifest else []
    tensors = dict(stored)
    for name in ours:
        tensors[name] = expand(stored[name], tensors.pop(f"{name}_scale"))
    return tensors


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for level in (config, config.get("text_config")):
        if isinstance(level, dict):
            level |= dict.fromkeys(level.keys() & {"dtype", "torch_dtype"} or {"dtype"}, dtype)
    return config


def check_request(settings: ConvertConfig, source: Checkpoint) -> Contents:
    """From the configs alone, before any download."""
    to, contents = settings.to, contents_of(replace(source, dummy=True), settings.target)
    if settings.quantize and to != "specjax":
        raise InputError(f"--quantize writes specjax's own format, not --to {to}. Remove one of the two.")
    if to == "hf" and contents.method not in (None, "mtp"):
        raise InputError(
            f"{source.name} is a drafter for {contents.method}. Write it --to speculators or --to zlab."
        )
    if to in writing.LAYOUTS and contents.method in (None, "mtp"):
        raise InputError(
            f"{source.name} is {contents.kind}, which that layout cannot express. Write it --to hf."
        )
    return contents


def make_plan(settings: ConvertConfig, source: Checkpoint) -> Plan:
    to, contents = settings.to, contents_of(source, settings.target)
    check_tensors(contents.modules, source.name, contents.tensors, contents.spare)

    stored, config = source.stored_tensors(), None
    if to in writing.LAYOUTS:
        config, stored = writing.in_layout(source, to, settings.target)
    elif to == "hf":
        stored = _expanded(source, stored)
    if settings.dtype != "auto":
        config = _with_dtype(config or source.config, settings.dtype)
    formats = _formats(contents, stored, settings.quantize)
    wide = {name for x in placeholders(contents.modules) if x.role == "float32" for name in x.parts}

    def dtype_of(name: str) -> str:
        info = stored[name]
        if wide and info.dtype == "F32" and wide & in_plain_layout({name: info}).keys():
            return info.dtype
        is_weight = (
            info.dtype in FLOATS and len(info.shape) > 1 and not re.search("_scale|conv1d|confidence", name)
        )
        chosen = source.dtype if info.format and settings.dtype == "auto" else settings.dtype
        return _DTYPES.get(chosen, info.dtype) if is_weight else info.dtype

    steps = [Step(name, stored[name], dtype_of(name), formats.get(name)) for name in sorted(stored)]
    stale = {MANIFEST, QUANT_CONFIG} if to in writing.LAYOUTS else {MANIFEST}  # Those layouts expand it.
    files = [
        path
        for path in source.files(_COMPANIONS)
        if path.name not in stale and not path.name.endswith(".index.json")
    ]
    read = sorted({*files, *(info.file for info in source.stored_tensors().values() if info.file)})
    facts = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in read]
    options = settings.model_dump(include={"to", "dtype", "quantize", "target"})
    layout = [(step.name, step.dtype, step.format, len(list(step.chunks()))) for step in steps]
    return Plan(
        source,
        contents,
        steps,
        config,
        files,
        hashlib.sha256(json.dumps([facts, options, layout]).encode()).hexdigest()[:16],
    )
