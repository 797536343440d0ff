"""Kimi's tokenizer, against tiktoken and without the checkpoint's code."""

import base64
import json

import tiktoken
from tiktoken._educational import bpe_train

from specjax.checkpoint import Checkpoint, Tokenizer
from specjax.checkpoint.tiktoken import WORDS

TEXT = "Hello hello world's WORLD! 你好世界hello你好 12345 naïve\n\n  HelloWorld(x)  \n" * 3


def test_it_matches_tiktoken(tmp_path):
    ranks = bpe_train(TEXT, 300, r"\S+|\s+", visualise=None)
    (tmp_path / "tiktoken.model").write_bytes(
        b"".join(base64.b64encode(k) + b" %d\r\n" % v for k, v in ranks.items())
    )
    named = {
        "300": {"content": "[BOS]", "special": True},
        "303": {"content": "<think>", "special": False},
        "302": {"content": "[EOS]", "special": True},
    }
    settings = {
        "added_tokens_decoder": named,
        "eos_token": "[EOS]",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('it ran')")
    (tmp_path / "chat_template.jinja").write_text("[BOS]{{ messages[0].content }}<think>")
    specials = {entry["content"]: int(token) for token, entry in named.items()}
    oracle = tiktoken.Encoding("kimi", pat_str=WORDS, mergeable_ranks=ranks, special_tokens=specials)

    tokenizer = Tokenizer.load(Checkpoint.open(str(tmp_path)))
    text = tokenizer.render_chat([{"role": "user", "content": TEXT}], {})
    ids = tokenizer.encode(text)
    assert ids == oracle.encode(text, allowed_special="all") and len(ids) < len(text) / 1.5
    assert (tokenizer.eos_token_id, tokenizer.decode(ids, skip_special_tokens=True)) == (
        302,
        TEXT + "<think>",
    )
