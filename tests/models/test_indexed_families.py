"""What is special to DeepSeek-V3.2 and GLM-5, and expanded latent heads, against transformers."""

import json

import exactness
import families
import jax
import jax.numpy as jnp
import numpy as np
import own_drafters
import pairs
import pretend
import pytest
import tiny
import torch
from passes import TEXT, run

import specjax
from specjax import CheckpointError
from specjax.config import EngineConfig
from specjax.engine import load_model, model_spec
from specjax.layers.cache import Cache, CachePass
from specjax.layers.ragged import Ragged
from specjax.models.deepseek_v32 import GlmConfig
from specjax_kernels import CARDS
from specjax_kernels.gpu import PallasBackend


def logits_of(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def amend(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    return folder


def with_mtp(name, folder, keeps_choice):
    """The release and its draft logits. The MTP block and its norm are transformers' model of one layer."""
    model, layer = families.build(name), torch.nn.Module()
    one = {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"], "index_topk_pattern": None}
    layer.block, layer.config = families.build(name, **one).model, model.config
    layer.enorm, layer.hnorm = (torch.nn.RMSNorm(64, model.config.rms_norm_eps) for _ in range(2))
    layer.eh_proj = torch.nn.Linear(128, 64, bias=False)
    tensors = {
        "model.layers.2." + key.replace("block.layers.0.", "").replace("block.norm", "shared_head.norm"): x
        for key, x in families.randomise(layer.requires_grad_(False), seed=1).state_dict().items()
        if "embed_tokens" not in key
    }

    def keep_the_first_steps_choice(module, inputs, chosen):
        anchor = max(anchor for anchor in own_drafters.ANCHORS if anchor <= chosen.shape[1])
        chosen[:, anchor:] = chosen[:, anchor - 1]

    def forward(tokens, states):
        embedded = model.model.embed_tokens(tokens)
        embedded[:, 0] = 0  # As in vLLM.
        both = torch.cat([layer.enorm(embedded), layer.hnorm(states)], dim=2)
        return layer.block(inputs_embeds=layer.eh_proj(both), use_cache=False).last_hidden_state

    if keeps_choice:
        layer.block.layers[0].self_attn.indexer.register_forward_hook(keep_the_first_steps_choice)
    families.save_release(name, model, folder, families.one_by_one(tensors))
    expected = own_drafters.chain(
        lambda anchor: own_drafters.states_of(model, anchor)[-1], forward, model.lm_head
    )
    return amend(folder, index_share_for_mtp_iteration=keeps_choice), expected


@pytest.mark.parametrize(("name", "keeps_choice"), [("deepseek-v3.2", False), ("glm", True)])
def test_the_mtp_layers_drafts(name, keeps_choice, tmp_path):
    folder, expected = with_mtp(name, tmp_path, keeps_choice)
    np.testing.assert_allclose(own_drafters.our_logits(folder, method="mtp"), expected, atol=1e-4)


def test_an_fp8_release_with_an_indexer_that_it_does_not_use(tmp_path):
    """As released, the indexer's two projections are FP8 and its heads' weights are bfloat16."""
    model, tensors = families.build("glm"), {}
    for key, weight in model.state_dict().items():
        if key.endswith(("wq_b.weight", "wk.weight", "q_a_proj.weight", "kv_b_proj.weight")):
            scale = weight.abs().max() / 448
            tensors[key] = (weight / scale).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = scale.expand(*(-(-size // 128) for size in weight.shape))
            weight.copy_(tensors[key].float() * scale)
        elif "weights_proj" in key:
            tensors[key] = weight.bfloat16()
            weight.copy_(tensors[key])
    tensors |= {key.replace("layers.0", "layers.1"): x for key, x in tensors.items() if "indexer" in key}
    folder = families.save_release("glm", model, tmp_path, tensors)
    ours = run(amend(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}))
    expected = logits_of(model, TEXT[: len(ours)])
    np.testing.assert_allclose(ours[:, : expected.shape[1]], expected, atol=1e-4)


@pytest.mark.rocm
@pytest.mark.parametrize("name", ["kimi", "glm"])
def test_chunks_with_expanded_heads_beside_decoding_rows(name, tmp_path, monkeypatch):
    """The prompts come in chunks over cached contexts, and one chunk crosses GLM's index_topk."""
    sizes = {"kv_lora_rank": 128, "qk_nope_head_dim": 16, "v_head_dim": 16, "num_hidden_layers": 1}
    sizes |= (
        {"index_topk": 50, "index_topk_pattern": "F", "mlp_layer_types": ["dense"]} if name == "glm" else {}
    )
    model, original, verdicts = families.build(name, **sizes), PallasBackend.worth_expanding, []
    model.save_pretrained(tmp_path)
    pretend.use(monkeypatch, pretend.pallas(units=1, tiles=CARDS["mi300x"].tiles._replace(expanded_rows=4)))

    def recorded(*args):
        verdicts.append(original(*args))
        return verdicts[-1]

    monkeypatch.setattr(PallasBackend, "worth_expanding", recorded)
    loaded = load_model(EngineConfig(model=tmp_path, dtype="float32"))
    ops, target = loaded.layout.ops, loaded.models.target

    @jax.jit
    def one_pass(target, cache, tokens, counts):
        step = CachePass(ops, cache, Ragged.pack(counts, len(tokens)))
        return target.logits(target(tokens, step).final, step.live), step.commit(counts), verdicts.pop()

    cache = Cache.empty(ops, target.cache_spec, 3, [24] * len(target.cache_spec.groups))
    cache = cache._replace(tables=(jnp.arange(1, 25).reshape(3, 8),) * len(cache.tables))
    texts = [TEXT, TEXT[::-1], TEXT[5:]]
    expected = [logits_of(model, text) for text in texts]
    for counts in ([20, 2, 25], [1, 21, 26], [40, 5, 2]):
        rows = [(slot, int(cache.length[slot]) + i) for slot in range(3) for i in range(counts[slot])]
        tokens = [texts[slot][position] for slot, position in rows] + [7] * (48 - len(rows))
        logits, cache, expands = one_pass(target, cache, np.array(tokens), np.array(counts))
        assert expands.tolist() == [count >= 20 for count in counts] and not ops.dropped
        np.testing.assert_allclose(logits[: len(rows)], [expected[slot][at] for slot, at in rows], atol=1e-4)


@pytest.mark.parametrize(("name", "least"), [("GLM-5.2", 2**30), ("DeepSeek-V3", 200_000 * 16 * 256 * 2)])
def test_the_memory_plan_has_room_for_the_scores_and_the_expanded_heads(name, least, tmp_path):
    settings = pairs.write(tmp_path, name, "mtp", layers=1) | {"max_num_seqs": 1, "load_format": "dummy"}
    plans = (model_spec(EngineConfig.of(max_model_len=n, **settings), card="mi355x") for n in (128, None))
    short, long = (plan.budget().working(plan.layout) for plan in plans)
    assert long - short > 0.95 * least


@pytest.mark.parametrize(
    "keys",
    [
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
        {"index_topk_freq": 2},
        {"index_topk_pattern": "FSSFSFFS", "index_topk_freq": 2},
        {"indexer_types": ["full", "shared"] * 4, "index_topk_pattern": "F" * 8},
    ],
)
def test_the_layers_with_an_indexer_are_those_of_transformers(keys):
    keys = families.SIZES | {"num_hidden_layers": 8, "num_key_value_heads": 4} | keys
    ours = GlmConfig.model_validate(keys | {"layer_types": ["deepseek_sparse_attention"] * 8})
    theirs = families.transformers.GlmMoeDsaConfig(**keys).indexer_types
    assert [ours.has_indexer(layer) for layer in range(9)] == [kind == "full" for kind in theirs] + [True]


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"rope_interleave": False}, "rope_interleave=False is not implemented"),
        ({"q_lora_rank": None}, "q_lora_rank=None is not implemented"),
        ({"index_topk_pattern": "SF"}, "no earlier indexer"),
        ({"index_topk_pattern": "FX"}, "index_topk_pattern may only have"),
        ({"indexer_types": ["full"]}, "indexer_types needs an entry for each layer"),
        ({"index_head_dim": 8}, "index_head_dim must be at least"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types other than 'indexed_attention'"),
    ],
)
def test_other_variants_are_refused_by_name(changes, says, tmp_path):
    kind, _, settings = families.FAMILIES["glm"]
    with pytest.raises(CheckpointError, match=says):
        specjax.LLM(families.save(tmp_path, families.SIZES | settings | changes | {"model_type": kind}, {}))


@exactness.ON_CPU_KERNELS
def test_with_mtp_and_automatic_n_no_bit_depends_on_the_passes_size(tmp_path):
    folder = with_mtp("glm", tmp_path, keeps_choice=True)[0]
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 9}
    llm = specjax.LLM(folder, speculative_config={"method": "mtp"}, **sizes)
    plain = [
        llm.generate(tiny.ids(prompt), params.model_copy(update={"max_speculative_tokens": 0}))[0]
        for prompt, params in exactness.JOBS
    ]
    llm.reset_prefix_cache()
    stats = exactness.check_every_way(llm, exactness.essence(plain))
    assert sum(each.num_draft_tokens for each in stats) > 0
