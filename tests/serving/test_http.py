"""The OpenAI API, through the openai SDK and plain HTTP."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import tiny
from random_load import FAILING
from served import wait_for

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"prompt": "Hi", "max_tokens": 40_000, "ignore_eos": True}


@pytest.fixture
def sdk(server):
    with server.openai() as client:
        yield client


def call(server, path, body=None, key="secret", **headers):
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    status, _, content = server.request(path, body, headers)
    return status, content


def start_raw(server, body):
    """A request whose reply nobody reads."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", int(server.http.rsplit(":", 1)[1])))
    content = json.dumps(body)
    head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\n"
    connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
    return connection


@pytest.mark.parametrize("grammar", FAILING, ids=["4 tokens", "12 tokens", "endless schema"])
def test_a_lone_grammar_that_fails_gets_400_and_the_server_goes_on(server, grammar):
    status, reply = call(
        server, "/v1/completions", {"prompt": "Hi", "max_tokens": 99, "structured_outputs": grammar}
    )
    assert status == 400 and "dead end" in reply["error"]["message"]
    assert call(server, "/v1/completions", {"prompt": "Hi", "max_tokens": 2})[0] == 200


def test_a_chat_gives_the_offline_text_and_its_figures(sdk, offline):
    options = {"seed": 3, "max_tokens": 40, "top_p": 0.9, "frequency_penalty": 0.2}
    right = offline(HI, **options, chat_template_kwargs={"speaker": "bot"})
    assert right.text != offline(HI, **options).text
    reply = sdk.chat.completions.create(
        model="small",
        messages=[{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        **options,
        extra_body={"chat_template_kwargs": {"speaker": "bot"}, "return_token_ids": True, "unheard_of": 1},
        extra_headers={"x-request-id": "abc"},
    )
    [choice] = reply.choices
    assert (choice.message.content, choice.token_ids) == (right.text, right.token_ids)
    assert (reply.id, reply.model, choice.finish_reason) == ("chatcmpl-abc", "small", right.finish_reason)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (13, len(right.token_ids))
    figures = reply.metrics["speculative_decoding"]
    assert sum(figures["acceptance_histogram"]) == figures["num_spec_steps"] > 0
    assert (
        sum(n * count for n, count in enumerate(figures["acceptance_histogram"]))
        == figures["num_accepted_draft_tokens"]
        > 0
    )


def test_streams_join_to_the_offline_text_whatever_else_runs(sdk, offline):
    def check(seed, right, stop):
        chunks = list(
            sdk.chat.completions.create(
                model="tiny", messages=HI, seed=seed, n=2, max_completion_tokens=60, stop=stop, stream=True,
                stream_options={"include_usage": True},
            )
        )  # fmt: skip
        *pieces, last = chunks
        assert last.choices == [] and last.usage.completion_tokens == sum(
            len(done.token_ids) for done in right
        )
        for done in right:
            first, *rest = [chunk.choices[0] for chunk in pieces if chunk.choices[0].index == done.index]
            assert (first.delta.role, first.delta.content) == ("assistant", "")
            assert "".join(choice.delta.content for choice in rest) == done.text
            assert [choice.finish_reason for choice in rest if choice.finish_reason] == [done.finish_reason]
            assert rest[-1].stop_reason == done.stop_reason

    cases = []
    for seed in range(16):
        text = offline(HI, seed=seed, max_tokens=60).text
        stop = [text[len(text) // 2 :][:3] or "x"] if seed % 2 else None
        cases.append((seed, offline(HI, seed=seed, n=2, max_tokens=60, stop=stop), stop))
    answers = [done for _, right, _ in cases for done in right]
    assert sum(isinstance(done.stop_reason, str) for done in answers) >= 6
    assert any(re.search(r"[\x80-\ufffc]", done.text) for done in answers)  # Characters of several tokens.
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda case: check(*case), cases))


def test_completions_take_every_form_of_prompt(sdk, server, offline):
    right = [offline(text, raw=True, temperature=0, max_tokens=16).text for text in ("One", "Two")]
    ids = [call(server, "/tokenize", {"prompt": text})[1]["tokens"] for text in ("One", "Two")]
    for prompt, count in (("One", 1), (ids[0], 1), (["One", "Two"], 2), (ids, 2)):
        reply = sdk.completions.create(model="tiny", prompt=prompt, temperature=0, max_tokens=None, stop=None)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(right[:count]))
    cut = sdk.completions.create(
        model="tiny", prompt="xxOne", temperature=0, extra_body={"truncate_prompt_tokens": 3}
    )
    assert cut.choices[0].text == right[0]


def test_the_stream_as_load_testers_read_it(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = ENDLESS | {
        "max_tokens": 20,
        "stream": True,
        "stream_options": options,
        "logprobs": None,
        "stop": None,
    }
    *events, done, rest = call(server, "/v1/completions", body)[1].split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts[0] > 0 and counts == sorted(counts) and counts[-1] == 20
    assert [len(chunk["choices"]) for chunk in chunks] == [1] * (len(chunks) - 1) + [0]


def test_logprobs_in_both_shapes_are_the_oracles(sdk, oracle):
    def scores(tokens):
        return oracle(tiny.torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()

    options = {
        "model": "tiny",
        "max_tokens": 6,
        "seed": 0,
        "extra_body": {"return_token_ids": True, "ignore_eos": True},
    }
    reply = sdk.chat.completions.create(messages=HI, logprobs=True, top_logprobs=3, **options)
    [choice] = reply.choices
    rows = scores(reply.prompt_token_ids + choice.token_ids)[-7:-1]
    for entry, token, row in zip(choice.logprobs.content, choice.token_ids, rows, strict=True):
        assert entry.logprob == pytest.approx(row[token], abs=1e-3)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(sorted(row)[:-4:-1], abs=1e-3)

    prompt = "A text of more than one chunk, which is scored as evaluation harnesses do it."
    for most in (0, 6):
        reply = sdk.completions.create(
            prompt=prompt, echo=True, logprobs=1, n=2, **options | {"max_tokens": most}
        )
        for choice in reply.choices:
            tokens = choice.prompt_token_ids + choice.token_ids
            right = scores(tokens)[range(len(tokens) - 1), tokens[1:]]
            assert choice.text.startswith(prompt) and len(tokens) == len(prompt) + most
            assert choice.logprobs.token_logprobs == pytest.approx([None, *right], abs=1e-3)
            assert choice.logprobs.text_offset[: len(prompt)] == list(range(len(prompt)))
        assert reply.usage.completion_tokens == 2 * most


def test_models_and_tokens(sdk, server, model):
    cards = sdk.models.list().data
    assert [(card.id, card.root, card.max_model_len) for card in cards] == [
        (name, str(model), 50_000) for name in ("tiny", "small")
    ]
    assert sdk.models.retrieve("small").id == "small"
    with pytest.raises(openai.NotFoundError, match="Use 'tiny'"):
        sdk.completions.create(model="gpt-4", prompt="Hi")
    _, counted = call(server, "/tokenize", {"messages": HI})
    assert counted["count"] == len(counted["tokens"]) == 19
    assert call(server, "/detokenize", {"tokens": counted["tokens"]}) == (
        200,
        {"prompt": "<turn>user:Hi<turn>assistant:"},
    )
    assert call(server, "/chat/completions", {})[0] == 404


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it(server, encoding):
    assert call(server, "/tokenize", '{"prompt": "é"}\r\n'.encode(encoding))[1]["count"] == 2


def test_only_probes_get_in_without_the_key(server):
    for key in (None, "wrong", "secre"):
        for path, body in (
            ("/v1/models", None),
            ("/tokenize", {"prompt": "a"}),
            ("/v1/completions", ENDLESS),
        ):
            assert call(server, path, body, key) == (401, {"error": "Unauthorized"})
    assert call(server, "/v1/models", key="other")[0] == 200
    assert call(server, "/health", key=None)[0] == call(server, "/metrics", key=None)[0] == 200


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        *(
            ("completions", fields)
            for fields in [
                {"temperature": 3},
                {"temperature": "hot"},
                {"top_p": 0},
                {"max_tokens": 0},
                {"max_tokens": 50_001},
                {"min_tokens": 17},
                {"n": 129},
                {"n": 41},
                {"n": 2, "temperature": 0},
                {"logprobs": 21},
                {"logprobs": 20, "n": 3, "max_tokens": 40_000},
                {"stop": list(map(str, range(65)))},
                {"stop": "a" * 257},
                {"stop": ""},
                {"stop_token_ids": [260]},
                {"logit_bias": {"260": 1}},
                {"logit_bias": {"a": 1}},
                {"prompt": ""},
                {"prompt": []},
                {"prompt": None},
                {"prompt": 5},
                {"prompt": [1.5]},
                {"prompt": [1, "a"]},
                {"prompt": ["a", [260]]},
                {"prompt": [5] * 50_000},
                {"prompt": "a" * 900_000},
                {"prompt": ["a"] * 129},
                {"stream": "maybe"},
                {"suffix": "a"},
                {"best_of": 2},
                {"truncate_prompt_tokens": 0},
                {"max_speculative_tokens": -1},
                {"lora_request": {"name": "a"}},
            ]
        ),
        *(
            ("chat/completions", fields)
            for fields in [
                {"messages": []},
                {"messages": "Hi"},
                {"messages": [{"content": "Hi"}]},
                {"messages": HI * 10_001},
                {
                    "messages": [
                        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
                    ]
                },
                {"tool_choice": "required"},
                {"tools": [{"type": "function", "function": {"name": "f g"}}]},
                {"tools": "f"},
                {"tool_choice": {"type": "function", "function": {"name": "f"}}},
                {"response_format": {"type": "xml"}},
                {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "thing"}}}},
                {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
                {"structured_outputs": {"regex": "("}},
                {"structured_outputs": {"regex": "a", "choice": ["a"]}},
                {"min_tokens": 2, "structured_outputs": {"regex": "a"}},
                {"messages": [*HI, {"role": "assistant", "tool_calls": [{"arguments": "{}"}]}]},
                {"chat_template": "{{ 1 }}"},
                {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
                {"top_logprobs": 2},
                {"max_completion_tokens": 0},
                {"echo": True},
            ]
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_named(server, route, fields):
    status, reply = call(server, f"/v1/{route}", {"prompt": "Hi", "messages": HI, "stream": True} | fields)
    error, field = reply["error"], next(iter(fields))
    assert (status, error["code"], error["type"], error["param"]) == (400, 400, "BadRequestError", field)
    assert field in error["message"] and len(error["message"]) < 400


def test_fields_that_ask_for_nothing_pass(server):
    idle = {
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "priority": 0,
        "user": "a",
        "n": None,
    }
    assert call(server, "/v1/chat/completions", {"messages": HI, "max_tokens": 1, **idle})[0] == 200


@pytest.mark.parametrize(
    ("body", "status", "says"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"prompt": "Hi", "top_p": NaN}', 400, "not valid JSON"),
        (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', 400, "UTF-8"),
        (b"[1]", 400, "object"),
        (b'{"a": ' + b"[" * 201 + b"]" * 201 + b"}", 400, "recursion limit"),
        (b" " * (2**20 + 1), 413, "limit"),
        ([b" " * 2**19] * 3, 413, "limit"),  # In chunks, without a declared length.
    ],
    ids=range(8),
)
def test_a_bad_body_is_refused(server, body, status, says):
    got, reply = call(server, "/v1/completions", body)
    assert got == status and says in reply["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_leaving_frees_it(server, stream):
    aborts = server.metrics()["vllm:request_success_total abort"]
    with start_raw(server, ENDLESS | {"n": 40, "stream": stream}):
        wait_for(lambda: server.metrics()["vllm:num_requests_waiting"] == 36)
        status, reply = call(server, "/v1/completions", {"prompt": "Hi"})
        assert status == 503 and "queue is full" in reply["error"]["message"]
    wait_for(server.is_idle, 5)
    assert server.metrics()["vllm:request_success_total abort"] == aborts + 40
    assert call(server, "/v1/completions", {"prompt": "Hi"})[0] == 200


def test_a_client_that_stops_reading_is_dropped(server):
    aborts = server.metrics()["vllm:request_success_total abort"]
    with start_raw(server, ENDLESS | {"stream": True, "logprobs": 20, "request_id": "a" * 128}):
        wait_for(lambda: server.metrics()["vllm:request_success_total abort"] == aborts + 1, 60)
        assert server.is_idle()


def test_metrics_and_the_log_count_what_replies_say(sdk, server):
    wait_for(server.is_idle)
    before, prompt = server.metrics(), "A confidential prompt, which is longer than two pages."
    replies = [
        sdk.completions.create(
            model="tiny", prompt=prompt, max_tokens=30, seed=1, extra_body={"ignore_eos": True}
        )
        for _ in range(2)
    ]
    gained = {
        name.removeprefix("vllm:"): value - before.get(name, 0) for name, value in server.metrics().items()
    }
    figures = [reply.metrics["speculative_decoding"] for reply in replies]
    for counter, key in (
        ("drafts", "spec_steps"),
        ("draft_tokens", "draft_tokens"),
        ("accepted_tokens", "accepted_draft_tokens"),
    ):
        assert gained[f"spec_decode_num_{counter}_total"] == sum(entry[f"num_{key}"] for entry in figures) > 0
    for counter in ("drafts", "accepted_tokens"):
        by_context = f"specjax:spec_decode_{counter}_by_context_total"
        assert gained[f"{by_context} 0"] == gained[f"spec_decode_num_{counter}_total"]
        assert gained[f"{by_context} 512"] == 0
    for position in range(3):
        beyond = sum(sum(entry["acceptance_histogram"][position + 1 :]) for entry in figures)
        assert gained[f"spec_decode_num_accepted_tokens_per_pos_total {position}"] == beyond
    assert (gained["prompt_tokens_total"], gained["generation_tokens_total"]) == (2 * len(prompt), 60)
    assert gained["prefix_cache_hits_total"] == replies[1].usage.prompt_tokens_details.cached_tokens == 48
    assert gained["request_success_total length"] == gained["time_to_first_token_seconds_count"] == 2
    parts = sum(gained[f"request_{name}_time_seconds_sum"] for name in ("queue", "prefill", "decode"))
    assert parts == pytest.approx(gained["e2e_request_latency_seconds_sum"])
    wait_for(lambda: re.search(r"Mean accepted length \d\.\d\d; by position( \d\.\d\d){3,}\.", server.log))
    assert "confidential" not in server.log and "secret" not in server.log


def test_the_dashboard_uses_metrics_that_exist(server):
    dashboard = json.loads((Path(__file__).parents[2] / "examples/serving/grafana.json").read_text())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
    # The tests of learning check the metrics that exist only with a learn_dir.
    used = set(re.findall(r"(?:vllm|specjax):(?!learn_)\w+", queries))
    assert len(used) > 10 and used <= {name.split()[0] for name in server.metrics()}
