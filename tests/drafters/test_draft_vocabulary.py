"""A draft model with another number of padding rows than its target, or with another tokenizer."""

import json

import jax
import numpy as np
import padding_rows
import pytest
import tiny
from padding_rows import FEW, MANY

from specjax import InputError
from specjax.config import EngineConfig
from specjax.engine import load_model, model_spec


@pytest.mark.usefixtures("one_bucket")
@pytest.mark.parametrize(
    ("target_rows", "method"), [(FEW, "coupled"), (MANY, "greedy"), (MANY, "probabilistic")]
)
def test_it_drafts_every_token_that_both_models_have(tmp_path, target_rows, method):
    padding_rows.check_drafts(tmp_path, target_rows, method)


def test_a_tied_and_quantised_table_is_cut_or_padded(run, tmp_path):
    folders = {}
    for rows in (FEW, MANY):
        folders[rows], source = (
            tmp_path / f"int8-{rows}",
            padding_rows.save(tmp_path, rows, tie_word_embeddings=True),
        )
        run("convert", source, folders[rows], "--quantize", "int8")
    for rows, other in ((FEW, MANY), (MANY, FEW)):
        models = load_model(EngineConfig(model=folders[rows], spec_model=str(folders[other]))).models
        tokens = np.arange(rows, dtype=np.int32)
        ours, theirs = (
            jax.jit(model.embed_tokens.embed)(tokens, np.int32(rows))
            for model in (models.drafter.model, models.target)
        )
        assert models.drafter.model.embed_tokens.weight.get_value().format == "int8"
        np.testing.assert_array_equal(ours, theirs)


def swap_two_tokens(content):
    vocab = content["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]


def add_a_word(content):
    content["model"]["vocab"]["ab"] = tiny.VOCAB


def rename_and_add_special_tokens(content):
    content["model"]["vocab"]["<user>"] = content["model"]["vocab"].pop("<turn>")
    content["added_tokens"][-1]["content"] = "<user>"
    content["added_tokens"].append({"id": tiny.VOCAB, "content": "<think>"})


@pytest.mark.parametrize(
    ("rows", "change", "message"),
    [
        (FEW, swap_two_tokens, r"another tokenizer than the target: token \d+ is 'b', but 'a' in the target"),
        (FEW, add_a_word, "token 260 is 'ab', but unused in the target"),
        (FEW, rename_and_add_special_tokens, None),
        (4096, rename_and_add_special_tokens, None),
        (FEW, None, None),
        (4096, None, "vocab_size 4096, but the target has 260, and they differ by more than padding"),
        (256, None, "vocab_size 256, but the target has 260"),
    ],
)
def test_the_tokenizers_decide_or_else_the_sizes(target, tmp_path, rows, change, message):
    """Without a `change`, the drafter has no tokenizer. It never has weights, as none may be needed."""
    file = tiny.edited(target, tmp_path, vocab_size=rows) / "tokenizer.json"
    content = json.loads(file.read_text())
    file.unlink()
    (tmp_path / "model.safetensors").unlink()
    if change:
        change(content)
        file.write_text(json.dumps(content))
    config = EngineConfig(model=target, spec_model=str(tmp_path))
    if message is None:
        assert model_spec(config).drafter_spec.drafter.model.tables.head.size == tiny.VOCAB
    else:
        with pytest.raises(InputError, match=message):
            model_spec(config)


def test_another_tokenizer_of_the_same_size_still_loads_with_a_warning(target, tmp_path, caplog):
    file = tiny.edited(target, tmp_path) / "tokenizer.json"
    swap_two_tokens(content := json.loads(file.read_text()))
    file.unlink()
    file.write_text(json.dumps(content))
    assert model_spec(EngineConfig(model=target, spec_model=str(tmp_path))).drafter_spec
    assert "another tokenizer than the target" in caplog.text
