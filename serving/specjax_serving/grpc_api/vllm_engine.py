"""vLLM's gRPC service, `vllm.grpc.engine.VllmEngine`, through which the SMG gateway drives a server.

The gateway tokenizes prompts and parses replies itself, so replies here consist of token ids.
"""

from __future__ import annotations

import datetime
import hashlib
import io
import json
import time
import zipfile
from pathlib import Path
from typing import Any

import grpc
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import common_pb2

import specjax
from specjax.outputs import Delta, Logprobs
from specjax_kernels import PAGE_SIZE
from specjax_serving.errors import NotFound, unsupported
from specjax_serving.generation import Generation, likeliest
from specjax_serving.grpc_api.calls import Context, rpc, write
from specjax_serving.model import Prompt, Query
from specjax_serving.service import Service

# The fields of a request that specjax honours. Any other field is refused by name.
_SUPPORTED = {"request_id", "tokenized", "text", "sampling_params", "stream", "data_parallel_rank"}
_NO_EFFECT = {"spaces_between_special_tokens"}
# The sampling defaults that the gateway is told about, and then applies itself.
_ADVERTISED = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
_TOKENIZER_FILES = (
    "tokenizer*",
    "tekken.json",
    "*config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template*",
    "vocab.json",
    "merges.txt",
)
_CHUNK_BYTES = 64 << 10


class VllmEngine:
    """The handlers of the service's calls. `_names` has the request id of each open call, for `Abort`."""

    def __init__(self, service: Service) -> None:
        self._service, self._version = service, specjax.__version__
        self._names: dict[Generation, str] = {}

    @rpc
    async def Generate(self, request: Any, context: Context) -> None:
        async with self._service.generate(_query(request)) as generation:
            self._names[generation], begun = request.request_id, set()
            try:
                async for delta in generation:
                    if request.stream:
                        chunk = _fields(generation, delta, with_prompt=delta.index not in begun)
                        begun.add(delta.index)
                        response = pb.GenerateResponse(chunk={"token_ids": delta.token_ids, **chunk})
                        await write(self._service, context, response)
                    if delta.completion:
                        await write(self._service, context, _complete(generation, delta, not request.stream))
            finally:
                del self._names[generation]

    @rpc
    async def Abort(self, request: Any, context: Context) -> Any:
        names = set(request.request_ids) - {""}
        for generation, name in self._names.items():
            if name in names:
                generation.abort()
        return pb.AbortResponse()

    @rpc
    async def HealthCheck(self, request: Any, context: Context) -> Any:
        not_ready = self._service.not_ready
        return pb.HealthCheckResponse(healthy=not_ready is None, message=not_ready or "Ready.")

    @rpc
    async def FlushCache(self, request: Any, context: Context) -> Any:
        self._service.reset_prefix_cache()
        return common_pb2.FlushCacheResponse(success=True)

    @rpc
    async def GetModelInfo(self, request: Any, context: Context) -> Any:
        model = self._service.model
        loaded, config = model.loaded, model.loaded.files.config
        return pb.GetModelInfoResponse(
            model_path=loaded.config.model,
            tokenizer_path=loaded.tokenizer_files.name,
            served_model_name=model.names[0],
            is_generation=True,
            max_context_length=model.max_len,
            max_req_input_len=model.max_len - 1,
            vocab_size=loaded.layout.vocab_size,
            model_type=config.get("model_type"),
            architectures=config.get("architectures"),
            eos_token_ids=sorted(model.engine.inputs.eos_ids),
            default_sampling_params_json=json.dumps(
                {k: v for k, v in model.defaults.items() if k in _ADVERTISED}
            ),
            **{
                name: config[name]
                for name in ("pad_token_id", "bos_token_id")
                if isinstance(config.get(name), int)
            },
        )

    @rpc
    async def GetServerInfo(self, request: Any, context: Context) -> Any:
        model = self._service.model
        now = self._service.metrics.snapshot()
        return pb.GetServerInfoResponse(
            server_type="vllm-grpc",
            active_requests=now.running + now.waiting,
            uptime_seconds=time.time() - self._service.started,
            data_parallel_size=len(model.engines),
            block_size=PAGE_SIZE,
            max_num_seqs=model.loaded.layout.num_slots,
        )

    @rpc
    async def GetLoads(self, request: Any, context: Context) -> Any:
        slots = self._service.model.loaded.layout.num_slots
        loads = [
            pb.SchedulerLoad(
                dp_rank=rank,
                num_running_reqs=load.running,
                num_waiting_reqs=load.waiting,
                num_total_reqs=load.running + load.waiting,
                num_used_tokens=load.used_pages * PAGE_SIZE,
                max_total_num_tokens=load.pages * PAGE_SIZE,
                token_usage=load.used_pages / load.pages,
                max_running_requests=slots,
            )
            for rank, load in enumerate(worker.load for worker in self._service.replicas.workers)
            if not request.HasField("dp_rank") or request.dp_rank == rank
        ]
        now = datetime.datetime.now(datetime.UTC).isoformat()
        return pb.GetLoadsResponse(
            timestamp=now, version=self._version, dp_rank_count=len(loads), loads=loads
        )

    @rpc
    async def GetTokenizer(self, request: Any, context: Context) -> None:
        """Stream a zip archive of the tokenizer's files. The last chunk carries the archive's SHA-256."""
        loaded = self._service.model.loaded
        if loaded.tokenizer is None:
            raise NotFound("This model has no tokenizer.")
        archive = await self._service.in_thread(_zip_tokenizer, loaded.tokenizer_files.folder)
        for start in range(0, len(archive), _CHUNK_BYTES):
            digest = hashlib.sha256(archive).hexdigest() if start + _CHUNK_BYTES >= len(archive) else None
            piece = common_pb2.GetTokenizerChunk(data=archive[start : start + _CHUNK_BYTES], sha256=digest)
            await write(self._service, context, piece)

    def __getattr__(self, name: str) -> Any:
        """Answer every other call with UNIMPLEMENTED.

        That covers embeddings, profiles, KV events, and whatever a later release of the protocol adds.
        """

        async def refuse(request: Any, context: Context) -> None:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, f"specjax does not support {name}.")

        return refuse


def _zip_tokenizer(folder: Path) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        paths = {path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()}
        for path in sorted(paths):
            archive.write(path, path.name)
    return buffer.getvalue()


def _query(request: Any) -> Query:
    """Convert the gateway's request to a `Query`.

    Protobuf does not list a plain number that is left at zero, so such a field gets its default.
    """
    for field, _ in request.ListFields():
        if field.name not in _SUPPORTED:
            raise unsupported(field.name)
    rank = request.data_parallel_rank if request.HasField("data_parallel_rank") else None
    given = {
        field.name: value
        for field, value in request.sampling_params.ListFields()
        if field.name not in _NO_EFFECT
    }
    if constraint := request.sampling_params.WhichOneof("constraint"):
        if constraint == "structural_tag":
            raise unsupported(constraint)
        value, name = given.pop(constraint), "json" if constraint == "json_schema" else constraint
        if value is not False:
            given["structured_outputs"] = {name: value.choices if name == "choice" else value}
    at_once = given.pop("grammar_from_first_token", False)
    truncate_to = given.pop("truncate_prompt_tokens", None)
    if request.HasField("tokenized"):
        prompt = Prompt("tokenized", ids=request.tokenized.input_ids, truncate_to=truncate_to)
    else:
        prompt = Prompt("text", text=request.text, truncate_to=truncate_to)
    return Query(
        [prompt],
        {"skip_special_tokens": False, **given},
        stream=request.stream,
        use_defaults=False,
        rank=rank,
        may_think=bool(constraint) and not at_once,  # The gateway parses replies itself.
        constraint_field=constraint or "",
    )


def _fields(generation: Generation, delta: Delta, with_prompt: bool) -> dict[str, Any]:
    """Return the fields that a streamed chunk and a `complete` message have in common."""
    [request], params = generation.requests, generation.params
    fields: dict[str, Any] = {
        "index": delta.index,
        "prompt_tokens": len(request.prompt),
        "cached_tokens": request.num_cached_tokens,
        "completion_tokens": len(delta.token_ids),
    }
    if delta.logprobs:
        values = [
            scores[token].logprob for token, scores in zip(delta.token_ids, delta.logprobs, strict=True)
        ]
        top = [_top(scores, params.logprobs) for scores in delta.logprobs] if params.logprobs else None
        fields["output_logprobs"] = pb.OutputLogProbs(
            token_ids=delta.token_ids, token_logprobs=values, top_logprobs=top
        )
    if with_prompt and params.prompt_logprobs is not None:
        fields["input_logprobs"] = scored = pb.InputLogProbs()
        # An abort can leave the logprobs shorter than the prompt.
        for token, scores in zip(request.prompt, request.prompt_logprobs, strict=False):
            scored.token_ids.append(token)
            scored.token_logprobs.add(value=scores[token].logprob if scores else None)
            if params.prompt_logprobs:
                scored.top_logprobs.append(_top(scores or {}, params.prompt_logprobs))
    return fields


def _top(scores: Logprobs, count: int) -> Any:
    best = likeliest(scores, count)
    return pb.TopLogProbs(token_ids=[token for token, _ in best], values=[score.logprob for _, score in best])


def _complete(generation: Generation, delta: Delta, with_prompt: bool) -> Any:
    """Build a sample's final message.

    In a stream it repeats only the last chunk's tokens, as vLLM's does, since the gateway adds the chunks up.
    """
    done = delta.completion
    assert done is not None
    matched = "matched_stop_str" if isinstance(done.stop_reason, str) else "matched_token_id"
    return pb.GenerateResponse(
        complete=pb.GenerateComplete(
            output_ids=delta.token_ids,
            finish_reason=done.finish_reason,
            spec_accepted_tokens=done.stats.num_accepted_tokens,
            spec_draft_tokens=done.stats.num_draft_tokens,
            **{matched: done.stop_reason},
            **_fields(generation, delta, with_prompt),
        )
    )
