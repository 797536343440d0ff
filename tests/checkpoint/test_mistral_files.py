"""Mistral's repositories, which hold files in Mistral's own format beside or in place of the usual ones."""

import base64
import fnmatch
import importlib.util
import json
import shutil

import huggingface_hub
import pytest
import tiny
import tokenizers

import specjax
from specjax import CheckpointError, InputError
from specjax.checkpoint import Checkpoint, Tokenizer
from specjax.config import EngineConfig
from specjax.engine import load_model

SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "<pad>"]
WORDS = [*(bytes([byte]) for byte in range(256)), b"ab", b"12"]
CHAT = [{"role": "user", "content": "ab"}]


@pytest.fixture
def tekken(tmp_path):
    """A folder with only a tekken.json, whose pattern keeps digits apart."""
    content = {
        "config": {"pattern": r"\p{N}|\P{N}+", "default_vocab_size": 266, "default_num_special_tokens": 8},
        "vocab": [
            {"rank": i, "token_bytes": base64.b64encode(word).decode()} for i, word in enumerate(WORDS)
        ],
        "special_tokens": [{"rank": i, "token_str": text} for i, text in enumerate(SPECIALS)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(content))
    return tmp_path


def load(folder):
    return Tokenizer.load(Checkpoint.open(str(folder)))


def test_the_consolidated_copy_is_neither_downloaded_nor_read(tmp_path, monkeypatch):
    hub, cache = tiny.save_model(tmp_path / "hub", "mistral", shard_size="200KB"), tmp_path / "cache"
    for name in ("consolidated.safetensors", "params.json"):
        (hub / name).write_text("{}")

    def download(name, allow_patterns, **_):
        cache.mkdir(exist_ok=True)
        for path in hub.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return cache

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for model in ("org/name", hub):
        load_model(EngineConfig(model=model))
    assert {path.name for path in hub.iterdir()} - {path.name for path in cache.iterdir()} == {
        "consolidated.safetensors"
    }


def test_mistrals_format_alone_is_refused(tekken):
    (tekken / "params.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"has params\.json and no config\.json"):
        specjax.LLM(tekken)


def test_the_settings_for_mistrals_format_are_ignored(target, caplog):
    settings = dict.fromkeys(["tokenizer_mode", "config_format", "load_format"], "mistral")
    assert EngineConfig.of(model=target, **settings).load_format == "auto"
    assert all(any(name in line and "no effect" in line for line in caplog.messages) for name in settings)


def test_tekken_alone_gives_a_tokenizer_with_both_ends(tekken):
    tokenizer = load(tekken)
    assert tokenizer.encode("[INST]ab12") == [1, 3, 8 + 256, 8 + ord("1"), 8 + ord("2")]
    assert tokenizer.eos_token_id == 2
    assert tokenizer.decode(tokenizer.encode("Grüße</s>"), skip_special_tokens=True) == "Grüße"
    with pytest.raises(InputError, match="Install mistral-common"):
        tokenizer.render_chat(CHAT, {})
    (tekken / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}")
    assert load(tekken).render_chat(CHAT, {}) == "<s>[INST]ab"


def test_tokenizer_json_splits_words_as_tekken_does_if_that_is_beside_it(tekken):
    """transformers corrects only a tokenizer of over 100,000 tokens that its version 4 saved."""
    vocab = {word: i for i, word in enumerate(["1", "2", "12", *map("w{}".format, range(100_000))])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("1", "2")]))
    steps = tokenizers.pre_tokenizers
    inner.pre_tokenizer = steps.Sequence([steps.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")])
    inner.save(str(tekken / "tokenizer.json"))
    (tekken / "config.json").write_text(
        json.dumps({"model_type": "mistral", "transformers_version": "4.43.0"})
    )
    assert load(tekken).encode("12") == [0, 1]
    (tekken / "tekken.json").unlink()  # A fine-tune without that file was trained with its tokenizer.json.
    assert load(tekken).encode("12") == [2]


def test_the_template_may_be_in_the_processors_file(tmp_path):
    (tiny.save_tokenizer(tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    assert load(tmp_path).render_chat(CHAT, {}) == "<turn>user:ab<turn>assistant:"


def test_a_file_that_needs_a_missing_package_names_it(tekken, monkeypatch):
    content, find = json.loads((tekken / "tekken.json").read_text()), importlib.util.find_spec
    (tekken / "tekken.json").write_text(json.dumps({"config": content["config"]}))
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "mistral_common" else find(name)
    )
    with pytest.raises(CheckpointError, match="pip install mistral_common"):
        load(tekken)
