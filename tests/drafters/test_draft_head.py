"""`draft_lm_head_quantization`: the drafter reads a quantised head, and the target keeps its own."""

import numpy as np
import own_drafters
import published
import pytest
import safetensors.numpy
import tiny
from published import ANCHORS, NUM_DRAFTS, TEXT

from specjax import InputError
from specjax.bench.drafts import draft_logits
from specjax.checkpoint import weight_bytes
from specjax.config import EngineConfig, SpeculativeConfig
from specjax.drafters import find_method
from specjax.engine import load_model, model_spec
from specjax_kernels import Backend, stored_bytes
from specjax_kernels.weights import decode


def settings(target, format, spec, **more):
    config = spec | {"num_speculative_tokens": NUM_DRAFTS, "draft_lm_head_quantization": format}
    return EngineConfig(model=target, speculative_config=config, **{"dtype": "float32"} | more)


def rounded(matrix, format):
    weight = Backend.load_weight(matrix, format)
    return np.asarray(decode(weight.data, weight.scales, format, matrix.shape[1], weight.row_scales))


@pytest.mark.parametrize(
    ("case", "format"), [("zlab", "fp8"), ("zlab", "nvfp4"), ("speculators-eagle3", "int4")]
)
def test_the_drafts_are_those_of_a_head_that_was_rounded_beforehand(deep, tmp_path, case, format):
    """The DFlash borrows the target's head, and the EAGLE-3 has a reduced one of its own."""
    tensors, whole = published.tensors_of(case), tiny.oracle(deep).lm_head.weight.numpy()
    tensors["lm_head.weight"] = rounded(tensors.get("lm_head.weight", whole), format)
    expected = load_model(settings(deep, None, {"model": published.save(case, tmp_path / "a", tensors)}))
    ours = load_model(settings(deep, format, {"model": published.save(case, tmp_path / "b")}))
    assert [x.lm_head.weight.get_value().format for x in ours.models] == ["float32", format]
    logits = [draft_logits(loaded, TEXT, ANCHORS)[0] for loaded in (ours, expected)]
    # The CPU's kernels for quantised weights also round the activations.
    np.testing.assert_allclose(*logits, atol=0.06)


def test_an_mtp_layer_reads_a_copy_and_the_plan_counts_it(tmp_path):
    folder, expected = own_drafters.with_mtp("qwen3.5", tmp_path)
    plain, cheap = (model_spec(settings(folder, x, {"method": "mtp"})) for x in (None, "int8"))
    shape = plain.target.config.vocab_size, plain.target.config.hidden_size
    sizes = [plan.budget().weights["drafter weights"] for plan in (plain, cheap)]
    assert sizes[1] - sizes[0] == stored_bytes(shape, "int8")
    reads = [weight_bytes(x.drafter_spec.reads(3), x.precision) for x in (plain, cheap)]
    assert reads[0] - reads[1] == 3 * (stored_bytes(shape, "float32") - stored_bytes(shape, "int8"))
    logits = own_drafters.our_logits(folder, method="mtp", draft_lm_head_quantization="int8")
    assert 1e-3 < np.abs(logits - np.asarray(expected)).max() < 0.1


@pytest.mark.parametrize(("format", "copied"), [("fp8", False), ("int4", True)])
def test_a_head_that_is_as_small_already_is_borrowed(deep, tmp_path, format, copied):
    """That holds too if the drafter's file repeats the target's head."""
    head = safetensors.numpy.load_file(deep / "model.safetensors")["lm_head.weight"]
    folder = published.save("zlab", tmp_path, published.tensors_of("zlab") | {"lm_head.weight": head})
    drafter = load_model(settings(deep, format, {"model": folder}, quantization="int8")).models.drafter
    assert (drafter.lm_head is not None) == copied


def test_other_drafters_get_a_notice_and_other_formats_an_error(caplog):
    find_method(SpeculativeConfig(method="ngram", draft_lm_head_quantization="fp8"))
    assert "draft_lm_head_quantization has no effect" in caplog.text
    with pytest.raises(InputError, match="'fp8', 'nvfp4'"):
        SpeculativeConfig(draft_lm_head_quantization="awq")
