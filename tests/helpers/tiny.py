"""Tiny random checkpoints, written by transformers, which is also their oracle."""

import itertools
import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers

SPECIALS = ["<pad>", "<s>", "</s>", "<turn>"]
VOCAB = 256 + len(SPECIALS)
EOS = 2
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>{{ speaker | default('assistant') }}:{% endif %}"
)


def save_model(folder, family="llama", seed=0, noise=0.0, shard_size="1GB", **overrides):
    """Every tensor is random, norms too. With `noise`, a near copy that drafts well but not perfectly."""
    sizes = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 128,
    }
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": EOS}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | ids | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    base, extra = np.random.default_rng(seed), np.random.default_rng(seed + 1000)
    for name, parameter in model.named_parameters():
        values = base.normal(size=parameter.shape) + noise * extra.normal(size=parameter.shape)
        if parameter.ndim == 1:
            values = 0.2 * values + ("norm" in name)
        else:
            values *= (2 if "lm_head" in name else 1) / parameter.shape[1] ** 0.5
        parameter.data = torch.tensor(values, dtype=torch.float32)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def save_tokenizer(folder):
    """A token for each byte, so that most characters span several tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(SPECIALS + alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(SPECIALS)
    wrapper = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="</s>", chat_template=TEMPLATE
    )
    wrapper.save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"})
    )
    return folder


def oracle(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.requires_grad_(False)


def logits_of(model, tokens):
    return model(torch.tensor([tokens])).logits[0].numpy()


def edited(source, folder, file="config.json", drop=(), **changes):
    """A copy of a checkpoint with one JSON file changed."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    content = json.loads((folder / file).read_text()) | changes
    (folder / file).write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))
    return folder


def random_tokens(length, seed=0):
    return np.random.default_rng([seed, length]).integers(len(SPECIALS), VOCAB, length).tolist()


def ids(tokens):
    return {"prompt_token_ids": list(tokens)}


def complete(llm, tokens, params):
    return llm.generate(ids(tokens), params)[0].outputs[0]


def assert_all_returned(llm):
    engine = llm._engine
    engine.step()  # Aborts take effect here.
    assert not engine.busy
    assert [pool.free for pool in engine.scheduler.pools] == [pool.pages for pool in engine.layout.pools]


def crossed(*axes, quick):
    """Every combination, for `parametrize`. Those that are not among the `quick` ones are marked slow."""
    return [
        pytest.param(*case, marks=[pytest.mark.slow] * (case not in quick))
        for case in itertools.product(*axes)
    ]
