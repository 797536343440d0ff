"""Finding out what a drafter's checkpoint is, and refusing one that does not fit."""

import json
import math
import os
import pickle
import zipfile

import families
import jax
import numpy as np
import published
import pytest
import tiny
import torch
from published import ANCHORS, DRAFT_IDS, TEXT

import specjax
from specjax import CheckpointError, InputError, SamplingParams
from specjax.bench.drafts import draft_logits
from specjax.checkpoint.pickled import list_pickled

GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
USUAL_EAGLE = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}


def load(target, drafter, **spec):
    return specjax.LLM(target, speculative_config={"model": drafter, **spec}, dtype="float32", max_num_seqs=4)


@pytest.mark.parametrize(
    ("case", "changes", "method", "num_drafts", "anchor_first"),
    [
        ("speculators-eagle3", {}, "Eagle3", 4, False),
        ("specforge-eagle3", {}, "Eagle3", 3, False),
        ("specforge-eagle3", {"architectures": ["LlamaForCausalLM"]}, "Eagle3", 3, False),
        ("zlab", {}, "DFlash", 4, False),
        ("zlab", {"block_size": None, "dflash_config": {"block_size": 9}}, "DFlash", 8, False),
        ("deepspec-dflash", {}, "DFlash", 4, True),
        ("specforge-dspark", {}, "DSpark", 4, True),
        ("deepspec-dspark-vanilla", {"dspark_bonus_anchor": True}, "DSpark", 3, False),
        ("deepspec-dspark-vanilla", {"dspark_bonus_anchor": False}, "DSpark", 4, True),
        ("speculators-dspark", {"sample_from_anchor": None}, "DSpark", 4, True),
        ("speculators-dspark", {"sample_from_anchor": None, "block_size": 5}, "DSpark", 4, False),
    ],
)
def test_the_method_and_n_come_from_the_config(
    deep, tmp_path, case, changes, method, num_drafts, anchor_first
):
    loaded = load(deep, published.save(case, tmp_path, **changes))._loaded
    drafter = loaded.models.drafter
    is_anchor_first = getattr(drafter.config, "sample_from_anchor", False)
    assert (type(drafter).__name__, loaded.layout.default_drafts, is_anchor_first) == (
        method,
        num_drafts,
        anchor_first,
    )


def config_of(folder, raw):
    (folder / "config.json").write_text(json.dumps(raw))
    return published.read_config(folder)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("specforge-eagle3", {"eagle_config": {"layer_ids": [1, 3, 6]}}),
        ("specforge-eagle3", {"eagle_config": USUAL_EAGLE | {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}}),
        ("zlab", {"dflash_config": {"target_layer_ids": None, "layer_ids": [1, 3, 6]}}),
        ("zlab", {"dflash_config": {"target_layer_ids": [0, 2, 5]}, "is_neox_style": True}),
        ("deepspec-dspark-vanilla", {"target_layer_ids": None, "dspark_target_layer_ids": [0, 2, 5]}),
    ],
)
def test_each_spelling_of_the_taps_is_read(deep, tmp_path, case, changes):
    assert load(deep, published.save(case, tmp_path, **changes))._loaded.models.drafter.taps == (1, 3, 6)


@pytest.mark.parametrize("ids", [[1, 29, 57], [2, 30, 58]], ids=["as trained", "as exported"])
def test_kimis_eagle3_reads_the_same_layers_before_and_after_its_export(tmp_path, ids):
    raw = families.SIZES | families.LATENT | {"model_type": "kimi_k2", "num_hidden_layers": 1}
    raw |= {"architectures": ["Eagle3DeepseekV2ForCausalLM"]}
    raw |= {"eagle_config": USUAL_EAGLE | {"eagle_aux_hidden_state_layer_ids": ids}}
    assert config_of(tmp_path, raw).taps == (2, 30, 58)


YARN = {"rope_type": "yarn", "factor": 64, "mscale": 1, "mscale_all_dim": 1}


@pytest.mark.parametrize(
    ("changes", "scale"),
    [
        ({}, (1 + 0.1 * math.log(64)) ** 2),
        ({"rope_scaling": YARN | {"attention_factor": 1.5}}, 2.25),
        ({"hidden_size": 4096}, 1),
    ],
)
def test_only_z_labs_kimi_drafter_gets_the_yarn_scale_that_its_keys_cancel(tmp_path, changes, scale):
    raw = published.cases()["zlab"]["config"] | {"hidden_size": 7168, "vocab_size": 163840}
    raw |= {"rope_parameters": None, "rope_theta": 5e4, "rope_scaling": YARN, "num_target_layers": 61}
    raw["dflash_config"]["target_layer_ids"] = [1, 12, 24, 35, 47, 58]
    assert config_of(tmp_path, raw | changes).body.rope.score_factor == pytest.approx(scale)


def test_a_speculators_checkpoint_brings_its_target(deep, tmp_path):
    folder = published.save(
        "speculators-dflash", tmp_path, speculators_config={"verifier": {"name_or_path": str(deep)}}
    )
    done = tiny.complete(specjax.LLM(folder, speculative_config={"num_speculative_tokens": 2}), TEXT, GREEDY)
    assert done.token_ids == tiny.complete(specjax.LLM(deep), TEXT, GREEDY).token_ids
    assert len(done.stats.per_position_acceptance_rate) == 2 < done.stats.num_drafts
    with pytest.raises(InputError, match="is itself a drafter"):
        load(folder, deep)
    with pytest.raises(InputError, match="does not name its target"):
        specjax.LLM(published.save("zlab", tmp_path / "zlab"))


@pytest.mark.parametrize(
    ("case", "changes", "error", "message"),
    [
        ("zlab", {"hidden_size": 128}, InputError, "hidden_size 128, but this one has 64"),
        ("zlab", {"vocab_size": 300}, InputError, "vocab_size 300, but this one has 260"),
        ("zlab", {"num_target_layers": 36}, InputError, "num_hidden_layers 36, but this one has 8"),
        ("speculators-eagle3", {"target_hidden_size": 96}, InputError, "hidden_size 96"),
        ("speculators-dflash", {"aux_hidden_state_layer_ids": [2, 9]}, InputError, r"layers \[2, 9\].*has 8"),
        ("speculators-dflash", {"aux_hidden_state_layer_ids": None}, CheckpointError, "which target layers"),
        ("speculators-dflash", {"mask_token_id": None}, CheckpointError, "mask_token_id is None"),
        ("speculators-dflash", {"speculators_model_type": "peagle"}, CheckpointError, "peagle"),
        ("speculators-dspark", {"markov_head_type": "lstm"}, CheckpointError, "markov_head_type='lstm'"),
        (
            "speculators-eagle3",
            {"transformer_layer_config": {"kv_lora_rank": 8}},
            CheckpointError,
            "kv_lora_rank",
        ),
        ("speculators-eagle3", {"specjax_format_version": 2}, CheckpointError, "Upgrade specjax"),
        (
            "speculators-eagle3",
            {"transformer_layer_config": "llama"},
            CheckpointError,
            "vocab_size is missing",
        ),
        ("zlab", {"architectures": ["DFlash2DraftModel"]}, CheckpointError, "conv_kernel_size is missing"),
        ("zlab", {"dflash_config": {"projector_type": "domino"}}, CheckpointError, "domino"),
        ("zlab", {"dflash_config": {"attention_sink_bias": True}}, CheckpointError, "attention_sink_bias"),
        ("zlab", {"dflash_config": {"target_layer_ids": "1,2"}}, CheckpointError, "malformed"),
        ("zlab", {"partial_rotary_factor": 0.5}, CheckpointError, "partial_rotary_factor"),
        ("zlab", {"layer_types": ["linear_attention"] * 2}, CheckpointError, "linear_attention"),
        ("deepspec-dflash", {"model_type": "gemma4_text"}, CheckpointError, "gemma4_text"),
        ("deepspec-eagle3", {"num_hidden_layers": 2}, CheckpointError, "more than one layer"),
        ("zlab", {"is_neox_style": False}, CheckpointError, "is_neox_style=False"),
        ("zlab", {"dflash_config": {"is_neox_style": False}}, CheckpointError, "is_neox_style=False"),
        (
            "speculators-dflash",
            {"transformer_layer_config": {"is_neox_style": False}},
            CheckpointError,
            "is_neox_style=False",
        ),
        ("zlab", {"add_swa_attention_sink_bias": True}, CheckpointError, "add_swa_attention_sink_bias"),
        ("zlab", {"hidden_act": "gelu"}, CheckpointError, "hidden_act='gelu'"),
        *[
            ("specforge-eagle3", {"eagle_config": {key: not usual}}, CheckpointError, f"{key}={not usual}")
            for key, usual in USUAL_EAGLE.items()
            if key != "use_aux_hidden_state"
        ],
        ("zlab", {"use_aux_hidden_state": False}, CheckpointError, "use_aux_hidden_state=False"),
    ],
)
def test_a_misfit_is_refused_from_its_config_alone(deep, tmp_path, case, changes, error, message):
    (published.save(case, tmp_path, **changes) / "model.safetensors").unlink()
    with pytest.raises(error, match=message):
        load(deep, tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers.0.self_attn.sinks": np.ones(4, np.float32)}, "does not use: layers.0.self_attn.sinks"),
        ({"input_norm.weight": np.ones(192, np.float32)}, "does not use: input_norm.weight"),
        ({"fc.weight": None}, "lacks tensors.*fc.weight"),
        ({"d2t": None}, "no d2t"),
        ({"d2t": DRAFT_IDS}, "offsets to distinct ids"),
    ],
)
def test_wrong_tensors_are_refused_before_any_weight_loads(deep, tmp_path, monkeypatch, changes, message):
    tensors = {
        k: v for k, v in (published.tensors_of("speculators-eagle3") | changes).items() if v is not None
    }
    monkeypatch.setattr(jax, "device_put", None)
    with pytest.raises(CheckpointError, match=message):
        load(deep, published.save("speculators-eagle3", tmp_path, tensors))


def test_a_method_that_is_not_the_checkpoints_is_refused(deep, tmp_path):
    published.save("zlab", tmp_path)
    for method in ("eagle3", "draft_model"):
        with pytest.raises(InputError, match=f"for dflash, not {method}"):
            load(deep, tmp_path, method=method)
    with pytest.raises(InputError, match="ordinary language model"):
        load(deep, deep, method="dspark")
    with pytest.raises(InputError, match='needs a "model"'):
        load(deep, None, method="eagle3")
    with pytest.raises(InputError, match="dspark_draft_topk is for dspark"):
        load(deep, tmp_path, dspark_draft_topk=4)
    assert (
        load(
            deep, published.save("deepspec-dflash", tmp_path), method="dspark"
        )._loaded.layout.max_drafter_drafts
        == 4
    )


def test_an_n_beyond_the_trained_block_gets_a_warning(deep, tmp_path, caplog):
    load(deep, published.save("zlab", tmp_path), num_speculative_tokens=4)
    assert not caplog.messages
    load(deep, tmp_path, num_speculative_tokens=5)
    assert "trained to draft 4 tokens" in caplog.text


def test_a_drafter_that_is_never_right_is_reported_once(deep, tmp_path, llms, caplog):
    prompts = [tiny.ids(tiny.random_tokens(length)) for length in range(5, 13)]
    llms("near", num_drafts=2).generate(prompts, GREEDY)
    assert not caplog.messages
    load(deep, published.save("zlab", tmp_path), num_speculative_tokens=4).generate(prompts, GREEDY)
    [message] = caplog.messages
    assert "chat template" in message


def test_past_its_max_model_len_a_request_goes_on_without_drafts(deep, tmp_path):
    plain = tiny.complete(specjax.LLM(deep, dtype="float32"), TEXT[:20], GREEDY)
    for case in ("zlab", "speculators-eagle3"):
        llm = load(deep, published.save(case, tmp_path / case), max_model_len=32, num_speculative_tokens=4)
        done = tiny.complete(llm, TEXT[:20], GREEDY)
        assert done.token_ids == plain.token_ids
        assert 5 < done.stats.num_drafts <= 11
        assert tiny.complete(llm, TEXT, GREEDY).stats.num_drafts == 0


def test_tables_that_are_the_targets_exist_once(deep, tmp_path):
    def tables(case, tensors):
        llm = load(deep, published.save(case, tmp_path, tensors))
        drafter = llm._loaded.models.drafter
        return (drafter.embed_tokens, drafter.lm_head), draft_logits(llm._loaded, TEXT, ANCHORS)[0]

    target, case = tiny.oracle(deep), "deepspec-dflash"
    head, own = target.lm_head.weight.numpy(), published.tensors_of(case)
    copies = {"embed_tokens.weight": target.model.embed_tokens.weight.numpy(), "lm_head.weight": head}
    assert None not in tables(case, own)[0]
    assert tables(case, own | copies)[0] == (None, None)

    case = "speculators-dflash"
    own = published.tensors_of(case) | {"lm_head.weight": head[DRAFT_IDS]}
    expected = tables(case, own)[1]
    del own["lm_head.weight"]
    np.testing.assert_array_equal(tables(case, own)[1], expected)


def test_a_pytorch_model_bin_is_read(deep, tmp_path):
    folder = published.save("specforge-eagle3", tmp_path, architectures=["LlamaForCausalLM"])
    (folder / "model.safetensors").unlink()
    torch.save(
        {k: torch.tensor(v) for k, v in published.tensors_of("specforge-eagle3").items()},
        folder / "pytorch_model.bin",
    )
    logits, _ = draft_logits(load(deep, folder, num_speculative_tokens=4)._loaded, TEXT, ANCHORS)
    np.testing.assert_allclose(logits[..., DRAFT_IDS], published.recorded("specforge-eagle3"), atol=1e-4)


def test_pickled_views_and_dtypes_are_read_as_torch_reads_them(tmp_path):
    base, state = torch.arange(24.0).reshape(4, 6), torch.nn.Linear(3, 2).state_dict()
    state |= {
        "view": base.T[1:, 2:],
        "half": base.half(),
        "brain": base.bfloat16(),
        "flag": base > 3,
        "parameter": torch.nn.Parameter(base),
    }
    torch.save(state, tmp_path / "a.bin")
    found = list_pickled(tmp_path / "a.bin")
    assert list(found) == list(state)
    for name, info in found.items():
        np.testing.assert_array_equal(info.read().astype(np.float32), state[name].detach().float())


def test_a_pickle_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"fc.weight": Payload()}, tmp_path / "zipped.bin")
    (tmp_path / "bare.bin").write_bytes(pickle.dumps(Payload()))
    with zipfile.ZipFile(tmp_path / "cut.bin", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps({"a": 1}, 2)[:-3])
    for name in ("zipped.bin", "bare.bin", "cut.bin"):
        with pytest.raises(CheckpointError, match=r"as plain tensors.*convert it"):
            list_pickled(tmp_path / name)
    assert not (tmp_path / "ran").exists()
