"""The Python surface, and its errors."""

import re

import numpy as np
import pytest
import tiny

import specjax
from specjax import InputError, SamplingParams
from specjax.config import SpeculativeConfig

CHAT = [{"role": "user", "content": "Hi"}]
RENDERED = "<turn>user:Hi<turn>assistant:"
SHORT = SamplingParams(temperature=0, max_tokens=6)


def test_generate_takes_text_messages_and_lists_and_keeps_its_engine(llms, target, compilations):
    def run(prompt, **options):
        return specjax.generate(
            target, prompt, dtype="float32", **{"temperature": 0, "max_tokens": 6} | options
        )

    templated, raw = (llms().generate(text, SHORT)[0].outputs[0] for text in (RENDERED, "Hi"))
    assert templated != raw
    assert run("Hi") == run(CHAT) == templated
    assert run("Hi", raw=True) == raw
    assert run(["Hi", CHAT]) == [templated] * 2
    assert [done.index for done in run("Hi", n=2, temperature=1)] == [0, 1]
    compilations.clear()
    assert len(run("Hi", max_tokens=None, ignore_eos=True).token_ids) == 128 - 19
    assert compilations == []


def test_chat_renders_the_template(llms):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert [result.prompt for result in llms().chat([CHAT, parts], SHORT)] == [RENDERED] * 2
    assert llms().chat(CHAT, SHORT, chat_template_kwargs={"speaker": "me"})[0].prompt.endswith("<turn>me:")
    assert list(llms().stream(CHAT, SHORT))[-1].completion == llms().chat(CHAT, SHORT)[0].outputs[0]


def test_a_folder_without_a_tokenizer_works_on_ids(near):
    llm = specjax.LLM(near)
    [done] = llm.generate({"prompt_token_ids": np.array([5, 6])}, SHORT)[0].outputs
    assert (len(done.token_ids), done.text) == (6, "")
    with pytest.raises(InputError, match="no tokenizer"):
        llm.generate("Hi")
    with pytest.raises(InputError, match="no tokenizer"):
        llm.get_tokenizer()
    with pytest.raises(InputError, match="Stop strings need a tokenizer"):
        llm.generate(tiny.ids([5]), SamplingParams(stop="x"))


def test_generation_config_gives_defaults_and_stop_ids(target, tmp_path, caplog):
    given = {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 7,
        "min_p": None,
        "max_new_tokens": 5,
        "eos_token_id": [7, 8],
    }
    folder = tiny.edited(target, tmp_path, "generation_config.json", do_sample=True, **given)
    llm = specjax.LLM(tiny.edited(folder, tmp_path / "again", eos_token_id=9))
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.6, top_k=20, max_tokens=5)
    assert "top_p=7" in caplog.text
    for token in (7, 8, 9, tiny.EOS):  # The last is the tokenizer's.
        assert tiny.complete(llm, [5], SamplingParams(logit_bias={token: 100})).token_ids == [token]
    assert len(specjax.generate(folder, "Hi", ignore_eos=True).token_ids) == 5


@pytest.mark.parametrize(
    "text",
    [
        '{"model": "org/name", "num_speculative_tokens": 5}',
        "{model: org/name, num_speculative_tokens: 5}",
        "{model:org/name,num-speculative-tokens:5}",
        "{'model': 'org/name', 'num_speculative_tokens': '5',}",
    ],
)
def test_speculative_config_as_people_write_it(text):
    assert SpeculativeConfig.parse(text) == SpeculativeConfig(model="org/name", num_speculative_tokens=5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temprature": 1}, "Unknown setting 'temprature'. Did you mean 'temperature'?"),
        ({"max_new_tokens": 1}, "Did you mean 'max_tokens'?"),
        ({"temperature": -1}, "temperature=-1 is not valid"),
        ({"temperature": float("nan")}, "temperature=nan is not valid"),
        ({"top_p": 0}, "top_p=0 is not valid"),
        ({"top_k": 2.5}, "top_k=2.5 is not valid"),
        ({"n": 2, "temperature": 0}, "n=2 would repeat one text"),
        ({"min_tokens": 20}, "min_tokens=20 exceeds max_tokens=16"),
        ({"stop": [""]}, "stop='' is not valid"),
        ({"logprobs": 21}, "logprobs=21 is not valid"),
        ({"bad_words": [""]}, "bad_words='' is not valid"),
    ],
)
def test_bad_sampling_params(settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        SamplingParams(**settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantisation": "int8"}, "Did you mean 'quantization'?"),
        ({"quantization": "awq"}, "'int4' or 'mxfp4'"),
        ({"tensor_parallel_size": 3}, "Sizes that do: 1, 2, 4."),
        ({"kv_cache_dtype": "fp8_e5m2"}, "or 'fp8'"),
        ({"speculative_config": "{method: ngram, synthetic_acceptance_length: 2}"}, "goes with one of"),
        ({"max_model_len": 129}, "max_model_len=129 exceeds the model's 128"),
        (
            {"max_model_len": 100, "num_gpu_blocks_override": 2},
            "holds 32 tokens, but one request may need 100",
        ),
        ({"speculative_config": "ngram"}, "must be a dict or a JSON object"),
        ({"speculative_config": {}}, "needs a drafter"),
        ({"speculative_config": {"method": "n-gram"}}, "Did you mean 'ngram'?"),
        ({"speculative_config": {"method": "draft_model"}}, 'needs a "model"'),
        ({"speculative_config": {"num_speculative_token": 3}}, "Did you mean 'num_speculative_tokens'?"),
        ({"speculative_config": "{method: ngram, num_speculative_tokens: 0}"}, "num_speculative_tokens=0"),
        ({"speculative_config": "{method: ngram, prompt_lookup_min: 4, prompt_lookup_max: 2}"}, "=4 exceeds"),
        ({"speculative_config": {"method": "ngram"}, "max_num_batched_tokens": 2}, "cannot verify 5 drafts"),
    ],
)
def test_bad_engine_settings(target, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        specjax.LLM(target, **settings)


def test_generate_checks_its_settings_before_it_looks_for_the_model():
    with pytest.raises(InputError, match="Did you mean 'speculative_config'"):
        specjax.generate("/absent", "Hi", speculative_confg={})
    with pytest.raises(InputError, match="top_p"):
        specjax.generate("/absent", "Hi", top_p=3)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "empty"),
        (tiny.ids([]), {}, "empty"),
        ("x" * 128, {}, "maximum context length is 128 tokens. The prompt is too long: it has 128 tokens"),
        (tiny.ids([1, 260]), {}, "token id 260, but this model's ids run from 0 to 259"),
        (tiny.ids([-1]), {}, "token id -1"),
        (tiny.ids([1.5]), {}, "whole numbers"),
        ([1, 2.5], {}, "whole numbers"),
        ({"prompt_embeds": np.ones((2, 64))}, {}, "does not support prompt_embeds"),
        ({"prompt_token_ids": 5}, {}, "whole numbers"),
        ("x", {"logit_bias": {260: 1}}, "logit_bias has the token id 260"),
        ("x", {"stop_token_ids": [999]}, "stop_token_ids has the token id 999"),
        ("\ud800", {}, "not valid Unicode"),
        (None, {}, "A prompt is text"),
        ([{"role": "user"}], {}, "A message looks like"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "only text in messages"),
    ],
)
def test_a_bad_request_is_refused_before_any_of_its_batch_starts(llms, prompt, settings, message):
    llm = llms()
    with pytest.raises(InputError, match=re.escape(message)):
        llm.generate(["fine", prompt], [SHORT, SamplingParams(**settings)])
    assert not llm._engine.busy
    with pytest.raises(InputError, match=re.escape(message)):
        llm.stream(prompt, SamplingParams(**settings))
