"""Streamed text: whole characters that join to the tokenizer's own decoding."""

import random

import pytest
import scripted
import tiny
import tokenizers
import transformers

from specjax import SamplingParams
from specjax.checkpoint import Checkpoint, Tokenizer
from specjax.engine.requests.detokenizer import Detokenizer

TEXT = "naïve 猫と犬 👩‍🚀 done"


@pytest.fixture(scope="module")
def tokenizer(target):
    return Tokenizer.load(Checkpoint.open(str(target)))


def stream(tokenizer, tokens, rng, prompt=(5,), **settings):
    text, pieces = Detokenizer(tokenizer, SamplingParams(**settings), list(prompt)), []
    for token in tokens:
        if text.add(token, drafted=False, may_stop=True):
            break
        if rng.random() < 0.6:
            pieces.append(text.release(final=False)[0])
    return [*pieces, text.release(final=True)[0]]


@pytest.mark.parametrize("seed", range(10))
def test_characters_are_never_split(tokenizer, seed):
    rng, tokens = random.Random(seed), tokenizer.encode(TEXT)
    assert "".join(stream(tokenizer, tokens, rng)) == TEXT
    assert "".join(stream(tokenizer, tokens, rng, stop=["犬 👩", "と猫"])) == "naïve 猫と"


@pytest.mark.parametrize("skip", [True, False])
def test_any_tokens_join_to_their_decoding(tokenizer, skip):
    rng = random.Random(0)
    for _ in range(200):
        tokens = rng.choices([*range(tiny.VOCAB), *[3] * 20], k=rng.randrange(30))
        assert "".join(stream(tokenizer, tokens, rng, skip_special_tokens=skip)) == tokenizer.decode(
            tokens, skip
        )


def test_a_sentencepiece_word_keeps_its_leading_space():
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "▁one": 1, "▁two": 2, "s": 3}, "<s>"))
    inner.decoder = tokenizers.decoders.Metaspace()
    inner.add_special_tokens(["<s>"])
    tokenizer = Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=inner))
    assert "".join(stream(tokenizer, [2, 0, 1, 3, 2], random.Random(0), prompt=[1])) == " two ones two"


def test_only_the_start_of_a_stop_string_is_held_back(tokenizer):
    text, released = Detokenizer(tokenizer, SamplingParams(stop="END"), [5]), []
    for token in tokenizer.encode("aENEb"):
        text.add(token, drafted=False, may_stop=True)
        released.append(text.release(final=False)[0])
    assert released == ["a", "", "", "EN", "Eb"]


def test_draft_spans_mark_the_accepted_drafts(llms):
    params = SamplingParams(seed=0, max_tokens=10, logit_bias=dict.fromkeys(range(4, 98), 50))
    plain, llm = tiny.complete(llms(), [9], params), llms("scripted")
    scripted.follow(llm, [9, *plain.token_ids], 2)
    deltas = list(llm.stream(tiny.ids([9]), params))
    assert [delta.draft_spans for delta in deltas] == [[], *[[(0, 2)]] * 3]


def test_bytes_that_never_make_a_character_cost_bounded_work(tokenizer, monkeypatch):
    stray, sizes, decode = tokenizer.encode("猫")[1], [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, *args: sizes.append(len(ids)) or decode(ids, *args))
    tokens = [stray] * 1000 + tokenizer.encode("ok")
    assert "".join(stream(tokenizer, tokens, random.Random(0))) == decode(tokens)
    assert max(sizes) <= 130
