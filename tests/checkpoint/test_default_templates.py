"""DeepSeek-V3.2 has no chat template, and specjax's own gives the prompts that vLLM gives."""

import json
from pathlib import Path

import pytest
import tiny
from conversations import conversation, digest
from dialects import CALLS, DSML, SAID, THOUGHT, TOOLS, Speaker, deepseek, parts

from specjax import InputError
from specjax.checkpoint import Checkpoint, Tokenizer
from specjax.config import EngineConfig
from specjax.replies.reply_formats import ReplyFormats

HI = {"role": "user", "content": "Hi"}
START, END = deepseek("~begin of sentence~"), deepseek("~end of sentence~")


def load(folder, model_type, keep_template=False):
    tiny.save_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if not keep_template:
        (folder / "chat_template.jinja").unlink()
    return Tokenizer.load(Checkpoint.open(str(folder)))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load(tmp_path_factory.mktemp("deepseek"), "deepseek_v32")


def test_the_prompts_are_those_of_vllm(tokenizer):
    recorded = (Path(__file__).parents[1] / "oracles/deepseek_prompts.txt").read_text().split()
    assert [digest(tokenizer.render_chat(*conversation(seed))) for seed in range(300)] == recorded


def test_only_this_model_gets_the_template_and_only_if_it_has_none(tmp_path):
    assert load(tmp_path / "own", "deepseek_v32", keep_template=True).chat_template == tiny.TEMPLATE
    assert not load(tmp_path / "other", "llama").has_chat_template


def test_a_tokenizer_without_a_config_is_known_by_its_dsml_token(tmp_path, tokenizer):
    Speaker("deepseek_v32").tokenizer.copy_inner().save_pretrained(tmp_path)
    assert Tokenizer.load(Checkpoint.open(str(tmp_path))).chat_template == tokenizer.chat_template


def test_the_parsers_and_the_thinking_need_no_settings(tokenizer):
    formats = ReplyFormats(EngineConfig(model="none", tokenizer_mode="deepseek_v32"), tokenizer, 300, [0])
    assert (formats.reasoning_parser, formats.tool_call_parser) == ("deepseek_v3", "deepseek_v32")
    for effort, ending in ("high", "<think>"), ("none", "</think>"):
        options = {"thinking": True} | formats.options_for(effort)
        assert tokenizer.render_chat([HI], options) == START + deepseek("~User~Hi~Assistant~") + ending


@pytest.mark.parametrize("marking", ["special", "added"])
@pytest.mark.parametrize("said", ["", SAID])
def test_a_reply_as_the_template_shows_it_is_read_back_and_fits_the_grammar(tokenizer, marking, said):
    calls = [*CALLS, ("add.all", {})]
    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    message = {"role": "assistant", "content": said, "reasoning": THOUGHT, "tool_calls": made}
    options = {"tools": TOOLS, "thinking": True}
    prompt = tokenizer.render_chat([HI], options)
    whole = tokenizer.render_chat([HI, message], options | {"add_generation_prompt": False})
    speaker, reply = Speaker("deepseek_v32", marking), whole.removeprefix(prompt).removesuffix(END)
    assert DSML in reply and parts(speaker.say(reply, prompt=prompt)) == (THOUGHT, said, calls)
    for held in {"choice": "required"}, {"structured_outputs": {"json_object": True}}:
        assert speaker.allows(reply, prompt=prompt, **held) == (not said)
        assert said or parts(speaker.say(reply, prompt=prompt, **held)) == (THOUGHT, "", calls)


def test_instructions_never_land_in_the_assistants_turn(tokenizer):
    for role in "system", "developer":
        prompt = tokenizer.render_chat([HI, {"role": role, "content": "Hurry."}], {})
        assert prompt == START + deepseek("Hurry.~User~Hi~Assistant~</think>")
    with pytest.raises(InputError, match="not narrator"):
        tokenizer.render_chat([HI, {"role": "narrator", "content": "Later."}], {})
