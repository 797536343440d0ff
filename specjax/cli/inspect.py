"""The `specjax inspect` command, which describes a checkpoint and forecasts its memory without loading it."""

from __future__ import annotations

import dataclasses
import json
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specjax.cli.options import ENGINE_FLAGS, Json, Model, split_flags, whole_size, with_flags
from specjax.config import EngineConfig
from specjax.config.defaults import RequestDefaults
from specjax.errors import InputError

if TYPE_CHECKING:
    from specjax.engine.startup.forecast import Forecast

FORMAT_VERSION = 1
# The engine's settings that change no size.
_UNUSED = {"kernels", "load_format", "tokenizer", "tokenizer_revision", *RequestDefaults.model_fields}


@with_flags({name: flag for name, flag in ENGINE_FLAGS.items() if name not in _UNUSED})
def inspect(
    model: Model,
    device: Annotated[
        str | None, typer.Option(help="A card, such as mi300x, mi355x or r9700. Default: this machine's.")
    ] = None,
    context: Annotated[
        int, typer.Option(parser=whole_size, metavar="SIZE", help="The tokens of a typical request.")
    ] = 4096,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Show what MODEL is, whether its drafter fits it, the memory that it would take and a roofline."""
    config = EngineConfig(model=model, load_format="dummy", **split_flags(flags)[0])

    from specjax.drafters import named_method
    from specjax.drafters.formats.identifying import identify
    from specjax.engine import model_spec
    from specjax.engine.startup.devices import start_backend
    from specjax.engine.startup.forecast import forecast
    from specjax_kernels import CARDS
    from specjax_kernels.platforms import describe_devices

    words = re.sub(r"[^a-z0-9]", "", (device or "").lower())
    card = next((name for name in CARDS if name.removeprefix("rx") in words), None)
    if device is not None and card is None:
        # A name that is merely similar is another card, so only one that was cut short gets a suggestion.
        longer = [name for name in CARDS if name.startswith(words)]
        hint = f"Did you mean {longer[0]!r}? " if len(longer) == 1 else ""
        raise InputError(f"Unknown --device {device!r}. {hint}Choose from: {', '.join(CARDS)}.")
    found, drafter = [identify(model, config.revision, config.hf_overrides)], config.speculative_config
    if drafter and drafter.model and ((method := named_method(drafter)) is None or method.uses_model):
        found.append(identify(drafter.model, drafter.revision))
    report: dict[str, Any] = {"format_version": FORMAT_VERSION, "checkpoints": found}
    if not as_json:
        print(*map(_describe, found), sep="\n", flush=True)
    if not found[0]["method"] or "name" in found[0]["target"]:
        # The start-up trial of the GPU kernels does not change any size, so it is skipped.
        untried = None if card else start_backend(False, config.gpu_memory_utilization)
        plan = model_spec(config, card=card, ops=untried)
        result, name = forecast(plan, context), CARDS[card].name if card else describe_devices()[0]
        settings = plan.config.model_dump(exclude_unset=True, exclude={"load_format"})
        report |= {"settings": settings, "device": name, **dataclasses.asdict(result)}
        if not as_json:
            drafts = f". The drafter fits it, with {result.num_speculative_tokens} drafts a round" * bool(
                plan.drafter_spec
            )
            print(f"\n{plan.config.model} on {config.tensor_parallel_size} x {name}{drafts}")
            _show(result)
    if as_json:
        print(json.dumps(report, indent=2))


def _describe(facts: dict[str, Any]) -> str:
    """The lines that describe one checkpoint, from what `identify` found."""
    from specjax.engine.startup.memory import describe_size

    sizes = ", ".join(f"{describe_size(size)} of {kind}" for kind, size in facts["bytes"].items())
    lines = [
        f"{facts['name']} is {facts['kind']}, in the {facts['layout']} layout",
        f"  {facts['parameters'] / 1e9:.4g}B parameters: {sizes}{' (by its config)' * facts['estimated']}",
    ]
    if origin := facts["origin"]:
        source = f"{origin.get('source')} ({facts['source_layout']} layout)"
        lines.append(f"  converted from {source} by specjax {origin.get('specjax')}")
    if needs := facts["target"]:
        lines.append(f"  its target has {', '.join(f'{key} {value}' for key, value in needs.items())}")
    return "\n".join(lines)


def _show(result: Forecast) -> None:
    """Print the forecast: the sizes, the memory on each device, the cache's capacity and the roofline."""
    from specjax.engine.startup.memory import describe_size

    sizes = result.target
    active = f", {sizes.active_parameters / 1e9:.3g}B active" * (sizes.active_parameters < sizes.parameters)
    weights = describe_size(sizes.weight_bytes)
    print(f"  the target has {sizes.parameters / 1e9:.4g}B parameters{active}, in {weights}")
    print(f"  {sizes.cache_bytes_per_token / 1024:g} KiB of cache a token")
    if fixed := sizes.fixed_bytes_per_sequence + sizes.convolution_bytes_per_sequence:
        extra = (
            f", and {describe_size(more)} for drafts"
            if (more := sizes.speculation_bytes_per_sequence)
            else ""
        )
        print(f"  {describe_size(fixed)} a sequence{extra}")
    print(f"\nMemory on each device, of {describe_size(result.usable_bytes)} usable")
    unused = result.usable_bytes - sum(result.bytes.values())
    for part, size in (result.bytes | {"unused": unused}).items():
        print(f"  {part:20}{describe_size(size):>10}{'  (estimate)' * part.startswith('working')}")
    print(
        f"\nThe cache holds {result.cache_tokens:,} tokens; up to {result.max_num_seqs} requests run at once"
    )
    fitting = {
        result.context: result.sequences_at_context,
        result.max_model_len: result.sequences_at_max_model_len,
    }
    for length, count in fitting.items():
        print(f"  {count:,} sequences of {length:,} tokens")
    if roof := result.roofline:
        step, setting = roof.plain_step_ms, f"{result.context:,} tokens at {roof.bandwidth / 1e12:g} TB/s"
        print(f"\nRoofline estimate, not a measurement: one request of {setting}")
        print(f"  a plain step takes at least {step:.2f} ms ({1e3 / step:,.0f} tokens/s)")
        if roof.round_ms:
            print(f"  a round takes at least {roof.round_ms:.2f} ms ({roof.round_ms / step:.2f} plain steps)")
        print("  Launches, arithmetic and exchanges between devices come on top.")
