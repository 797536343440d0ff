"""What vLLM's offline scripts use of `LLM` and `SamplingParams`."""

import copy
import functools
import io
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import tqdm
import transformers

import specjax
from specjax import (
    InputError,
    SamplingParams,
    SpeculationStats,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)
from specjax.config.sampling import checked_copy

CHAT = [{"role": "user", "content": "Hi"}]
BEGUN = [*CHAT, {"role": "assistant", "content": "Hel"}]
TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}{% if add_generation_prompt %}>{% endif %}"
SHORT = SamplingParams(temperature=0, max_tokens=6)


def test_edits_in_any_order_give_the_text_of_the_constructor(llms):
    params = llms().get_default_sampling_params()
    params.min_tokens = 20  # This exceeds max_tokens for the moment.
    params.max_tokens, params.temperature, params.seed = 24, 0.8, 3
    params.logit_bias[tiny.EOS] = 500
    params.stop = "no such text"
    built = SamplingParams(min_tokens=20, max_tokens=24, temperature=0.8, seed=3, logit_bias={tiny.EOS: 100})
    done = tiny.complete(llms(), [5, 6], params)
    assert done == tiny.complete(llms(), [5, 6], built)
    assert (len(done.token_ids), done.finish_reason) == (21, "stop")
    assert params.stop == "no such text" and params.logit_bias == {tiny.EOS: 500}


def test_the_lists_of_stops_are_edited_as_in_vllm_and_stay_tuples(llms):
    params = SamplingParams(temperature=0, max_tokens=6, stop="a")
    params.stop.append("b")
    params.stop += ["c"]
    params.stop.extend(["d", "e"])
    params.stop.remove("a")
    assert params.stop.pop() == "e"
    assert params.stop == ("b", "c", "d") and "abc".endswith(params.stop)
    assert params == SamplingParams(temperature=0, max_tokens=6, stop=["b", "c", "d"])
    assert type(pickle.loads(pickle.dumps(params.stop))) is tuple

    params.stop.clear()
    first = tiny.complete(llms(), [5], params).token_ids[0]
    params.stop_token_ids.append(first)
    assert tiny.complete(llms(), [5], params).stop_reason == first
    assert SamplingParams().stop_token_ids == ()


@pytest.mark.parametrize(
    "duplicate", [SamplingParams.clone, checked_copy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_shares_nothing(duplicate):
    values = {"stop": ["a"], "logit_bias": {1: 2}, "allowed_token_ids": np.array([1, 2])}
    params = SamplingParams(**values)
    other = duplicate(params)
    assert other == params
    other.stop.append("b")
    other.allowed_token_ids.append(3)
    other.logit_bias[4] = other.top_k = 5
    assert params == SamplingParams(**values) and other.stop == ("a", "b")


def test_a_shallow_copy_and_a_subclass_edit_their_own_stops():
    class Greedy(SamplingParams):
        temperature: float = 0

    params = Greedy()
    other = copy.copy(params)
    other.stop.append("a")
    assert (params.stop, other.stop, checked_copy(other).temperature) == ((), ("a",), 0)


def test_an_edit_does_not_reach_a_running_request(llms):
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    expected = tiny.complete(llms(), [5], params)
    deltas = llms().stream([5], params)
    params.logit_bias[9] = 100
    next(deltas)
    params.stop = list(expected.text)
    params.logprobs = 1
    assert list(deltas)[-1].completion == expected


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("top_p", 3, "top_p=3 is not valid"),
        ("max_tokens", "many", "max_tokens='many' is not valid"),
        ("min_tokens", 7, "min_tokens=7 exceeds max_tokens=6"),
        ("stop", [""], "stop='' is not valid"),
        ("structured_outputs", {"regx": "a"}, "Did you mean 'regex'?"),
    ],
)
def test_a_bad_edit_is_refused_when_it_is_used(llms, name, value, message):
    llm, params = llms(), SHORT.clone()
    setattr(params, name, value)
    for call in (llm.generate, llm.chat, llm.stream, llm.astream):
        with pytest.raises(InputError, match=re.escape(message)):
            call(CHAT, params)
    with pytest.raises(InputError, match=re.escape("sampling_params[1]: ")):
        llm.generate(["a", "b"], [SHORT, params])
    assert not llm._engine.busy


def test_vllms_other_fields_are_accepted_where_they_change_nothing(caplog):
    harmless = {
        **dict.fromkeys(["extra_args", "guided_decoding", "truncate_prompt_tokens", "watermarking"]),
        **{"best_of": 1, "logits_processors": [], "routed_experts_prompt_start": 0, "flat_logprobs": False},
        **{"output_kind": 2, "skip_clone": True, "spaces_between_special_tokens": False},
    }
    params = SamplingParams(**harmless)
    for name, value in harmless.items():
        setattr(params, name, value)
    assert params == SamplingParams() and not caplog.text
    optional = SamplingParams.from_optional(temperature=None, top_k=4, max_tokens=None)
    assert optional == SamplingParams(top_k=4, max_tokens=None)
    assert StructuredOutputsParams(regex="a", structural_tag=None) == StructuredOutputsParams(regex="a")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("temprature", 0, "Did you mean 'temperature'?"),
        ("best_of", 2, "does not support best_of"),
        ("extra_args", {"a": 1}, "does not support extra_args"),
        ("prompt_logprob_token_ids", np.ones((2, 2), int), "does not support prompt_logprob_token_ids"),
        ("truncate_prompt_tokens", 5, "tokenization_kwargs"),
        ("guided_decoding", object(), "give structured_outputs="),
        ("guided_json", {}, '"structured_outputs": {"json"'),
    ],
)
def test_any_other_name_is_refused_at_once(name, value, message):
    with pytest.raises(InputError, match=re.escape(message)):
        SamplingParams(**{name: value})
    with pytest.raises(InputError, match=re.escape(message)):
        setattr(SamplingParams(), name, value)


def test_every_form_of_a_prompt_gives_the_same_reply(llms):
    llm = llms()
    [first] = llm.generate("Hi", SHORT)
    ids = first.prompt_token_ids
    forms = [ids, tuple(ids), np.array(ids), TokensPrompt(prompt_token_ids=ids), TextPrompt(prompt="Hi")]
    forms.append(TokensPrompt(prompt_token_ids=ids, prompt="shown"))
    together = llm.generate(forms, SHORT, lora_request=None)
    assert [result.prompt for result in together] == [None] * 4 + ["Hi", "shown"]
    alone = [result for form in (*forms, np.array([ids, ids])) for result in llm.generate(form, SHORT)]
    assert [result.outputs for result in together + alone] == [first.outputs] * 14
    assert list(llm.stream(ids, SHORT))[-1].completion == first.outputs[0]
    assert llm.generate([], SHORT) == []


def test_results_are_numbered_and_finished(llms):
    results = llms().generate(["a", "a"], SHORT) + llms().chat(CHAT, SHORT)
    first = int(results[0].request_id)
    assert [result.request_id for result in results] == [str(first + step) for step in range(3)]
    assert all(result.finished and result.outputs[0].finished() for result in results)
    assert results[0] == results[1]


def test_salts_and_priorities_reach_the_engine(llms, monkeypatch):
    llm, seen = llms(), []
    prepare = llm._engine.prepare

    def spy(*args, cache_salt, priority):
        seen.append((cache_salt, priority))
        return prepare(*args)

    monkeypatch.setattr(llm._engine, "prepare", spy)
    prompts = [
        TextPrompt(prompt="a", cache_salt="x"),
        TokensPrompt(prompt_token_ids=[5], cache_salt="y"),
        "b",
    ]
    llm.generate(prompts, SHORT, priority=[3, -1, 0])
    llm.chat([CHAT, CHAT], SHORT, priority=2)
    llm.stream(prompts[0], SHORT, priority=4)
    llm.generate("a", SHORT)
    assert seen == [("x", 3), ("y", -1), (None, 0), (None, 2), (None, 2), ("x", 4), (None, 0)]


def test_tokenization_kwargs(llms, target, monkeypatch):
    def ids(call, prompt, **options):
        return call(prompt, SHORT, tokenization_kwargs=options)[0].prompt_token_ids

    llm, long = llms(), tiny.random_tokens(200)
    assert ids(llm.generate, long, truncate_prompt_tokens=3) == long[-3:]
    assert ids(llm.generate, long, truncate_prompt_tokens=3, truncation_side="right") == long[:3]
    assert ids(llm.generate, long, truncate_prompt_tokens=-1) == long[-127:]

    with_bos = transformers.AutoTokenizer.from_pretrained(target, bos_token="<s>", add_bos_token=True)
    monkeypatch.setattr(llm._loaded.tokenizer, "_inner", with_bos)
    assert ids(llm.generate, "Hi") == [1, *ids(llm.generate, "Hi", add_special_tokens=False)]
    assert ids(llm.chat, CHAT, add_special_tokens=True) == [1, *ids(llm.chat, CHAT)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": False},
        {"chat_template": TEMPLATE},
        {"chat_template": TEMPLATE, "continue_final_message": True},
    ],
)
def test_chat_renders_as_transformers_does(llms, target, options):
    opens = {"add_generation_prompt": not options.get("continue_final_message")}
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    expected = tokenizer.apply_chat_template(BEGUN, tokenize=False, **opens | options)
    assert llms().chat(BEGUN, SHORT, **options)[0].prompt == expected
    if "chat_template" not in options:
        assert llms().chat(BEGUN, SHORT, chat_template_kwargs=options)[0].prompt == expected


def test_a_template_holds_only_for_its_own_call(llms, tmp_path):
    llm, file = llms(), tmp_path / "template.jinja"
    file.write_text(TEMPLATE)
    templates = [None, str(file), "{{ messages[0].content }}!"] * 8
    with ThreadPoolExecutor(6) as pool:
        prompts = list(pool.map(lambda each: llm.chat(CHAT, SHORT, chat_template=each)[0].prompt, templates))
    assert prompts == ["<turn>user:Hi<turn>assistant:", "[Hi]>", "Hi!"] * 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_request": object()}, "does not support lora_request"),
        ({"mm_processor_kwargs": {"size": 1}}, "does not support mm_processor_kwargs"),
        ({"priority": [1, 2]}, "priority has 2 entries"),
        ({"tokenization_kwargs": {"truncate_prompt_tokens": 0}}, "it should be positive, or -1"),
        ({"tokenization_kwargs": {"padding": True}}, "tokenization_kwargs: Unknown setting 'padding'"),
        ({"chat_template": "absent.jinja"}, "Cannot read chat_template"),
        ({"chat_template": "{% if %}"}, "The given chat template refused"),
        ({"chat_template": "{{ 1 }}"}, "has no place for the message"),
        ({"chat_template_content_format": "openai"}, "chat_template_content_format"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "not compatible"),
    ],
)
def test_a_bad_argument_is_named(llms, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        llms().chat(BEGUN, SHORT, **options)


def test_the_tokenizer_is_the_scripts_own(llms):
    llm = llms()
    before, tokenizer = llm.chat(CHAT, SHORT), llm.get_tokenizer()
    assert isinstance(tokenizer, transformers.PreTrainedTokenizerBase) and tokenizer is llm.get_tokenizer()
    assert tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True) == before[0].prompt
    assert tokenizer.encode(before[0].prompt) == before[0].prompt_token_ids
    tokenizer.chat_template = TEMPLATE
    tokenizer.add_tokens(["Hi"])
    assert llms().chat(CHAT, SHORT) == before


def test_a_callable_makes_the_progress_bar(llms):
    screen = io.StringIO()
    llms().generate(["a", "b", "c"], SHORT, use_tqdm=functools.partial(tqdm.tqdm, file=screen))
    assert "3/3" in screen.getvalue() and screen.getvalue().endswith("\n")


def read(llm):
    metrics = llm.get_metrics()
    return {each.labels.get("finished_reason", each.name.removeprefix("vllm:")): each for each in metrics}


def test_the_metrics_add_up_the_results(llms):
    llm, prompt = llms("near"), tiny.random_tokens(40)
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    before = read(llm)
    results = llm.generate(prompt, params) + llm.generate([prompt, [5]], [params, SHORT])
    after = read(llm)
    replies = [result.outputs[0] for result in results]
    stats = SpeculationStats.total(done.stats for done in replies)
    assert stats.num_accepted_tokens > 0
    expected = {
        "prompt_tokens": 81,
        "generation_tokens": sum(len(done.token_ids) for done in replies),
        "prefix_cache_queries": 81,
        "prefix_cache_hits": 32,
        "length": 3,
        "abort": 0,
        "spec_decode_num_drafts": stats.num_drafts,
        "spec_decode_num_draft_tokens": stats.num_draft_tokens,
        "spec_decode_num_accepted_tokens": stats.num_accepted_tokens,
    }
    assert {name: after[name].value - before[name].value for name in expected} == expected
    assert all(isinstance(after[name], specjax.Counter) for name in expected)
    old, new = (each["spec_decode_num_accepted_tokens_per_pos"] for each in (before, after))
    assert isinstance(new, specjax.Vector)
    assert tuple(np.subtract(new.values, old.values)) == stats.num_accepted_tokens_per_pos
    old, new = (each["request_prompt_tokens"] for each in (before, after))
    assert (new.count - old.count, new.sum - old.sum) == (3, 81)
    assert [new.buckets[top] - old.buckets[top] for top in ("1.0", "20.0", "50.0", "+Inf")] == [1, 1, 3, 3]

    deltas = llm.stream(prompt, params)
    next(deltas)
    during = read(llm)
    assert isinstance(during["num_requests_running"], specjax.Gauge)
    assert (during["num_requests_running"].value, after["num_requests_running"].value) == (1, 0)
    assert during["kv_cache_usage_perc"].value > after["kv_cache_usage_perc"].value == 0
    deltas.close()
    assert read(llm)["abort"].value == after["abort"].value + 1
    tiny.assert_all_returned(llm)
    assert llm.reset_prefix_cache() is True and llm.generate(prompt, SHORT)[0].num_cached_tokens == 0
    assert "spec_decode_num_drafts" not in read(llms())
