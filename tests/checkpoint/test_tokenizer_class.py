"""The noted class of a tokenizer stands in for AutoTokenizer only while it gives the same."""

import tiny
import transformers

from specjax.checkpoint.tokenizer_class import open_tokenizer


def test_auto_tokenizer_runs_once_and_again_after_a_change(target, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder, calls, auto = (
        tiny.edited(target, tmp_path / "model"),
        [],
        transformers.AutoTokenizer.from_pretrained,
    )
    monkeypatch.setattr(
        transformers.AutoTokenizer, "from_pretrained", lambda *a, **k: calls.append(a) or auto(*a, **k)
    )
    assert open_tokenizer(folder).encode("Grüße") == open_tokenizer(folder).encode("Grüße")
    assert len(calls) == 1
    (folder / "chat_template.jinja").write_text("new")
    assert open_tokenizer(folder).chat_template == "new"
    [note] = (tmp_path / "cache").glob("*/tokenizers/*")
    note.write_text("transformers.utils.logging get_logger 0")
    assert open_tokenizer(folder).chat_template == "new"
    assert len(calls) == 3
