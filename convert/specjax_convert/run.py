"""A conversion from start to end."""

from __future__ import annotations

import json
import shutil
from collections import Counter
from typing import Any

import specjax
from specjax.checkpoint import Checkpoint, Precision
from specjax.checkpoint.converted import FORMAT_VERSION, MANIFEST
from specjax.checkpoint.tensors import DTYPES
from specjax.drafters.formats.identifying import sizes_by_format
from specjax.errors import CheckpointError
from specjax.progress import progress_bar
from specjax_convert import staging, writers
from specjax_convert.plan import Plan, check_request, make_plan
from specjax_convert.settings import ConvertConfig


def convert(settings: ConvertConfig, dry_run: bool = False) -> dict[str, Any]:
    """Convert a checkpoint, and return a summary of what was written or, in a dry run, would be."""
    source = Checkpoint.open(settings.source, settings.revision)
    contents = check_request(settings, source)
    if not (settings.out / MANIFEST).exists():  # With a manifest, this conversion may be done already.
        staging.check_place(source.folder, settings.out, settings.force)
    if dry_run and source.remote and not source.has_weights:
        dtype = source.dtype if settings.dtype == "auto" else settings.dtype
        estimate = sizes_by_format(contents, Precision(dtype, settings.quantize, source.packing))
        return {"out": str(settings.out), "kind": contents.kind, "bytes": estimate}
    plan = make_plan(settings, source)
    if not (is_done := _is_done(settings, plan)):
        staging.check_place(source.folder, settings.out, settings.force)
    if not dry_run:
        try:
            if is_done:
                staging.discard(settings.out)  # The earlier run may have been killed before it tidied up.
            else:
                _write(settings, plan)
        except CheckpointError:  # The source is faulty, so no later run could finish the staged work.
            staging.discard(settings.out)
            raise
    sizes: Counter[str] = Counter()
    for step in plan.steps:
        sizes[step.format or DTYPES[step.dtype].name] += step.size
    return {"out": str(settings.out), "kind": plan.contents.kind, "bytes": dict(sizes.most_common())}


def _is_done(settings: ConvertConfig, plan: Plan) -> bool:
    """Whether OUT already holds the result of this very conversion."""
    try:
        manifest = json.loads((settings.out / MANIFEST).read_bytes())
        return not settings.force and manifest["origin"]["fingerprint"] == plan.fingerprint
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _manifest(settings: ConvertConfig, plan: Plan, tensors: dict[str, Any]) -> dict[str, Any]:
    """The content of specjax.json, which lists a converted checkpoint's tensors and their origin."""
    source, earlier = plan.source, plan.source.manifest
    origin = {
        "source": source.name,
        "commit": source.folder.name if source.remote else None,
        "specjax": specjax.__version__,
        "fingerprint": plan.fingerprint,
        **settings.model_dump(include={"dtype", "quantize"}),
        **({"before": earlier.origin} if earlier else {}),
    }
    quantised = [*(earlier.quantised if earlier else []), *(step.name for step in plan.steps if step.format)]
    return {"format_version": FORMAT_VERSION, "origin": origin, "quantised": quantised, "tensors": tensors}


def _write(settings: ConvertConfig, plan: Plan) -> None:
    """Write the result. config.json comes last, so the folder cannot be loaded before it is complete."""
    source = plan.source
    with (
        staging.staging(settings.out, plan.fingerprint) as stage,
        progress_bar(f"Converting {source.name}", plan.size) as advance,
    ):
        stage.check_space(plan.size)
        if settings.to == "specjax":
            tensors = writers.write_parts(stage, plan.steps, advance)
            (stage.folder / MANIFEST).write_text(json.dumps(_manifest(settings, plan, tensors)))
        else:
            writers.write_shards(stage, plan.steps, advance)
        for path in plan.files:
            if path.name != "config.json":
                shutil.copyfile(path, stage.folder / path.name)
        # Other programs do not read a config with a byte order mark.
        (stage.folder / "config.json").write_text(json.dumps(plan.config or source.config, indent=2) + "\n")
        staging.check_place(source.folder, settings.out, settings.force)  # OUT may have changed meanwhile.
