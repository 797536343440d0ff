"""The round at full width, lowered for ROCm: what devices exchange, and whether its kernels fit."""

import json
import re

import amd
import jax
import pairs
import pytest

from specjax.bench.check import models
from specjax.config import EngineConfig
from specjax.engine import model_spec

pytestmark = amd.MARKS


def results_of(operation, text):
    """The result type of each."""
    return re.findall(rf'"stablehlo\.{operation}"\(.*?-> \(?tensor<([^>]*)>', text, re.DOTALL)


def check_round(settings, card, folder):
    """Returns the text of both calls."""
    plan = model_spec(EngineConfig(load_format="dummy", **settings), card=card)
    programs, layout, devices = plan.abstract_programs(), plan.layout, settings["tensor_parallel_size"]
    assert len(programs.token_buckets + programs.plain_buckets + programs.request_buckets) <= 35
    state = programs.abstract_arguments("verify")[1]
    # Nothing has a vocabulary for each draft.
    assert state.draft.probs is None and all(
        x.ndim < 3 for x in jax.tree.leaves((state.requests, state.memory.carry))
    )

    texts, sums, drafter = [], [], plan.drafter_spec.drafter
    if layout.policy.automatic:
        amd.lower(
            programs.build("plain", 4), *programs.abstract_arguments("plain"), placement=layout.placement
        )
    for name, width in [("verify", 32), ("propose", 4)][: 1 + bool(programs.request_buckets)]:
        lowered = amd.lower(
            programs.build(name, width), *programs.abstract_arguments(name), placement=layout.placement
        )
        texts.append(text := lowered.as_text())
        assert "callback" not in text and f"mhlo.num_partitions = {devices} " in text
        signature = re.search(r"func.func public @main\((.*?)\) ->", text)[1]
        caches = [
            argument for argument in signature.split("%arg") if re.search(r"<(\d+x){4,5}\w+>", argument)
        ]
        assert len(caches) == 2 * (len(layout.pools) + (layout.num_snapshots > 0))
        assert all("tf.aliasing_output" in cache or "jax.buffer_donor" in cache for cache in caches)
        assert not any(f"x{layout.vocab_size}x" in shape for shape in results_of("all_gather", text))
        sums += [shape for shape in results_of("all_reduce", text) if shape.endswith("bf16")]
        if name == "verify" or drafter.uses_pick:
            amd.assert_kernels_fit(lowered, layout.ops.card, folder)

    # Two for each layer, and one for each embedding. A drafter runs in both calls.
    layers = len(plan.target.layers)
    drafted = len(getattr(getattr(drafter, "model", drafter), "layers", ()))
    most = 2 * layers + 1 + 2 * (2 * drafted + 1) * (drafted > 0)
    assert (2 * layers < len(sums) <= most) if devices > 1 else not sums
    return texts


@pytest.mark.parametrize(
    ("drafter", "devices", "card", "settings"),
    [
        ("eagle3", 1, "r9700", {"quantization": "int8"}),
        ("dflash", 8, "mi355x", {"quantization": "mxfp4"}),
        pytest.param(
            "dspark", 8, "mi300x", {"quantization": "fp8", "kv_cache_dtype": "fp8"}, marks=pytest.mark.slow
        ),
        pytest.param("draft_model", 8, "r9700", {}, marks=pytest.mark.slow),
        pytest.param("ngram", 8, "mi300x", {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_qwen3_8b_with_each_drafter(drafter, devices, card, settings, tmp_path):
    target, drafters = models.write_configs(tmp_path, models.QWEN3_8B | {"num_hidden_layers": 8})
    given = {"model": target, "speculative_config": drafters[drafter], "tensor_parallel_size": devices}
    if card == "r9700":
        given["speculative_config"]["num_speculative_tokens"] = "auto"
    assert not any("stablehlo.sort" in text for text in check_round(given | settings, card, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair",
    [
        ("Qwen3.6-35B-A3B", "mtp"),
        ("gemma-4-26B-A4B", "assistant"),
        ("Kimi-K2.5", "eagle3"),
        ("MiniMax-M3", "eagle3"),
    ],
    ids="+".join,
)
def test_a_published_pair_of_each_family(pair, tmp_path):
    settings = pairs.write(tmp_path, *pair, layers=4)
    check_round(settings, "mi355x" if pair[0] == "MiniMax-M3" else "mi300x", tmp_path)


@pytest.mark.parametrize(
    ("name", "billions", "active", "gigabytes", "kib_a_token", "mib_a_sequence"),
    [
        ("Qwen3-8B", 8.2, 8.2, 16.4, 144, 0),
        ("Qwen3.5-27B", 26.9, 26.9, 54, 64, 144),
        ("Qwen3.6-35B-A3B", 34.7, 3.5, 69, 20, 60),
        ("Qwen3.5-122B-A10B", 122, 9.8, 244, 24, 144),
        ("gemma-4-31B", 30.7, 30.7, 61, 80, 800),
        ("gemma-4-26B-A4B", 25.2, 3.8, 50, 20, 200),
        ("Kimi-K2.5", 1026, 33, 594, 69, 0),
        ("MiniMax-M3", 426, 26, 440, 134, 0),
    ],
)
def test_inspect_gives_the_known_sizes(
    run, tmp_path, name, billions, active, gigabytes, kib_a_token, mib_a_sequence
):
    settings = pairs.write(tmp_path, name, pairs.METHODS[name][0])
    flags = "-sc", json.dumps(settings["speculative_config"]), "-tp", settings["tensor_parallel_size"]
    sizes = json.loads(run("inspect", settings["model"], *flags, "--device", "mi300x", "--json").out)[
        "target"
    ]
    expected = billions * 1e9, active * 1e9, gigabytes * 1e9, kib_a_token << 10, mib_a_sequence << 20
    assert list(sizes.values())[:5] == pytest.approx(expected, rel=0.02)
    assert (0 < sizes["speculation_bytes_per_sequence"] < 32 << 20) == name.startswith("Qwen3.")
