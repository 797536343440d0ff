"""Both kinds of MTP and Kimi's EAGLE-3: their draft logits over N steps, against transformers' own layers."""

import json

import exactness
import families
import jax
import numpy as np
import published
import pytest
import tiny
import torch
from own_drafters import ANCHORS, NUM_DRAFTS, TEXT, chain, our_logits, states_of, with_assistant, with_mtp
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

import specjax
from specjax import CheckpointError, InputError
from specjax.bench.drafts import draft_logits
from specjax.config import EngineConfig
from specjax.engine import load_model
from specjax.layers.dense import Texts

SIZES = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 9}


@pytest.mark.parametrize(("name", "fused"), [("qwen3.5", False), ("qwen3.5-moe", True), ("deepseek", False)])
def test_native_mtp_matches_transformers(name, fused, tmp_path):
    folder, expected = with_mtp(name, tmp_path, fused)
    np.testing.assert_allclose(our_logits(folder, method="mtp"), expected, atol=1e-4)


@pytest.mark.parametrize(("name", "centroids"), [("gemma4-moe", False), ("gemma4-small", True)])
def test_the_assistant_matches_transformers(name, centroids, tmp_path):
    target, model, assistant = with_assistant(name, tmp_path, centroids)
    (tmp_path / "assistant" / "generation_config.json").write_text('{"suppress_tokens": [5, 263]}')
    expected = []
    for anchor in ANCHORS:
        output = model.model(torch.tensor([TEXT[:anchor]]), use_cache=False, return_shared_kv_states=True)
        state, shared = output.last_hidden_state[:, -1:], dict(output.shared_kv_states)
        shared["sliding_attention"] = [
            x[:, :, -model.config.sliding_window :] for x in shared["sliding_attention"]
        ]
        for token in TEXT[anchor : anchor + NUM_DRAFTS]:
            inputs = torch.cat([model.model.embed_tokens(torch.tensor([[token]])), state], dim=2)
            step = assistant(
                inputs_embeds=inputs, position_ids=torch.tensor([[anchor - 1]]), shared_kv_states=shared
            )
            state, logits = step.last_hidden_state, step.logits[0, 0]
            if centroids:  # transformers gives the other tokens a low score, and vLLM none.
                logits[logits == logits.min()] = -torch.inf
            logits[[5, 263]] = -torch.inf
            expected.append(logits)
    actual = our_logits(target, model=tmp_path / "assistant")
    np.testing.assert_allclose(actual, torch.stack(expected).view(actual.shape), atol=1e-4)


def test_kimis_eagle3_matches_transformers_latent_attention(tmp_path):
    """The wiring is that of vLLM's Eagle3DeepseekV2ForCausalLM."""
    model = families.build("kimi", first_k_dense_replace=1)
    drafter = torch.nn.Module()
    drafter.config, config = model.config, model.config
    drafter.midlayer = layer = deepseek.DeepseekV3DecoderLayer(config, 0)
    layer.self_attn.q_a_proj, layer.self_attn.kv_a_proj_with_mqa = (
        torch.nn.Linear(128, n, bias=False) for n in (24, 48)
    )
    layer.hidden_norm, drafter.norm = (deepseek.DeepseekV3RMSNorm(64) for _ in range(2))
    drafter.fc, drafter.lm_head = (
        torch.nn.Linear(128, 64, bias=False),
        torch.nn.Linear(64, config.vocab_size, bias=False),
    )
    families.randomise(drafter, seed=1)

    def forward(tokens, states):
        inputs = torch.cat(
            [layer.input_layernorm(model.model.embed_tokens(tokens)), layer.hidden_norm(states)], dim=2
        )
        length = tokens.shape[1]
        angles, mask = (
            model.model.rotary_emb(states, torch.arange(length)[None]),
            torch.full((length, length), -torch.inf).triu(1),
        )
        x = states + layer.self_attn(inputs, angles, mask[None, None])[0]
        return x + layer.mlp(layer.post_attention_layernorm(x))

    expected = chain(
        lambda anchor: drafter.fc(torch.cat(states_of(model, anchor)[:2], dim=2)),
        forward,
        lambda x: drafter.lm_head(drafter.norm(x)),
    )
    raw = families.SIZES | families.FAMILIES["kimi"][2] | {"model_type": "kimi_k2", "num_hidden_layers": 1}
    raw |= {"architectures": ["Eagle3DeepseekV2ForCausalLM"], "eagle_aux_hidden_state_layer_ids": [0, 1]}
    families.save(tmp_path / "drafter", raw, drafter.state_dict())
    actual = our_logits(families.save_release("kimi", model, tmp_path / "target"), model=tmp_path / "drafter")
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_z_labs_dflash_takes_gemmas_embedding_scale_and_cap(tmp_path):
    model = families.build(
        "gemma4-moe",
        vocab_size=tiny.VOCAB,
        num_hidden_layers=8,
        layer_types=families.GEMMA["layer_types"] * 4,
    )
    model.save_pretrained(tmp_path / "target")

    def logits(name, **keys):
        return our_logits(
            tmp_path / "target", model=published.save("zlab", tmp_path / name, dflash_config=keys)
        )

    implied = logits("implied")
    np.testing.assert_array_equal(
        implied, logits("given", input_embedding_scale=8.0, final_logit_softcapping=3.0)
    )
    assert np.abs(implied - logits("raw", input_embedding_scale=1.0)).max() > 0.1


@exactness.ON_CPU_KERNELS
@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-small"])
def test_in_the_engine_the_text_is_plain_and_the_drafts_are_the_oracles(name, tmp_path, one_bucket):
    """Prefixes, preemption and company must not change the drafts, which the statistics would show."""
    if name == "qwen3.5":
        target, config = with_mtp(name, tmp_path)[0], {"method": "qwen3_next_mtp"}
    else:
        target, config = with_assistant(name, tmp_path, True)[0], {"model": tmp_path / "assistant"}
    llm = specjax.LLM(target, speculative_config=config | {"num_speculative_tokens": 3}, **SIZES)
    plain = [
        llm.generate(tiny.ids(prompt), params.model_copy(update={"max_speculative_tokens": 0}))[0]
        for prompt, params in exactness.JOBS
    ]
    llm.reset_prefix_cache()
    stats = exactness.check_every_way(llm, exactness.essence(plain))
    assert 0 < sum(s.num_accepted_tokens for s in stats) < sum(s.num_draft_tokens for s in stats)

    def drafts_after(anchor):
        params = specjax.SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)
        engine, request = llm._engine, llm._engine.prepare(TEXT[:anchor], params)
        engine.submit(request)
        engine.step()
        slot = engine.scheduler.running[request.samples[0]].index
        while not engine.runner.state.draft.counts[slot]:
            engine.step()
        tokens = engine.runner.state.draft.tokens[slot].tolist()
        while not request.finished:
            engine.step()
        return request.samples[0].tokens[: anchor + 1] + tokens, request.num_cached_tokens

    (cold, none), (warm, some) = drafts_after(40), drafts_after(40)
    assert (cold, none, some) == (warm, 0, 32)
    assert draft_logits(llm._loaded, cold, [40])[0][0].argmax(axis=1).tolist() == cold[41:]


def test_mtp_without_its_tensors_names_what_would_work(tmp_path, target):
    kimi, gemma = (
        families.save_release(name, families.build(name), tmp_path / name) for name in ("kimi", "gemma4-moe")
    )
    for model, says in (
        (kimi, "has no MTP tensors"),
        (target, "has no MTP tensors"),
        (gemma, "Gemma 4 has an assistant"),
    ):
        with pytest.raises(InputError, match=f'{says}.*"eagle3", "dflash" or "dspark".*"ngram"'):
            specjax.LLM(model, speculative_config={"method": "mtp"})


@pytest.mark.parametrize("name", ["qwen3.5-moe", "deepseek"])
def test_the_training_pass_matches_transformers(name, tmp_path):
    folder, expected = with_mtp(name, tmp_path)
    config = EngineConfig(
        model=folder, speculative_config={"method": "mtp"}, dtype="float32", kernels="reference"
    )
    target, drafter = load_model(config).models
    texts = Texts(
        np.array(TEXT),
        np.arange(len(TEXT)),
        states_of(families.build(name), len(TEXT))[-1][0].numpy(),
        np.array(ANCHORS),
    )
    guesses = jax.jit(lambda target, drafter, texts: drafter.unroll(target.tables, texts, NUM_DRAFTS))(
        target, drafter, texts
    )
    np.testing.assert_allclose(np.stack([guess.logits for guess in guesses], axis=1), expected, atol=1e-4)


def test_a_copy_that_dropped_its_layer_takes_the_originals(tmp_path):
    original, expected = with_mtp("qwen3.5", tmp_path / "original")
    bare = families.save_release("qwen3.5", families.build("qwen3.5"), tmp_path / "bare")
    np.testing.assert_allclose(our_logits(bare, method="mtp", model=original), expected, atol=1e-4)


def test_an_assistant_of_another_model_is_refused(tmp_path, target):
    gemma, _, assistant = with_assistant("gemma4-moe", tmp_path, True)
    folder = tmp_path / "assistant"
    with pytest.raises(InputError, match="for Gemma 4, which this target is not"):
        specjax.LLM(target, speculative_config={"model": folder})
    text = json.loads((folder / "config.json").read_text())["text_config"]
    with pytest.raises(InputError, match=r"\(2, 16, 8\), but this one has \(2, 16, 12\)"):
        specjax.LLM(
            gemma,
            speculative_config={
                "model": tiny.edited(folder, tmp_path / "other", text_config=text | {"sliding_window": 8})
            },
        )
    assistant.masked_embedding.token_ordering[0] += 1
    assistant.save_pretrained(folder)
    with pytest.raises(CheckpointError, match="each id once"):
        specjax.LLM(gemma, speculative_config={"model": folder})
