"""`specjax inspect`."""

from __future__ import annotations

import dataclasses
import json
import re
from typing import Annotated, Any

import typer

from specjax.cli.options import ENGINE_FLAGS, Json, Model, split_flags, with_flags
from specjax.config import EngineConfig
from specjax.errors import InputError, suggest

FORMAT_VERSION = 1


@with_flags({name: flag for name, flag in ENGINE_FLAGS.items() if name not in ("kernels", "load_format")})
def inspect(
    model: Model,
    device: Annotated[
        str | None, typer.Option(help="mi300x, mi355x, r9700 or h100. Default: this machine's.")
    ] = None,
    context: Annotated[int, typer.Option(min=1, help="The tokens of a typical request.")] = 4096,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Show the memory that MODEL would take, the sequences that fit and a roofline. It reads no weights."""
    config = EngineConfig(model=model, load_format="dummy", **split_flags(flags)[0])

    from specjax.engine import outline
    from specjax.engine.forecast import forecast
    from specjax.engine.memory import describe_size
    from specjax_kernels import CARDS
    from specjax_kernels.platforms import describe_devices

    words = re.sub(r"[^a-z0-9]", "", (device or "").lower())
    card = next((name for name in CARDS if name in words), None)
    if device is not None and card is None:
        raise InputError(f"Unknown --device {device!r}. {suggest(device, CARDS)}")
    plan = outline(config, card=card)
    result, name = forecast(plan, context), CARDS[card].name if card else describe_devices()[0]
    if as_json:
        settings = plan.config.model_dump(exclude_unset=True, exclude={"load_format"})
        head = {"format_version": FORMAT_VERSION, "settings": settings, "device": name}
        print(json.dumps(head | dataclasses.asdict(result), indent=2))
        return

    drafts = f", with {result.num_speculative_tokens} drafts a round" if plan.blueprint else ""
    print(f"{plan.config.model} on {config.tensor_parallel_size} x {name}{drafts}\n")
    sizes = result.target
    active = f", {sizes.active_parameters / 1e9:.3g}B active" * (sizes.active_parameters < sizes.parameters)
    weights = describe_size(sizes.weight_bytes)
    print(f"The target has {sizes.parameters / 1e9:.4g}B parameters{active}, in {weights}")
    print(f"  {sizes.cache_bytes_per_token / 1024:g} KiB of cache a token")
    if fixed := sizes.fixed_bytes_per_sequence + sizes.convolution_bytes_per_sequence:
        extra = (
            f", and {describe_size(more)} for drafts"
            if (more := sizes.speculation_bytes_per_sequence)
            else ""
        )
        print(f"  {describe_size(fixed)} a sequence{extra}")
    print(f"\nMemory on each device, of {describe_size(result.usable_bytes)} usable")
    for part, size in result.bytes.items():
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
