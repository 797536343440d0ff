"""Each field of vLLM's requests works, is refused by name, or is known to change nothing."""

import json
import urllib.error
import urllib.request

import pytest
import tiny
import tokenizers
import transformers
from served import Server

# Published templates turn their thinking off in these three ways. The tiny model's own has none.
TEMPLATE = (
    "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}<turn>{{ m.role }}:{{ m.content }}"
    "{% endfor %}{% if tools %}{{ tools | length }} tools{% endif %}{% if add_generation_prompt %}<turn>"
    "{% if thinking is defined %}{{ thinking }} {% endif %}"
    "{% if thinking_mode is defined %}{{ thinking_mode }} {% endif %}{{ reasoning_effort }}"
    "{{ '<think>' if enable_thinking else '</think>' }}{% endif %}"
)
HI = [{"role": "user", "content": "Hi"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
BASE = {
    CHAT: {"messages": HI, "seed": 1, "max_tokens": 24, "return_token_ids": True},
    TEXT: {"prompt": "Hi</think>", "seed": 1, "max_tokens": 24, "return_token_ids": True},
}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
ENDS = {"logit_bias": {tiny.EOS: 100}}
FEW = {"logit_bias": dict.fromkeys(range(68, 72), 50)}  # The letters a to d.

# The fields of vLLM 0.35. Each that works has a value that changes the reply, and what else that takes. Those
# that have a test of their own below are not listed.
WORKING = {
    "allowed_token_ids": ([68, 69], {}),
    "bad_words": (["a", "bb"], FEW),
    "frequency_penalty": (2, FEW),
    "ignore_eos": (True, ENDS),
    "include_stop_str_in_output": (True, FEW | {"stop": list("abcd")}),
    "logit_bias": ({9: 100}, {}),
    "max_tokens": (2, {}),
    "min_p": (1, {}),
    "min_tokens": (3, ENDS),
    "model": ("small", {}),
    "n": (2, {}),
    "presence_penalty": (2, FEW),
    "prompt_logprobs": (1, {}),
    "repetition_penalty": (50, FEW),
    "request_id": ("mine", {}),
    "response_format": ({"type": "json_object"}, {}),
    "return_token_ids": (False, {}),
    "seed": (2, {}),
    "skip_special_tokens": (False, {"logit_bias": {3: 100}}),
    "stop": (list("abcd"), FEW),
    "stop_token_ids": (list(range(68, 72)), FEW),
    "structured_outputs": ({"regex": "x"}, {}),
    "temperature": (0, {}),
    "top_k": (1, {}),
    "top_p": (0.01, {}),
    "truncate_prompt_tokens": (9, {}),
    "truncation_side": ("right", {"truncate_prompt_tokens": 9}),
}
OWN = {
    CHAT: {
        "add_generation_prompt": (False, {}),
        "add_special_tokens": (True, {}),
        "chat_template_kwargs": ({"enable_thinking": True}, {}),
        "continue_final_message": (True, {}),
        "logprobs": (True, {}),
        "max_completion_tokens": (2, {}),
        "parallel_tool_calls": (
            False,
            {"tools": TOOLS, "tool_choice": "required", "max_tokens": 150, "logit_bias": {tiny.EOS: -100}},
        ),
        "tool_choice": ("required", {"tools": TOOLS}),
        "tools": (TOOLS, {}),
        "top_logprobs": (2, {"logprobs": True}),
    },
    TEXT: {"add_special_tokens": (False, {}), "echo": (True, {}), "logprobs": (1, {})},
}
# The refused fields, each with a value that asks for something and with vLLM's default.
REFUSED = {
    "ec_transfer_params": ({"a": 1}, None),
    "kv_transfer_params": ({"a": 1}, None),
    "logprob_token_ids": ([5], None),
    "mm_payload": ("none", "tensors"),
    "repetition_detection": ({"min_count": 2}, None),
    "return_token_offsets": (True, False),
    "routed_experts_prompt_start": (1, 0),
    "use_beam_search": (True, False),
    "vllm_xargs": ({"a": 1}, None),
    "watermarking": (True, None),
}
OWN_REFUSED = {
    CHAT: {"chat_template": ("a", None), "documents": ([{"text": "a"}], None), "echo": (True, False)},
    TEXT: {"prompt_embeds": ("YQ==", None), "suffix": ("a", None)},
}
IDLE = {
    "length_penalty": 2.0,
    "media_io_kwargs": {"video": {"num_frames": 2}},
    "mm_processor_kwargs": {"fps": 1},
    "return_mm_kwargs": True,
    "session_id": "a",
    "spaces_between_special_tokens": False,
    "user": "a",
}


@pytest.fixture(scope="module")
def post(flags, model, tmp_path_factory):
    """post(route, **fields): the reply, the chunks of a streamed one, or the error with its status."""
    parsers = ["--reasoning-parser", "qwen3", "--tool-call-parser", "hermes"]
    inner = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    folder = tiny.edited(
        model, tmp_path_factory.mktemp("fields"), "tokenizer.json", **json.loads(inner.to_str())
    )
    with Server(
        folder, *flags[1:], *parsers, "--chat-template", TEMPLATE, "--scheduling-policy", "priority"
    ) as server:
        address = server.until().http

        def send(route=CHAT, headers=None, **fields):
            body = json.dumps(BASE.get(route, {}) | {"request_id": "a"} | fields).encode()
            try:
                with urllib.request.urlopen(
                    urllib.request.Request(address + route, body, headers or {})
                ) as response:
                    text = response.read().decode()
            except urllib.error.HTTPError as error:
                with error:
                    return json.load(error)["error"] | {"status": error.code}
            if not fields.get("stream"):
                return json.loads(text)
            return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]

        yield send


def lasting(reply):
    """Without what differs from one run to the next."""
    assert "choices" in reply, reply
    for choice in reply["choices"]:
        for call in choice.get("message", {}).get("tool_calls", ()):
            del call["id"]
    return {key: value for key, value in reply.items() if key not in ("created", "metrics", "usage")}


@pytest.mark.parametrize("route", BASE)
def test_each_working_field_changes_the_reply(post, route):
    assert lasting(post(route)) == lasting(post(route))
    for name, (value, others) in (WORKING | OWN[route]).items():
        assert lasting(post(route, **others | {name: value})) != lasting(post(route, **others)), name


@pytest.mark.parametrize("route", BASE)
def test_each_lacking_field_is_refused_unless_it_asks_for_nothing(post, route):
    fields = REFUSED | OWN_REFUSED[route]
    replies = {name: post(route, **{name: value}) for name, (value, _) in fields.items()}
    assert {name: (x.get("status"), x.get("param")) for name, x in replies.items()} == {
        name: (400, name) for name in fields
    }
    defaults = {name: default for name, (_, default) in fields.items()}
    assert lasting(post(route, **defaults)) == lasting(post(route))


@pytest.mark.parametrize("route", BASE)
def test_the_other_fields_change_nothing(post, route):
    marks = {"skip_special_tokens": False, "logit_bias": {3: 5}}
    assert lasting(post(route, **marks, **IDLE)) == lasting(post(route, **marks))


@pytest.mark.parametrize("route", BASE)
def test_empty_values_and_a_priority_leave_the_text_alone(post, route):
    for fields in (
        {"allowed_token_ids": [], "bad_words": "", "cache_salt": "", "priority": []},
        {"priority": -3},
    ):
        assert lasting(post(route, thinking_token_budget=-1, **fields)) == lasting(post(route))
    for name, value in (
        ("priority", 2**63),
        ("priority", "high"),
        ("cache_salt", 7),
        ("truncation_side", "up"),
    ):
        assert (reply := post(route, **{name: value}))["status"] == 400 and reply["param"] == name


@pytest.mark.parametrize("route", [*BASE, "/v1/responses"])
def test_the_priority_header_overrides_the_field(post, route):
    fields = {"input": "Hi", "max_output_tokens": 1}
    assert "usage" in post(route, {"X-Vllm-Priority": "-2"}, priority=2**63, **fields)
    assert post(route, {"X-Vllm-Priority": str(2**63)}, **fields)["param"] == "priority"
    assert "X-Vllm-Priority must be" in post(route, {"X-Vllm-Priority": "high"}, **fields)["message"]


def test_a_salt_has_a_prefix_cache_of_its_own(post):
    replies = [post(TEXT, prompt="salted " * 9, cache_salt=salt) for salt in ("a", "b", None, "a", "b", None)]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0] * 3 + [
        48
    ] * 3


def test_truncation_keeps_either_end(post):
    for side, kept in ("left", [7, 8]), ("right", [5, 6]), (None, [7, 8]):
        reply = post(TEXT, prompt=[5, 6, 7, 8], truncate_prompt_tokens=2, truncation_side=side)
        assert reply["choices"][0]["prompt_token_ids"] == kept


def test_the_last_of_many_stop_strings_stops_the_reply(post):
    stops = [f"never {number}" for number in range(63)] + ["a"]
    assert post(**FEW, stop=stops)["choices"][0]["stop_reason"] == "a"
    assert post(stop=[*stops, "b"])["param"] == "stop"


def test_a_budget_ends_the_thinking(post):
    thinks = FEW | {"chat_template_kwargs": {"enable_thinking": True}}
    thought = post(**thinks)["choices"][0]["message"]["reasoning"]
    message = post(**thinks, thinking_token_budget=5)["choices"][0]["message"]
    assert len(thought) == 24 and message["reasoning"] == thought[:5]
    assert len(message["content"]) == 24 - 5 - len("</think>")


def test_tokens_can_be_named_by_their_ids(post):
    [chat] = post(logprobs=True, top_logprobs=1, return_tokens_as_token_ids=True)["choices"]
    [text] = post(TEXT, logprobs=1, return_tokens_as_token_ids=True)["choices"]
    entries = chat["logprobs"]["content"]
    assert [entry["token"] for entry in entries] == [f"token_id:{token}" for token in chat["token_ids"]]
    assert text["logprobs"]["tokens"] == [f"token_id:{token}" for token in text["token_ids"]]
    others = [entries[0]["top_logprobs"][0]["token"], *text["logprobs"]["top_logprobs"][0]]
    assert all(name.startswith("token_id:") for name in others)


def test_errors_have_the_words_that_clients_match_on(post):
    for route, field, value in [
        (TEXT, "prompt", [5] * 50_000),
        (TEXT, "prompt", ["a", "a" * 50_000]),
        (CHAT, "messages", [{"role": "user", "content": "a" * 50_000}]),
        (CHAT, "messages", [{"role": "user", "content": "a" * 500_000}]),
    ]:
        reply = post(route, **{field: value})
        assert (reply["status"], reply["param"]) == (400, field)
        assert reply["message"].startswith("This model's maximum context length is 50000 tokens.")
    for name, value in ("json", {}), ("regex", "a"), ("choice", ["a"]), ("grammar", 'start: "a"'):
        reply = post(**{f"guided_{name}": value})
        assert reply["param"] == f"guided_{name}" and f'"structured_outputs": {{"{name}"' in reply["message"]


def prompt_of(reply, model):
    return transformers.AutoTokenizer.from_pretrained(model).decode(reply["prompt_token_ids"])


def test_a_developers_message_reaches_the_prompt_and_no_other_vanishes(post, model):
    reply = post(messages=[{"role": "developer", "content": "Answer in Welsh."}, *HI])
    assert prompt_of(reply, model).startswith("<turn>system:Answer in Welsh.<turn>user:Hi<turn>")
    reply = post(messages=[*HI, {"role": "function", "content": "42"}])
    assert (reply.get("status"), reply.get("param")) == (400, "messages")


def test_reasoning_effort_turns_the_thinking_on_and_off(post, model):
    for effort, ending, part in [
        ("none", "<turn>False disabled none</think>", "content"),
        ("high", "<turn>True enabled high<think>", "reasoning"),
        ("unusual", "<turn>unusual</think>", "content"),  # The template reads the level itself.
    ]:
        reply = post(reasoning_effort=effort)
        assert prompt_of(reply, model).endswith(ending) and reply["choices"][0]["message"][part]
        assert post("/tokenize", messages=HI, reasoning_effort=effort)["tokens"] == reply["prompt_token_ids"]
    reply = post(reasoning_effort="high", chat_template_kwargs={"enable_thinking": False})
    assert prompt_of(reply, model).endswith("</think>")


def test_the_thinking_can_be_left_out(post):
    thinks = {"chat_template_kwargs": {"enable_thinking": True}, "logprobs": True}
    shown, hidden = post(**thinks), post(**thinks, include_reasoning=False)
    assert shown["choices"][0]["message"]["reasoning"] and shown["choices"][0]["logprobs"]
    assert hidden["usage"]["completion_tokens"] == shown["usage"]["completion_tokens"]
    assert hidden["choices"][0]["message"] == {"role": "assistant", "content": ""}
    for reply in hidden, *post(**thinks, include_reasoning=False, stream=True):
        [choice] = reply["choices"]
        assert "reasoning" not in str(choice) and not choice.get("logprobs") and not choice.get("token_ids")
    assert post(include_reasoning=False)["choices"][0]["message"] == post()["choices"][0]["message"]


def test_a_stop_string_ends_the_thinking(post):
    thinks = FEW | {"chat_template_kwargs": {"enable_thinking": True}}
    thought = post(**thinks)["choices"][0]["message"]["reasoning"]
    stop = thought[10:]
    [choice] = post(**thinks, stop=stop)["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == (thought.split(stop)[0], None)
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)


def test_the_prompts_text_comes_once_and_on_request(post):
    right = "<turn>user:Hi<turn></think>"
    assert post(return_prompt_text=True).get("prompt_text") == right and "prompt_text" not in post()
    first, *rest = post(return_prompt_text=True, stream=True, n=2)
    assert first["prompt_text"] == right and not any("prompt_text" in chunk for chunk in rest)


@pytest.mark.parametrize("route", BASE)
def test_streamed_chunks_wait_for_the_interval(post, route):
    long = {"max_tokens": 100, "ignore_eos": True, "n": 2}
    *chunks, last = post(
        route, **long, stream=True, stream_interval=30, stream_options={"include_usage": True}
    )
    assert last["usage"]["completion_tokens"] == 200
    for whole in post(route, **long)["choices"]:
        own = (chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == whole["index"])
        pieces = [choice["token_ids"] for choice in own if "token_ids" in choice]
        assert [token for piece in pieces for token in piece] == whole["token_ids"]
        assert all(len(piece) >= 30 for piece in pieces[1:-1])
    assert post(route, stream_interval=0).get("param") == "stream_interval"


def test_logprobs_have_the_tokens_own_bytes(post):
    asked = {"structured_outputs": {"choice": ["😀"]}, "logprobs": True, "top_logprobs": 20}
    streamed = [chunk["choices"][0].get("logprobs") for chunk in post(**asked, stream=True)]
    for logprobs in [post(**asked)["choices"][0]["logprobs"]], streamed:
        entries = [entry for part in logprobs if part for entry in part["content"]]
        assert [entry["bytes"] for entry in entries[:4]] == [[byte] for byte in "😀".encode()]
        for entry in entries:
            assert len({bytes(other["bytes"]) for other in entry["top_logprobs"]}) == 20
