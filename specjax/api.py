"""`LLM` and `generate`."""

from __future__ import annotations

import functools
import gc
import os
import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from specjax.checkpoint.messages import Message
from specjax.config import EngineConfig, SamplingParams
from specjax.engine import Engine, Request, model_spec
from specjax.engine.requests.prompts import Encoded, encode_prompt, is_batch, is_conversation
from specjax.engine.startup.devices import refuse_forked_process
from specjax.engine.threads.drivers import Inline, Threaded
from specjax.errors import GenerationError, InputError, suggest
from specjax.outputs import Delta, RequestOutput
from specjax.progress import progress_bar
from specjax.replies.tools import Tools

Prompt = str | Mapping[str, Any]  # Text, {"prompt": text} or {"prompt_token_ids": [...]}.
Conversation = Sequence[Message]
Tool = Mapping[str, Any]  # In OpenAI's form.
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model, and its drafter if there is one. Threads that share it are batched together.

    Args:
        model: A Hugging Face id or folder.
        speculative_config: vLLM's object, as a dict or as text.
        **settings: `dtype`, `quantization`, `max_model_len`, `max_num_seqs` and the others that
            `docs/usage.md` lists.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        speculative_config: Mapping[str, Any] | str | None = None,
        **settings: Any,
    ) -> None:
        config = EngineConfig.of(model=model, speculative_config=speculative_config, **settings)
        engines = [Engine(loaded) for loaded in model_spec(config).load()]
        self._engine, self._loaded = engines[0], engines[0].loaded  # It prepares the requests of all.
        self._own_driver = Inline(self._engine) if len(engines) == 1 else Threaded(engines)

    @property
    def _driver(self) -> Inline | Threaded:
        refuse_forked_process()
        return self._own_driver

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Tool | None = None,
        parallel_tool_calls: bool = True,
    ) -> list[RequestOutput]:
        """Continue raw text or token ids. The results are in the order of the prompts."""
        offered = Tools.parse(tools, tool_choice, parallel_tool_calls)
        batch: Any = prompts if is_batch(prompts) else [prompts]
        return self._run(self._encode(batch, offered), sampling_params, use_tqdm, offered)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Tool | None = None,
        parallel_tool_calls: bool = True,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        batch: Any = messages if is_batch(messages) else [messages]
        if not batch or not all(map(is_conversation, batch)):
            raise InputError('chat takes a list of messages, such as [{"role": "user", "content": "Hello"}].')
        offered = Tools.parse(tools, tool_choice, parallel_tool_calls)
        encoded = self._encode(batch, offered, chat_template_kwargs)
        return self._run(encoded, sampling_params, use_tqdm, offered)

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Tool | None = None,
        parallel_tool_calls: bool = True,
    ) -> Generator[Delta, None, None]:
        """Yield the output of raw text, ids or a conversation as it comes. Closing it aborts the request."""
        deltas: deque[Delta] = deque()
        offered = Tools.parse(tools, tool_choice, parallel_tool_calls)
        tokens = encode_prompt(self._loaded.tokenizer, prompt, chat_template_kwargs, tools=offered).token_ids
        [params] = self._params_for(1, sampling_params)
        return self._stream(self._engine.prepare(tokens, params, deltas.append, offered), deltas)

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own defaults, which apply when a call gives no parameters."""
        return SamplingParams(**self._loaded.sampling_defaults)

    def warm_up(self) -> None:
        """Compile for every batch size now. Otherwise each is compiled when it first occurs."""
        self._driver.on_each(Engine.warm_up)

    def reset_prefix_cache(self) -> None:
        self._driver.on_each(Engine.reset_prefix_cache)

    def _encode(
        self, prompts: Any, tools: Tools | None, options: Mapping[str, Any] | None = None, chat: bool = False
    ) -> list[Encoded]:
        tokenizer = self._loaded.tokenizer
        return [encode_prompt(tokenizer, prompt, options, as_chat=chat, tools=tools) for prompt in prompts]

    def _params_for(self, count: int, given: Params) -> Sequence[SamplingParams]:
        if given is None or isinstance(given, SamplingParams):
            return [given or self.get_default_sampling_params()] * count
        if not isinstance(given, Sequence) or not all(isinstance(item, SamplingParams) for item in given):
            raise InputError(
                f"sampling_params must be a SamplingParams or a list of them, not {given!r:.80}."
            )
        if len(given) != count:
            raise InputError(
                f"There are {count} prompts but {len(given)} SamplingParams. Give one, or one for each."
            )
        return given

    def _run(
        self, prompts: list[Encoded], given: Params, show_progress: bool, tools: Tools | None
    ) -> list[RequestOutput]:
        requests, all_params = [], self._params_for(len(prompts), given)
        for index, (prompt, params) in enumerate(zip(prompts, all_params, strict=True)):
            try:
                requests.append(self._engine.prepare(prompt.token_ids, params, tools=tools))
                requests[-1].prompt_text = prompt.text
            except InputError as error:
                where = f"prompts[{index}]: " if len(prompts) > 1 else ""
                raise InputError(f"{where}{error}", error.field) from None
        with (
            self._submitted(requests),
            progress_bar("Generating", len(requests), show_progress and len(requests) > 1) as advance,
        ):
            for request in requests:
                self._driver.wait(functools.partial(getattr, request, "finished"))
                advance(1)
        results = [request.result() for request in requests]
        try:
            for request in requests:
                request.check()
        except GenerationError as error:
            error.outputs = results
            raise
        return results

    def _stream(self, request: Request, deltas: deque[Delta]) -> Generator[Delta, None, None]:
        with self._submitted([request]):
            unfinished = len(request.samples)
            while unfinished:
                self._driver.wait(lambda: bool(deltas))
                delta = deltas.popleft()
                if delta.finish_reason == "abort":
                    request.check()
                unfinished -= delta.completion is not None
                yield delta

    @contextmanager
    def _submitted(self, requests: list[Request]) -> Iterator[None]:
        self._driver.submit(requests)
        try:
            yield
        finally:
            for request in requests:
                if not request.finished:
                    self._driver.abort(request)


_last: tuple[dict[str, Any], LLM] | None = None
_last_lock = threading.Lock()


def _keep_loaded(model: str | os.PathLike[str], settings: dict[str, Any]) -> LLM:
    global _last
    refuse_forked_process()  # The parent may have held the lock.
    config = EngineConfig.of(model=model, **settings).model_dump(exclude_unset=True)
    with _last_lock:
        if _last is None or _last[0] != config:
            _last = None
            gc.collect()  # The device may not have room for two models.
            _last = config, LLM(**config)
        return _last[1]


def generate(
    model: str | os.PathLike[str],
    prompt: Any,
    *,
    raw: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    tools: Sequence[Tool] | None = None,
    tool_choice: str | Tool | None = None,
    parallel_tool_calls: bool = True,
    **options: Any,
) -> Any:
    """Answer a prompt in one call. The model stays loaded until a call asks for another.

    Args:
        model: A Hugging Face id or folder.
        prompt: Text, a list of messages, or a list of either.
        raw: Continue text as it is, instead of putting it through the chat template.
        chat_template_kwargs: Options of the template, such as `enable_thinking`.
        tools: Functions that the model may call, with `tool_choice` and `parallel_tool_calls`, as OpenAI's.
        **options: `speculative_config`, any other setting of `LLM`, and any field of `SamplingParams`.
            The model's own sampling defaults apply, and `max_tokens` is the rest of the context.

    Returns:
        A `Completion`, or a list of them if `n` is above 1. For a list of prompts, a list of those.
    """
    sampling_names = {*SamplingParams.model_fields, *SamplingParams.unsupported}
    known = sampling_names | {*EngineConfig.model_fields, *EngineConfig.ignored, *EngineConfig.unsupported}
    own = {"raw", "chat_template_kwargs", "tools", "tool_choice", "parallel_tool_calls"}
    for name in options.keys() - known:
        raise InputError(f"Unknown setting {name!r}. {suggest(name, known | own)}")
    sampling = {name: options.pop(name) for name in options.keys() & sampling_names}
    SamplingParams.of(**{"max_tokens": None, **sampling})  # A mistake should not wait for the model to load.
    offered = Tools.parse(tools, tool_choice, parallel_tool_calls)
    llm = _keep_loaded(model, options)
    params = llm._loaded.sampling_params(sampling)
    batch = prompt if is_batch(prompt) else [prompt]
    outputs = llm._run(llm._encode(batch, offered, chat_template_kwargs, chat=not raw), params, True, offered)
    results = [done.outputs if params.n > 1 else done.outputs[0] for done in outputs]
    return results if is_batch(prompt) else results[0]
