"""The settings that change what a checkpoint says: its config, its tokenizer and its defaults."""

import json
import shutil

import families
import numpy as np
import pytest
import tiny
import transformers

import specjax
from specjax import CheckpointError, InputError, SamplingParams
from specjax.bench.forward import forward
from specjax.checkpoint import Checkpoint
from specjax.config import EngineConfig
from specjax.drafters.formats.reading import SHAPES_ONLY
from specjax.engine import load_model
from specjax.models import build_model

TEXT = tiny.random_tokens(70)
HI = [{"role": "user", "content": "Hi"}]
SCALING = {"factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", **SCALING}
LINEAR = {"rope_type": "linear", "factor": 2.0}
NEWER = {"rope_parameters": LINEAR | {"rope_theta": 500.0}}
OLDER = {"drop": ["rope_parameters"], "rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}}


def load(folder, **settings):
    return load_model(EngineConfig(model=folder, dtype="float32", **settings))


def with_yarn(config):
    config.rope_parameters = config.rope_parameters | YARN
    return config


@pytest.mark.parametrize("spelling", [NEWER, OLDER], ids=["newer", "older"])
@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_parameters": YARN}, YARN),
        ({"rope_scaling": {"type": "yarn", **SCALING}}, YARN),
        ({"text_config": {"rope_scaling": {"type": "yarn", **SCALING}}}, YARN),
        (with_yarn, YARN),
        ({"rope_theta": 50.0}, LINEAR | {"rope_theta": 50.0}),
        ({"rope_scaling": None}, {"rope_type": "default"}),
    ],
)
def test_rope_overrides_match_transformers(target, tmp_path, spelling, overrides, rope):
    folder = tiny.edited(target, tmp_path, **spelling)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        target, rope_parameters={"rope_theta": 500.0} | rope
    ).requires_grad_(False)
    [logits] = forward(load(folder, hf_overrides=overrides), TEXT, ())
    np.testing.assert_allclose(logits, tiny.logits_of(oracle, TEXT), atol=1e-4)
    assert not np.allclose(logits, tiny.logits_of(tiny.oracle(folder), TEXT), atol=0.01)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "kimi", "minimax", "gemma4-moe"])
def test_text_config_is_merged_at_every_depth(name, tmp_path, caplog):
    """The configs are in the spelling of their releases, and the oracle's is transformers' own."""
    model = families.build(name)
    folder, rope = families.save_release(name, model, tmp_path), model.config.rope_parameters
    changes = YARN | {"factor": 8.0}
    if "gemma" in name:  # It has RoPE settings for each kind of layer.
        config = json.loads((folder / "config.json").read_text())
        config["text_config"]["rope_parameters"] = rope
        (folder / "config.json").write_text(json.dumps(config))
        changes = {"sliding_attention": {"rope_theta": 50.0}}
        rope = rope | {"sliding_attention": rope["sliding_attention"] | {"rope_theta": 50.0}}
    else:
        rope = rope | changes
    text = {"rope_parameters": changes, "rms_norm_eps": 1e-6}
    [logits] = forward(load(folder, hf_overrides={"text_config": text}), TEXT, ())
    oracle = families.build(name, rope_parameters=rope, rms_norm_eps=1e-6)
    np.testing.assert_allclose(logits, tiny.logits_of(oracle, TEXT), atol=1e-4)
    assert not np.allclose(logits, tiny.logits_of(model, TEXT), atol=0.01)

    def longer(config):
        config.text_config.max_position_embeddings = 999

    files = Checkpoint.open(str(folder))
    assert build_model(files.with_overrides(longer), SHAPES_ONLY).config.context_length == 999
    files.with_overrides({"max_position_embeddings": 999})
    assert "max_position_embeddings in hf_overrides has no effect on this model" in caplog.text


def test_a_function_edits_a_family_that_transformers_lacks(tmp_path):
    text = json.loads(
        (families.save_release("kimi", families.build("kimi"), tmp_path) / "config.json").read_text()
    )
    (tmp_path / "config.json").write_text(json.dumps(text["text_config"]))
    rope = build_model(Checkpoint.open(str(tmp_path)).with_overrides(with_yarn), SHAPES_ONLY).config.rope
    assert (rope.original_max_position_embeddings, rope.rope_theta, rope.mscale) == (64, 1e3, 1)


def test_overrides_extend_a_converted_model_with_a_drafter(run, target, near, tmp_path):
    run("convert", target, tmp_path / "converted")
    settings = {"dtype": "float32", "max_model_len": 256, "hf_overrides": {"rope_parameters": YARN}}
    llm = specjax.LLM(tmp_path / "converted", **settings, spec_model=near, spec_tokens=2)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        target, rope_parameters=YARN | {"rope_theta": 1e4}
    ).requires_grad_(False)
    prompt = tiny.random_tokens(120)
    done = tiny.complete(llm, prompt, SamplingParams(temperature=0, max_tokens=20, ignore_eos=True))
    assert done.token_ids == tiny.logits_of(oracle, prompt + done.token_ids)[119:-1].argmax(-1).tolist()
    report = json.loads(
        run("inspect", target, "--hf-overrides", '{"max_position_embeddings": 999}', "--json").out
    )
    assert report["max_model_len"] == 999


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"rope_theta": 5}, {"rope_theta": 5, "rope_parameters": YARN}),
        ({"transformer_layer_config": {}}, {"transformer_layer_config": {"rope_parameters": YARN}}),
        ({"text_config": {}}, {"rope_parameters": YARN, "text_config": {"rope_theta": 7}}),
    ],
)
def test_a_drafter_takes_only_the_overrides_of_rope(target, tmp_path, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    text = {"rope_theta": 7, "hidden_size": 8}
    overrides = {"rope_parameters": YARN, "max_position_embeddings": 999, "text_config": text}
    files = Checkpoint.open(str(target)).with_overrides(overrides)
    assert Checkpoint.open(str(tmp_path)).with_rope_of(files).config == expected


def test_overrides_that_are_not_valid(target):
    for overrides in ("yarn", {"text_config": 5}):
        with pytest.raises(InputError, match="hf_overrides"):
            load(target, hf_overrides=overrides)


def test_a_tokenizer_from_another_folder_or_revision(target, near, tmp_path, monkeypatch):
    other = tiny.edited(target, tmp_path / "other", "tokenizer_config.json", eos_token="<turn>")
    (other / "chat_template.jinja").write_text("<s>{{ messages[0].content }}!")
    for name in ("config.json", "model.safetensors"):
        (other / name).unlink()
    theirs = transformers.AutoTokenizer.from_pretrained(other)
    asked = []

    def download(name, revision, allow_patterns, **_):
        asked.append((name, revision, "*.json" in allow_patterns))
        return other

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    for model, settings in (
        (near, {"tokenizer": other}),
        (target, {"tokenizer": "a/b", "tokenizer_revision": "v2"}),
    ):
        loaded = load(model, **settings)
        text = loaded.tokenizer.render_chat(HI, {})
        assert loaded.tokenizer.encode(text, False) == theirs.apply_chat_template(HI, return_dict=False)
        assert loaded.eos_token_ids == {tiny.EOS, theirs.eos_token_id} and theirs.eos_token_id != tiny.EOS
    assert asked == [("a/b", "v2", True)]
    assert load(target, skip_tokenizer_init=True).tokenizer is None
    with pytest.raises(CheckpointError, match="has no tokenizer"):
        load(target, tokenizer=near)


def test_the_defaults_for_requests_apply_offline(target, tmp_path):
    folder = tiny.edited(target, tmp_path / "model", "generation_config.json", top_k=40, temperature=0.5)
    shutil.copytree(folder, tmp_path / "other")
    (tmp_path / "other" / "generation_config.json").write_text('{"top_p": 0.7, "temperature": 2}')
    for source, expected in (("auto", {"top_k": 40}), ("vllm", {}), (tmp_path / "other", {"top_p": 0.7})):
        overrides = {"temperature": 0.25, "max_new_tokens": 3}
        llm = specjax.LLM(folder, generation_config=source, override_generation_config=overrides)
        assert llm.get_default_sampling_params() == SamplingParams(temperature=0.25, max_tokens=3, **expected)
    (tmp_path / "chat.jinja").write_text("Say {{ messages[0].content }}")
    tokenizer = load(target, chat_template=tmp_path / "chat.jinja").tokenizer
    assert tokenizer.render_chat(HI, {}) == "Say Hi"
    for settings in ({"generation_config": tmp_path}, {"override_generation_config": {"top_p": 3}}):
        with pytest.raises(InputError, match=next(iter(settings))):
            specjax.LLM(target, **settings)


def test_default_template_variables_and_max_logprobs_apply_offline(target):
    llm = specjax.LLM(target, default_chat_template_kwargs={"speaker": "bot"}, max_logprobs=2)
    params = SamplingParams(max_tokens=1, logprobs=2)
    assert llm.chat(HI, params)[0].prompt.endswith("<turn>bot:")
    assert llm.chat(HI, params, chat_template_kwargs={"speaker": "me"})[0].prompt.endswith("<turn>me:")
    with pytest.raises(InputError, match="logprobs may be at most 2"):
        llm.chat(HI, SamplingParams(logprobs=3))


def test_a_draft_model_follows_the_targets_rope(target):
    settings = {"hf_overrides": {"rope_theta": 50.0}, "spec_model": target, "spec_tokens": 2}
    params = SamplingParams(temperature=0, max_tokens=31, ignore_eos=True)
    stats = tiny.complete(specjax.LLM(target, dtype="float32", **settings), TEXT, params).stats
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 0
