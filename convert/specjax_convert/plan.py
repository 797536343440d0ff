"""Planning everything that a conversion will write, from the source's configs and file headers."""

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
from specjax.checkpoint.layouts import in_plain_layout, transposed_stacks
from specjax.checkpoint.placeholders import placeholders, tensor_shapes
from specjax.checkpoint.source import QUANT_CONFIGS
from specjax.checkpoint.tensors import FLOATS
from specjax.config.base import CALIBRATED
from specjax.drafters.formats import writing
from specjax.drafters.formats.identifying import contents_of
from specjax.drafters.method import Contents
from specjax.errors import InputError
from specjax_convert.settings import ConvertConfig
from specjax_convert.steps import Step, expand
from specjax_kernels import BLOCK, Format

# The files that are copied: configs, tokenizers, templates and licences. Code and other copies of the
# weights are left behind.
_COMPANIONS = ["*.json", "*.jinja", "*.model", "*.txt", "*.md", "LICENSE*", "NOTICE*", "mask_embedding.pt"]
_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


class Plan(NamedTuple):
    """What a conversion writes: a step for each tensor, the config, and the small files to copy."""

    source: Checkpoint
    contents: Contents
    steps: list[Step]
    config: dict[str, Any] | None  # None keeps the source's file.
    files: list[Path]
    fingerprint: str  # A hash of the source's files and the settings, by which a conversion resumes.

    @property
    def size(self) -> int:
        return sum(step.size for step in self.steps)


def _formats(contents: Contents, stored: Tensors, quantize: str | None) -> dict[str, Format]:
    """The format of each stored tensor that the engine would quantise if it loaded with `quantize`."""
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
    """Replace the tensors that specjax quantised by their values, since no other program reads its codes."""
    ours = source.manifest.quantised if source.manifest else []
    tensors = dict(stored)
    for name in ours:
        tensors[name] = expand(stored[name], tensors.pop(f"{name}_scale"))
    return tensors | {name: info for name, info in transposed_stacks(tensors).items() if name in ours}


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A copy of the config that declares `dtype`, under the keys that the config already uses."""
    config = copy.deepcopy(config)
    for level in (config, config.get("text_config")):
        if isinstance(level, dict):
            level |= dict.fromkeys(level.keys() & {"dtype", "torch_dtype"} or {"dtype"}, dtype)
    return config


def check_request(settings: ConvertConfig, source: Checkpoint) -> Contents:
    """Refuse a conversion that cannot work. This reads only configs, so it comes before any download."""
    to, contents = settings.to, contents_of(replace(source, dummy=True), settings.target)
    if settings.quantize in CALIBRATED:
        raise InputError(
            f"specjax reads {settings.quantize} but cannot quantise to it. Use --quantize int8, fp8, int4 or "
            "mxfp4, or leave it out to keep a release's own quantisation."
        )
    if settings.quantize and to != "specjax":
        raise InputError(f"--quantize writes specjax's own format, not --to {to}. Remove one of the two.")
    if to == "hf" and contents.in_layout:
        raise InputError(f"{source.name} is {contents.kind}. Write it --to speculators or --to zlab.")
    if to in writing.LAYOUTS and not contents.in_layout:
        raise InputError(
            f"{source.name} is {contents.kind}, which that layout cannot express. Write it --to hf."
        )
    return contents


def make_plan(settings: ConvertConfig, source: Checkpoint) -> Plan:
    """Check the source's tensors, and decide the dtype and format in which each one is written."""
    to, contents = settings.to, contents_of(source, settings.target)
    check_tensors(contents.modules, source.name, contents.tensors, contents.spare)

    stored, config = source.stored_tensors(), None
    if to in writing.LAYOUTS and contents.in_layout:
        config, stored = contents.in_layout(to, settings.target)
    elif to == "hf":
        stored = _expanded(source, stored)
    if settings.dtype != "auto":
        config = _with_dtype(config or source.config, settings.dtype)
    by_output = transposed_stacks(stored)  # Codes always have a row for each output.
    formats = _formats(contents, stored | by_output, settings.quantize)
    stored = stored | {name: info for name, info in by_output.items() if name in formats}
    wide = {name for x in placeholders(contents.modules) if x.role == "float32" for name in x.parts}

    def dtype_of(name: str) -> str:
        info = stored[name]
        if wide and info.dtype == "F32" and wide & in_plain_layout({name: info}).keys():
            return info.dtype
        is_matrix = info.dtype in FLOATS and len(info.shape) > 1
        is_weight = is_matrix and not re.search(r"[._]scale|conv1d|confidence", name)
        chosen = source.dtype if info.format and settings.dtype == "auto" else settings.dtype
        return _DTYPES.get(chosen, info.dtype) if is_weight else info.dtype

    steps = [Step(name, stored[name], dtype_of(name), formats.get(name)) for name in sorted(stored)]
    # A drafter is written unquantised in a publisher's layout, so its quantisation config no longer holds.
    stale = (MANIFEST, ".index.json", *QUANT_CONFIGS) if to in writing.LAYOUTS else (MANIFEST, ".index.json")
    files = [path for path in source.files(_COMPANIONS) if not path.name.endswith(stale)]
    read = sorted({*files, *(info.file for info in source.stored_tensors().values() if info.file)})
    facts = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in read]
    options = settings.model_dump(include={"to", "dtype", "quantize", "target"})
    layout = [(step.name, step.dtype, step.format, len(list(step.chunks()))) for step in steps]
    fingerprint = hashlib.sha256(json.dumps([facts, options, layout]).encode()).hexdigest()[:16]
    return Plan(source, contents, steps, config, files, fingerprint)
