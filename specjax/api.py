"""The library's entry points: the `LLM` class, and the `generate` function that wraps it."""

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
from specjax.errors import GenerationError, InputError, locate, suggest
from specjax.outputs import Delta, RequestOutput
from specjax.progress import progress_bar
from specjax.replies.tools import Tools

Prompt = str | Mapping[str, Any]  # Text, {"prompt": text} or {"prompt_token_ids": [...]}.
Conversation = Sequence[Message]
Tool = Mapping[str, Any]  # A tool in OpenAI's form: {"type": "function", "function": {...}}.
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded target model, with its drafter if it has one. The interface follows vLLM's `LLM`.

    Several threads may share an `LLM`, and their requests are batched together. A forked child process cannot
    use an `LLM` of its parent.

    Args:
        model: A Hugging Face id, a Hugging Face folder, or a folder that `specjax convert` wrote.
        speculative_config: vLLM's object of that name, as a dict or as text. An example is
            `{"method": "mtp", "num_speculative_tokens": 3}`. If `num_speculative_tokens` is left out, specjax
            chooses it as it runs. Without a config, the model decodes without drafts.
        **settings: The engine's settings: `dtype`, `quantization`, `max_model_len`, `max_num_seqs` and the
            others that `docs/usage.md` lists.

    Raises:
        InputError: A setting is unknown or not valid.
        CheckpointError: The model or the drafter cannot be found, read or run.
        DeviceError: The device is absent, or has too little memory.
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
        # The first replica's engine checks and prepares the requests of every replica.
        self._engine, self._loaded = engines[0], engines[0].loaded
        self._own_driver = Inline(self._engine) if len(engines) == 1 else Threaded(engines)

    @property
    def _driver(self) -> Inline | Threaded:
        """The object that steps the engines while a caller waits. A forked process gets an error."""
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
        """Continue raw text or token ids, without applying the chat template.

        Args:
            prompts: A prompt or a list of prompts. Each is text, `{"prompt": text}` or `{"prompt_token_ids":
                [...]}`.
            sampling_params: One `SamplingParams` for all the prompts, or a list with one for each. The
                default is `get_default_sampling_params()`.
            use_tqdm: Whether to show a progress bar. It appears only for several prompts, on a terminal.
            tools: The functions that the model may call, in OpenAI's form. A raw prompt must describe them
                itself; here they decide how the reply is constrained and parsed.
            tool_choice: "auto", "none", "required", or an object that names one tool, as in OpenAI's API.
            parallel_tool_calls: Whether a reply may have more than one call.

        Returns:
            A `RequestOutput` for each prompt, in the order of the prompts.

        Raises:
            InputError: A prompt or a parameter is not valid. No prompt has been run.
            GenerationError: A request failed after it had started. The error's `outputs` has the results of
                all the prompts.
        """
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
        """Answer a conversation, or each of a list of conversations, through the chat template.

        The results, the errors and the arguments that are not listed here are those of `generate`.

        Args:
            messages: A list of messages such as `{"role": "user", "content": "Hello"}`, or a list of such
                lists.
            chat_template_kwargs: Variables for the chat template, such as `enable_thinking`.
            tools: The functions that the model may call. The chat template describes them to the model.
        """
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
        """Generate for one prompt, and yield the output as a `Delta` whenever a round adds to it.

        The prompt is raw text or token ids, as for `generate`, or a conversation, as for `chat`. The other
        arguments are those of `chat`. They are checked at once, but the request starts only when the first
        delta is asked for. Closing the generator aborts the request.

        With `n` above 1, the samples' deltas are interleaved, and `Delta.index` tells them apart. The last
        delta of each sample carries its whole `Completion`.
        """
        deltas: deque[Delta] = deque()
        offered = Tools.parse(tools, tool_choice, parallel_tool_calls)
        tokens = encode_prompt(self._loaded.tokenizer, prompt, chat_template_kwargs, tools=offered).token_ids
        [params] = self._params_for(1, sampling_params)
        return self._stream(self._engine.prepare(tokens, params, deltas.append, offered), deltas)

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the model's own sampling defaults, which apply when a call gives no parameters."""
        return SamplingParams(**self._loaded.sampling_defaults)

    def warm_up(self) -> None:
        """Compile the programs for every batch size. Without this, each is compiled at its first use."""
        self._driver.on_each(Engine.warm_up)

    def reset_prefix_cache(self) -> None:
        """Empty the prefix cache, so that later requests reuse nothing from earlier ones."""
        self._driver.on_each(Engine.reset_prefix_cache)

    def _encode(
        self, prompts: Any, tools: Tools | None, options: Mapping[str, Any] | None = None, chat: bool = False
    ) -> list[Encoded]:
        """Tokenize each prompt. `options` go to the chat template, and `chat` applies it to text too."""
        tokenizer = self._loaded.tokenizer
        return [encode_prompt(tokenizer, prompt, options, as_chat=chat, tools=tools) for prompt in prompts]

    def _params_for(self, count: int, given: Params) -> Sequence[SamplingParams]:
        """Return the sampling parameters of each of `count` prompts."""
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
        """Check every prompt, then run them all and wait for their results."""
        requests, all_params = [], self._params_for(len(prompts), given)
        for index, (prompt, params) in enumerate(zip(prompts, all_params, strict=True)):
            try:
                requests.append(self._engine.prepare(prompt.token_ids, params, tools=tools))
                requests[-1].prompt_text = prompt.text
            except InputError as error:
                message = locate(error, f"prompts[{index}]") if len(prompts) > 1 else str(error)
                raise InputError(message, error.field) from None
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
        """Submit the requests, and abort any that are unfinished when the block is left."""
        self._driver.submit(requests)
        try:
            yield
        finally:
            for request in requests:
                if not request.finished:
                    self._driver.abort(request)


# The settings and the model of the latest call of `generate`.
_last: tuple[dict[str, Any], LLM] | None = None
_last_lock = threading.Lock()


def _keep_loaded(model: str | os.PathLike[str], settings: dict[str, Any]) -> LLM:
    """Return the last `LLM` if it has these settings, and otherwise load a new one in its place."""
    global _last
    refuse_forked_process()  # This comes first, since the parent may have held the lock when it forked.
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
    """Load a model if need be, and answer a prompt with it.

    The model stays loaded until a call asks for another model or for other engine settings. Unlike
    `LLM.generate`, this treats text as a user's message and applies the chat template, if the model has one.

    Args:
        model: A Hugging Face id, a Hugging Face folder, or a folder that `specjax convert` wrote.
        prompt: Text, a list of messages, or a list of either.
        raw: Whether to continue text as it is, instead of putting it through the chat template.
        chat_template_kwargs: Variables for the chat template, such as `enable_thinking`.
        tools: The functions that the model may call, in OpenAI's form.
        tool_choice: "auto", "none", "required", or an object that names one tool, as in OpenAI's API.
        parallel_tool_calls: Whether a reply may have more than one call.
        **options: `speculative_config`, any other setting of `LLM`, and any field of `SamplingParams`. A
            sampling field that is left out takes the model's own default. If the model has none for
            `max_tokens`, the reply may fill the rest of the context.

    Returns:
        A `Completion`, or a list of them if `n` is above 1. A list of prompts gives a list with one such
        result for each prompt.

    Raises:
        InputError: A setting or a prompt is not valid.
        CheckpointError: The model or the drafter cannot be found, read or run.
        DeviceError: The device is absent, or has too little memory.
        GenerationError: A request failed after it had started.
    """
    sampling_names = {*SamplingParams.model_fields, *SamplingParams.unsupported}
    known = sampling_names | {*EngineConfig.model_fields, *EngineConfig.ignored, *EngineConfig.unsupported}
    own = {"raw", "chat_template_kwargs", "tools", "tool_choice", "parallel_tool_calls"}
    for name in options.keys() - known:
        raise InputError(f"Unknown setting {name!r}. {suggest(name, known | own)}")
    sampling = {name: options.pop(name) for name in options.keys() & sampling_names}
    # Check the sampling fields first, so that a mistake is reported before the model loads.
    SamplingParams.of(**{"max_tokens": None, **sampling})
    offered = Tools.parse(tools, tool_choice, parallel_tool_calls)
    llm = _keep_loaded(model, options)
    params = llm._loaded.sampling_params(sampling)
    batch = prompt if is_batch(prompt) else [prompt]
    outputs = llm._run(llm._encode(batch, offered, chat_template_kwargs, chat=not raw), params, True, offered)
    results = [done.outputs if params.n > 1 else done.outputs[0] for done in outputs]
    return results if is_batch(prompt) else results[0]
