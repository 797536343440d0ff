"""Both gRPC services, through the Python client, grpcurl and vLLM's stubs."""

import hashlib
import io
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
import tiny
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from served import wait_for
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto import vllm_engine_pb2_grpc
from smg_grpc_proto.generated import common_pb2
from transformers import AutoTokenizer

import specjax
from specjax_serving import Client
from specjax_serving.client import build_request
from specjax_serving.grpc_api.inference import Inference
from specjax_serving.v1 import inference_pb2 as pb
from specjax_serving.v1.inference_pb2_grpc import InferenceStub

KEY = {"metadata": [("authorization", "Bearer secret")], "timeout": 60}
ENDLESS = {"ignore_eos": True, "max_tokens": 40_000}
CHAT = [{"role": "user", "content": "Hi é"}]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "pick",
            "parameters": {"properties": {"side": {"enum": ["left", "right"]}}, "required": ["side"]},
        },
    }
]


@pytest.fixture
def client(server):
    with server.client() as connected:
        yield connected


@pytest.fixture
def engine(server):
    with server.channel() as channel:
        yield vllm_engine_pb2_grpc.VllmEngineStub(channel)


def refusal(call, *args, **options):
    with pytest.raises(grpc.RpcError) as caught:
        result = call(*args, **options)
        list(result if hasattr(result, "__next__") else [])
    return caught.value.code().name, caught.value.details()


def test_the_stubs_are_the_protos(tmp_path):
    root, name = Path(pb.__file__).parents[2], pb.DESCRIPTOR.name
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", f"-I{root}", f"-o{tmp_path}/set", name], check=True
    )
    [fresh] = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for field in (field for message in fresh.message_type for field in message.field):
        field.ClearField("json_name")
    for field in (
        field for message in fresh.message_type for nested in message.nested_type for field in nested.field
    ):
        field.ClearField("json_name")
    assert fresh == descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    assert set(pb.Sampling.DESCRIPTOR.fields_by_name) == specjax.SamplingParams.model_fields.keys() - {
        "detokenize"  # As in vLLM, only the library has this field.
    }


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("Hi", {}),
        ("Hi", {"raw": True, "repetition_penalty": 1.3, "logit_bias": {70: 3}, "stop_token_ids": [70]}),
        ([{"role": "system", "content": "Be"}], {"chat_template_kwargs": {"speaker": "é"}, "min_p": 0.1}),
        (tiny.random_tokens(40), {"n": 3, "logprobs": 2, "top_k": 0}),
    ],
)
def test_both_calls_give_the_offline_result(client, offline, prompt, options):
    options = {"seed": 2**40, "max_tokens": 50, **options}
    right = offline(tiny.ids(prompt) if isinstance(prompt[0], int) else prompt, **options)
    right = right if isinstance(right, list) else [right]
    whole, stream = client.generate(prompt, **options), list(client.stream(prompt, **options))
    for done, output in zip(right, whole.outputs, strict=True):
        pieces = [piece for reply in stream for piece in reply.outputs if piece.index == done.index]
        assert "".join(piece.text for piece in pieces) == output.text == done.text
        assert [token for piece in pieces for token in piece.token_ids] == output.token_ids == done.token_ids
        assert [entry for piece in pieces for entry in piece.logprobs] == list(output.logprobs)
        assert [piece.finish_reason for piece in pieces] == [0] * (len(pieces) - 1) + [output.finish_reason]
        assert pb.FinishReason.Name(output.finish_reason) == f"FINISH_REASON_{done.finish_reason.upper()}"
        assert (output.stop_token_id or None) == done.stop_reason
        if done.logprobs:
            assert sum(entry.token.logprob for entry in output.logprobs) == pytest.approx(
                done.cumulative_logprob
            )
            assert {tuple(top.rank for top in entry.top) for entry in output.logprobs} == {(1, 2)}
    assert [reply.HasField("usage") for reply in stream] == [False] * (len(stream) - 1) + [True]
    assert (
        stream[-1].usage.output_tokens
        == whole.usage.output_tokens
        == sum(len(done.token_ids) for done in right)
    )


def test_a_request_can_cap_its_drafts(client):
    before = client.statistics()
    outputs = [
        client.generate("Hi", seed=0, max_tokens=60, ignore_eos=True, max_speculative_tokens=cap).outputs[0]
        for cap in (0, 1, 9)
    ]
    off, one, full = (output.speculation for output in outputs)
    assert len({output.text for output in outputs}) == 1
    assert off.num_drafts == 0 and one.num_draft_tokens == one.num_drafts > 0
    assert (
        full.per_position_acceptance_rate[2] > 0 and full.mean_accepted_length > one.mean_accepted_length > 1
    )
    after = client.statistics()
    assert (after.model, after.num_speculative_tokens, after.output_tokens) == (
        "tiny",
        15,  # The most that automatic N may choose.
        before.output_tokens + 180,
    )
    assert after.speculation.num_drafts == before.speculation.num_drafts + one.num_drafts + full.num_drafts


def test_prompt_logprobs_over_both_services(client, engine, oracle):
    tokens = tiny.random_tokens(50)
    right = oracle(tiny.torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()[range(49), tokens[1:]]
    ours = client.generate(tokens, prompt_logprobs=0, max_tokens=1).prompt_logprobs
    assert [entry.token.logprob for entry in ours] == pytest.approx(right, abs=1e-3)
    params = {"prompt_logprobs": 2, "max_tokens": 9, "n": 2}
    replies = engine.Generate(
        vllm.GenerateRequest(tokenized={"input_ids": tokens}, sampling_params=params, stream=True), **KEY
    )
    scored = [reply.chunk.input_logprobs for reply in replies if reply.chunk.HasField("input_logprobs")]
    assert len(scored) == 2
    for first, *rest in (entry.token_logprobs for entry in scored):
        assert not first.HasField("value") and [entry.value for entry in rest] == pytest.approx(
            right, abs=1e-3
        )


def test_score_gives_the_logprobs_of_transformers(client, oracle):
    tokens = tiny.random_tokens(50)
    right = oracle(tiny.torch.tensor([tokens])).logits[0, :-1].log_softmax(-1).numpy()
    own = right[range(49), tokens[1:]]
    for _ in range(2):  # The second call finds the prompt in the prefix cache.
        scored = client.score(tokens)
        assert scored.token_ids == tokens and scored.cumulative_logprob == pytest.approx(own.sum(), abs=1e-2)
        assert [entry.token.logprob for entry in scored.prompt_logprobs] == pytest.approx(own, abs=1e-3)
        assert not any(entry.top for entry in scored.prompt_logprobs)
    positions = client.score(tokens, prompt_logprobs=2).prompt_logprobs
    assert [entry.top[0].token_id for entry in positions] == list(right.argmax(-1))
    assert [entry.token.rank for entry in positions] == list((right >= own[:, None]).sum(-1))
    assert not client.score(tokens[:1]).prompt_logprobs


def test_tokens_are_those_of_transformers(client, model):
    tokenizer = AutoTokenizer.from_pretrained(model)

    def chat_ids(**options):
        text = tokenizer.apply_chat_template(CHAT, tokenize=False, **options)
        return tokenizer.encode(text, add_special_tokens=False)

    reply = client.tokenize("Hi é", return_token_strs=True)
    assert reply.token_ids == client.score("Hi é").token_ids == tokenizer.encode("Hi é")
    assert (reply.token_strs[:2], reply.max_model_len) == (["H", "i"], client.statistics().max_model_len)
    assert client.tokenize(CHAT).token_ids == chat_ids(add_generation_prompt=True)
    assert client.score(CHAT).token_ids == chat_ids(add_generation_prompt=False)
    options = {"tools": TOOLS, "chat_template_kwargs": {"speaker": "é"}}
    used = client.generate(CHAT, max_tokens=1, **options).usage.prompt_tokens
    assert len(client.tokenize(CHAT, **options).token_ids) == used
    ids = [*reply.token_ids, tiny.EOS]
    assert client.detokenize(ids).text == "Hi é" + tokenizer.eos_token
    assert client.detokenize(ids, skip_special_tokens=True).text == "Hi é"
    assert not client.tokenize("").token_ids and client.detokenize([]).text == ""


def test_every_response_has_the_requests_id(client):
    def ids(**options):
        replies = [
            client.generate("Hi", max_tokens=1, **options),
            client.score("Hi", **options),
            client.tokenize("Hi", **options),
            client.detokenize([1], **options),
            *client.stream("Hi", max_tokens=40, ignore_eos=True, n=2, **options),
        ]
        return {reply.request_id for reply in replies}

    assert ids(request_id="é 1") == {"é 1"}
    assert len(ids() - {""}) == 5


def test_a_prompt_is_truncated_on_either_side(client):
    tokens, options = tiny.random_tokens(30), {"seed": 0, "max_tokens": 9}
    for side, kept in ((None, tokens[-7:]), ("left", tokens[-7:]), ("right", tokens[:7])):
        cut = {"truncate_prompt_tokens": 7, "truncation_side": side}
        ours, right = (client.generate(tokens, **cut, **options), client.generate(kept, **options))
        assert ours.outputs[0].token_ids == right.outputs[0].token_ids and ours.usage.prompt_tokens == 7
        assert client.score(tokens, **cut).token_ids == kept


def test_a_requests_options_reach_its_query():
    loaded = SimpleNamespace(tokenizer=None, layout=SimpleNamespace(vocab_size=9))
    service = SimpleNamespace(model=SimpleNamespace(loaded=loaded))
    plain = Inference(service)._query(build_request("Hi"), stream=False)
    assert (plain.cache_salt, plain.priority, plain.sampling) == (None, 0, {})
    sampling = {"allowed_token_ids": [3, 4], "bad_words": "no", "thinking_token_budget": 0}
    query = Inference(service)._query(build_request("Hi", cache_salt="a", priority=-2, **sampling), False)
    params = specjax.SamplingParams(**query.sampling)
    assert (query.cache_salt, query.priority, params.thinking_token_budget) == ("a", -2, 0)
    assert (list(params.allowed_token_ids), list(params.bad_words)) == ([3, 4], ["no"])


def test_the_pieces_of_a_streamed_call_join_to_the_whole_call(client):
    options = {"seed": 2, "max_tokens": 400, "tools": TOOLS, "tool_choice": TOOLS[0]}
    options["chat_template_kwargs"] = {"speaker": "</think>"}
    outputs = [reply.outputs[0] for reply in client.stream(CHAT, **options)]
    [call] = [call for output in outputs for call in output.tool_calls]
    pieces = [piece for output in outputs for piece in output.tool_call_deltas]
    assert "".join(piece.arguments for piece in pieces) == call.arguments
    assert [piece.name for piece in pieces if piece.HasField("name")] == [pieces[0].name] == ["pick"]
    assert {(piece.index, piece.id) for piece in pieces} == {(0, call.id)}
    [whole] = client.generate(CHAT, **options).outputs
    assert whole.tool_calls[0].arguments == call.arguments and not whole.tool_call_deltas


@pytest.mark.parametrize(
    ("method", "given", "options", "code", "says"),
    [
        ("score", "", {}, "INVALID_ARGUMENT", "text"),
        ("score", [260], {}, "INVALID_ARGUMENT", "tokens"),
        ("score", [1] * 50_000, {}, "INVALID_ARGUMENT", "maximum context length"),
        ("score", "Hi", {"prompt_logprobs": 21}, "INVALID_ARGUMENT", "prompt_logprobs"),
        ("score", "Hi", {"model": "other"}, "NOT_FOUND", "other"),
        ("tokenize", [{"role": "", "content": "Hi"}], {}, "INVALID_ARGUMENT", "chat"),
        ("tokenize", "Hi", {"model": "other"}, "NOT_FOUND", "other"),
        ("detokenize", [260], {}, "INVALID_ARGUMENT", "token_ids"),
        ("detokenize", [1] * 50_001, {}, "INVALID_ARGUMENT", "token_ids"),
        ("detokenize", [1], {"model": "other"}, "NOT_FOUND", "other"),
    ],
    ids=range(10),
)
def test_scoring_and_tokenizing_refuse_a_mistake(client, method, given, options, code, says):
    status, message = refusal(getattr(client, method), given, **options)
    assert status == code and says in message


def test_the_client_refuses_what_it_cannot_send(client):
    for call, given, options, says in (
        (client.generate, "Hi", {"allowed_token_ids": []}, "allowed_token_ids is empty"),
        (client.generate, "Hi", {"truncation_side": "top"}, '"left" or "right"'),
        (client.generate, "Hi", {"priority": "high"}, "priority"),
        (client.generate, "Hi", {"tools": ["f"]}, "Each of tools"),
        (client.score, "Hi", {"temperature": 0}, "Unknown setting 'temperature'"),
        (client.tokenize, [1], {}, "a list of messages"),
        (client.detokenize, [-1], {}, "token_ids"),
    ):
        with pytest.raises(specjax.InputError, match=says):
            call(given, **options)


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        ("", {}, "text"),
        ([], {}, "tokens"),
        ([260], {}, "tokens"),
        ([{"role": "", "content": "Hi"}], {}, "chat"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"max_tokens": 0}, "max_tokens"),
        ("Hi", {"n": 2**32 - 1}, "n="),
        ("Hi", {"stop": ["a"] * 100_000}, "stop"),
        ("Hi", {"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
        ("Hi", {"chat_template_kwargs": [1]}, "chat_template_kwargs"),
        ("Hi", {"request_id": "a" * 129}, "request_id"),
        ("Hi", {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ("Hi", {"truncation_side": 3}, "truncation_side"),
        ("Hi", {"allowed_token_ids": range(1000)}, "allowed_token_ids"),
        ("Hi", {"bad_words": [""]}, "bad_words"),
        ("Hi", {"thinking_token_budget": -2}, "thinking_token_budget"),
    ],
    ids=range(16),
)
def test_a_bad_field_is_named(client, prompt, options, field):
    for call in (client.generate, client.stream):
        code, message = refusal(call, prompt, **options)
        assert code == "INVALID_ARGUMENT" and field in message


def test_other_refusals(client, server):
    assert refusal(client.generate, "a" * 2**20)[0] == "RESOURCE_EXHAUSTED"
    assert refusal(client.generate, "Hi", model="other")[0] == "NOT_FOUND"
    for options, says in (({"temprature": 1}, "temperature"), ({"max_tokens": -1}, "max_tokens")):
        with pytest.raises(specjax.InputError, match=says):
            client.generate("Hi", **options)
    for key in (None, "wrong"):
        with Client(server.address, api_key=key) as stranger:
            calls = stranger.generate, stranger.stream, stranger.score, stranger.tokenize
            assert {refusal(call, "Hi")[0] for call in calls} == {"UNAUTHENTICATED"}
    with server.channel() as channel:
        assert refusal(InferenceStub(channel).Generate, pb.GenerateRequest(), **KEY)[0] == "INVALID_ARGUMENT"
        for name in ("", "specjax.v1.Inference", "vllm.grpc.engine.VllmEngine"):
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
            assert reply.status == reply.SERVING


def test_deadlines_cancellation_and_abort_free_the_request(client, engine, server):
    aborts = server.metrics()["vllm:request_success_total abort"]
    assert refusal(client.generate, "Hi", timeout=0.5, **ENDLESS)[0] == "DEADLINE_EXCEEDED"
    wait_for(server.is_idle, 2)
    stream = client.stream("Hi", **ENDLESS)
    next(stream)
    assert client.statistics().kv_cache_usage > 0
    stream.close()
    wait_for(server.is_idle, 2)
    replies = engine.Generate(
        vllm.GenerateRequest(request_id="a", text="Hi", sampling_params=ENDLESS, stream=True), **KEY
    )
    next(replies)
    assert engine.GetLoads(vllm.GetLoadsRequest(), **KEY).loads[0].num_running_reqs == 1
    engine.Abort(vllm.AbortRequest(request_ids=["unknown", "a"]), **KEY)
    assert list(replies)[-1].complete.finish_reason == "abort"
    assert server.is_idle() and server.metrics()["vllm:request_success_total abort"] == aborts + 3


def test_a_client_that_stops_reading_is_dropped_and_holds_nobody_up(server, client):
    aborts = server.metrics()["vllm:request_success_total abort"]
    with server.channel(options=[("grpc.http2.bdp_probe", 0)]) as channel:
        call = InferenceStub(channel).GenerateStream(build_request("Hi", logprobs=20, **ENDLESS), **KEY)
        next(call)
        assert client.generate("Hi", max_tokens=5).outputs[0].finish_reason
        wait_for(lambda: server.metrics()["vllm:request_success_total abort"] == aborts + 1)
        assert refusal(lambda: call) == ("DEADLINE_EXCEEDED", "The client read nothing for 2 s.")


def test_vllms_service_generates_ids_without_the_models_defaults(engine, offline):
    options = {"seed": 5, "max_tokens": 40, "ignore_eos": True, "logprobs": 2}
    stop = offline("Hi", raw=True, top_k=0, **options).token_ids[20]
    options["stop_token_ids"] = [stop]
    right = offline("Hi", raw=True, top_k=0, **options)
    assert right.token_ids != offline("Hi", raw=True, **options).token_ids
    [whole] = engine.Generate(vllm.GenerateRequest(text="Hi", sampling_params=options), **KEY)
    done = whole.complete
    assert (done.output_ids, done.finish_reason, done.matched_token_id) == (right.token_ids, "stop", stop)
    assert sum(done.output_logprobs.token_logprobs) == pytest.approx(right.cumulative_logprob)
    assert done.prompt_tokens == 2 and done.spec_draft_tokens > done.spec_accepted_tokens > 0
    *chunks, last = engine.Generate(
        vllm.GenerateRequest(text="Hi", sampling_params=options, stream=True), **KEY
    )
    assert [token for reply in chunks for token in reply.chunk.token_ids] == right.token_ids
    assert sum(reply.chunk.completion_tokens for reply in chunks) == len(right.token_ids)
    assert last.complete.output_ids == chunks[-1].chunk.token_ids


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"sampling_params": {"json_schema": ""}}, "json_schema"),
        ({"sampling_params": {"structural_tag": "{}"}}, "structural_tag"),
        ({"sampling_params": {"logprobs": -1}}, "logprobs"),
        ({"mm_inputs": {"im_token_id": 1}}, "mm_inputs"),
        ({"kv_transfer_params_json": "{}"}, "kv_transfer_params_json"),
        ({"data_parallel_rank": 1}, "data_parallel_rank"),
    ],
)
def test_vllms_service_refuses_what_it_cannot_honour(engine, fields, field):
    code, message = refusal(engine.Generate, vllm.GenerateRequest(text="Hi", **fields), **KEY)
    assert code == "INVALID_ARGUMENT" and field in message


def test_vllms_service_describes_the_model(engine, client, model):
    info = engine.GetModelInfo(vllm.GetModelInfoRequest(), **KEY)
    assert (info.served_model_name, info.vocab_size, info.eos_token_ids) == ("tiny", tiny.VOCAB, [tiny.EOS])
    assert json.loads(info.default_sampling_params_json) == {"top_k": 40}
    pieces = list(engine.GetTokenizer(common_pb2.GetTokenizerRequest(), **KEY))
    data = b"".join(piece.data for piece in pieces)
    assert pieces[-1].sha256 == hashlib.sha256(data).hexdigest()
    assert set(zipfile.ZipFile(io.BytesIO(data)).namelist()) == {path.name for path in model.iterdir()} - {
        "model.safetensors"
    }
    cached = []
    for _ in range(2):
        assert engine.FlushCache(common_pb2.FlushCacheRequest(), **KEY).success
        cached += [client.generate([9] * 20, max_tokens=1).usage.cached_tokens for _ in range(2)]
    assert cached == [0, 16, 0, 16]
    assert refusal(engine.Embed, vllm.EmbedRequest(), **KEY)[0] == "UNIMPLEMENTED"


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_through_reflection(server, offline):
    def grpcurl(method, *options):
        command = [
            "grpcurl",
            "-plaintext",
            "-H",
            "authorization: Bearer secret",
            *options,
            server.address,
            method,
        ]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert {"specjax.v1.Inference", "vllm.grpc.engine.VllmEngine", "grpc.health.v1.Health"} < set(
        grpcurl("list").split()
    )
    request = {"text": "Hi", "sampling": {"temperature": 0, "max_tokens": 9}}
    reply = json.loads(grpcurl("specjax.v1.Inference/Generate", "-d", json.dumps(request)))
    assert reply["outputs"][0]["text"] == offline("Hi", temperature=0, max_tokens=9).text
    assert json.loads(grpcurl("vllm.grpc.engine.VllmEngine/HealthCheck"))["healthy"]
