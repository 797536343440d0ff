"""The whole round at Qwen3-8B's shapes, lowered for ROCm devices that are not there."""

import re

import amd
import jax
import pytest

from specjax.bench.check import models
from specjax.config import EngineConfig
from specjax.engine import outline

pytestmark = amd.MARKS


def results_of(operation, text):
    """The result type of each."""
    return re.findall(rf'"stablehlo\.{operation}"\(.*?-> \(?tensor<([^>]*)>', text, re.DOTALL)


@pytest.mark.parametrize(
    ("drafter", "devices", "card", "settings"),
    [
        ("eagle3", 1, "r9700", {"quantization": "int8"}),
        ("eagle3", 8, "mi300x", {}),
        ("dflash", 1, "mi300x", {}),
        ("dflash", 8, "mi355x", {"quantization": "mxfp4"}),
        ("dspark", 1, "mi355x", {"kv_cache_dtype": "fp8"}),
        ("dspark", 8, "mi300x", {"quantization": "fp8"}),
        ("draft_model", 1, "mi300x", {}),
        ("draft_model", 8, "r9700", {}),
        ("ngram", 1, "mi300x", {}),
        ("ngram", 8, "mi300x", {}),
    ],
    ids=str,
)
def test_the_round_lowers_for_rocm(drafter, devices, card, settings, tmp_path):
    target, drafters = models.write_configs(tmp_path, models.QWEN3_8B)
    config = EngineConfig(
        model=target,
        speculative_config=drafters[drafter],
        tensor_parallel_size=devices,
        load_format="dummy",
        **settings,
    )
    plan = outline(config, card=card)
    programs, layout = plan.imagined_programs(), plan.shape
    assert len(programs.token_buckets) + len(programs.request_buckets) <= 30
    state = programs.imagined_arguments("propose")[1]
    # Nothing has a vocabulary for each draft.
    others = state.with_caches([cache._replace(pages=None) for cache in state.caches])
    assert max(array.size for array in jax.tree.leaves(others)) == layout.num_slots * layout.vocab_size

    sums = []
    for name, width in (("verify", 32), ("propose", 4)):
        lowered = amd.lower(
            programs.build(name, width), *programs.imagined_arguments(name), placement=layout.placement
        )
        text = lowered.as_text()
        assert "callback" not in text and "stablehlo.sort" not in text
        assert f"mhlo.num_partitions = {devices} " in text
        signature = re.search(r"func.func public @main\((.*?)\) ->", text)[1]
        caches = [argument for argument in signature.split("%arg") if re.search(r"<(\d+x){5}\w+>", argument)]
        assert len(caches) == 2 * len(layout.caches)
        assert all("tf.aliasing_output" in cache or "jax.buffer_donor" in cache for cache in caches)
        assert not any(f"x{layout.vocab_size}x" in shape for shape in results_of("all_gather", text))
        sums += [shape for shape in results_of("all_reduce", text) if shape.endswith("bf16")]
        if (drafter, name) != ("ngram", "propose"):
            amd.assert_kernels_fit(lowered, layout.ops.card, tmp_path)

    # Two for each layer, and one for each embedding. A drafter runs in both calls.
    layers, *drafted = (spec.layers for spec in layout.caches)
    most = 2 * layers + 1 + sum(2 * (2 * count + 1) for count in drafted)
    assert (2 * layers < len(sums) <= most) if devices > 1 else not sums
