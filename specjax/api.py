"""The library's entry points: the `LLM` class, and the `generate` function that wraps it."""

from __future__ import annotations

import asyncio
import functools
import gc
import itertools
import numbers
import os
import threading
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Literal

from specjax.checkpoint.chat_template import read_template
from specjax.checkpoint.messages import Message
from specjax.config import EngineConfig, SamplingParams
from specjax.engine import Engine, Request, model_spec
from specjax.engine.metrics import Metrics
from specjax.engine.requests.call_options import CallOptions
from specjax.engine.requests.prompts import is_batch, is_conversation
from specjax.engine.startup.devices import refuse_forked_process
from specjax.engine.threads.drivers import Inline, Threaded
from specjax.errors import GenerationError, InputError, suggest
from specjax.inputs import Tokenization, checked_params, for_each_prompt, locating, plain, refuse_unsupported
from specjax.learning.starting import start_engines
from specjax.metrics import Counter, Gauge, Metric
from specjax.outputs import Delta, LearningResult, RequestOutput
from specjax.progress import progress_bar
from specjax.replies.tools import Tools

Prompt = str | Sequence[int] | Mapping[str, Any]  # Text, token ids, a `TextPrompt` or a `TokensPrompt`.
Conversation = Sequence[Message]
Tool = Mapping[str, Any]  # A tool in OpenAI's form: {"type": "function", "function": {...}}.
Params = SamplingParams | Sequence[SamplingParams] | None
Progress = bool | Callable[..., Any]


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
        engines, self._learner = start_engines(model_spec(config))
        if self._learner:
            weakref.finalize(self, self._learner.close)
        # The first replica's engine checks and prepares the requests of every replica.
        self._engine, self._loaded = engines[0], engines[0].loaded
        self._own_driver = Inline(self._engine) if len(engines) == 1 else Threaded(engines)
        self._metrics, self._request_numbers = Metrics(engines), itertools.count()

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
        use_tqdm: Progress = True,
        priority: int | Sequence[int] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Tool | None = None,
        parallel_tool_calls: bool = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        lora_request: None = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        """Continue raw text or token ids, without applying the chat template.

        Args:
            prompts: A prompt or a list of prompts. Each is text, a list of token ids, a `TextPrompt` or a
                `TokensPrompt`.
            sampling_params: One `SamplingParams` for all the prompts, or a list with one for each. The
                default is `get_default_sampling_params()`.
            use_tqdm: Whether to show a progress bar. It appears only for several prompts, on a terminal. A
                function such as `tqdm` is called to make the bar.
            priority: One number, or a list with one for each prompt. With `scheduling_policy="priority"`, a
                lower number is served first.
            tools: The functions that the model may call, in OpenAI's form. A raw prompt must describe them
                itself; here they decide how the reply is constrained and parsed.
            tool_choice: "auto", "none", "required", or an object that names one tool, as in OpenAI's API.
            parallel_tool_calls: Whether a reply may have more than one call.
            tokenization_kwargs: Any of `add_special_tokens`, `truncate_prompt_tokens` and `truncation_side`.
            lora_request: vLLM's argument, which has to be None. So has `mm_processor_kwargs`.

        Returns:
            A `RequestOutput` for each prompt, in the order of the prompts.

        Raises:
            InputError: A prompt or a parameter is not valid. No prompt has been run.
            GenerationError: A request failed after it had started. The error's `outputs` has the results of
                all the prompts.
        """
        refuse_unsupported(lora_request=lora_request, mm_processor_kwargs=mm_processor_kwargs)
        call = CallOptions(
            Tools.parse(tools, tool_choice, parallel_tool_calls),
            tokenization=Tokenization.parse(tokenization_kwargs),
        )
        given = plain(prompts)
        return self._run(given if is_batch(given) else [given], sampling_params, call, use_tqdm, priority)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = True,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: Literal["auto", "string"] = "auto",
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Tool | None = None,
        parallel_tool_calls: bool = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        lora_request: None = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of conversations, through the chat template.

        The results, the errors and the arguments that are not listed here are those of `generate`.

        Args:
            messages: A list of messages such as `{"role": "user", "content": "Hello"}`, or a list of such
                lists.
            chat_template: A Jinja template, or the path of one, to use for this call only.
            chat_template_content_format: vLLM's argument. A template always gets a message as a string.
            add_generation_prompt: Whether the prompt ends by opening the assistant's turn. By default it
                does, unless the final message is continued.
            continue_final_message: Whether the reply goes on from the end of the last message.
            chat_template_kwargs: Variables for the chat template, such as `enable_thinking`.
            tools: The functions that the model may call. The chat template describes them to the model.
        """
        refuse_unsupported(lora_request=lora_request, mm_processor_kwargs=mm_processor_kwargs)
        if chat_template_content_format not in ("auto", "string"):
            raise InputError(
                'specjax gives a template each message as a string. Set chat_template_content_format="auto".',
                "chat_template_content_format",
            )
        batch: Any = messages if is_batch(messages) else [messages]
        if not batch or not all(map(is_conversation, batch)):
            raise InputError('chat takes a list of messages, such as [{"role": "user", "content": "Hello"}].')
        ending = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        call = CallOptions(
            Tools.parse(tools, tool_choice, parallel_tool_calls),
            {**(chat_template_kwargs or {}), **{name: x for name, x in ending.items() if x is not None}},
            read_template(os.fspath(chat_template), "chat_template") if chat_template else None,
            Tokenization.parse(tokenization_kwargs),
        )
        return self._run(batch, sampling_params, call, use_tqdm, priority)

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        priority: int = 0,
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
        [params] = self._params_for(1, sampling_params)
        call = CallOptions(Tools.parse(tools, tool_choice, parallel_tool_calls), chat_template_kwargs)
        return self._stream(call.prepare(self._engine, prompt, params, priority, deltas.append), deltas)

    def astream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        priority: int = 0,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Tool | None = None,
        parallel_tool_calls: bool = True,
    ) -> AsyncGenerator[Delta, None]:
        """Do what `stream` does, for `async for`, without blocking the event loop.

        Any number of these may run at once. They are batched with each other and with the calls of other
        threads. Closing the generator, or cancelling a task that waits for it, aborts the request.

        `sampling_params` is checked and copied at once. The other arguments can take long to check, so they
        are read, off the loop, when the first delta is asked for.
        """
        [params] = self._params_for(1, sampling_params)

        def prepare(on_delta: Callable[[Delta], None]) -> Request:
            call = CallOptions(Tools.parse(tools, tool_choice, parallel_tool_calls), chat_template_kwargs)
            return call.prepare(self._engine, prompt, params, priority, on_delta)

        return self._astream(prepare)

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the model's own sampling defaults, which apply when a call gives no parameters."""
        return SamplingParams(**self._loaded.sampling_defaults)

    def get_tokenizer(self) -> Any:
        """Return the model's transformers tokenizer. It is a copy, so no use of it affects the engine."""
        return self._tokenizer_copy

    def get_metrics(self) -> list[Metric]:
        """Return the load and the counts so far, under vLLM's names, as totals over all replicas."""
        labels = {"model_name": self._loaded.config.model}
        return self._metrics.read() + [
            Counter(name.removesuffix("_total"), labels, int(value))
            if name.endswith("_total")
            else Gauge(name, labels, value)
            for name, _, value in (self._learner.readings() if self._learner else ())
        ]

    def learn(self, max_seconds: float | None = None) -> LearningResult:
        """Train the drafter on the answers in its `learn_dir`, and swap it in if it is clearly better.

        Other threads may go on generating meanwhile, and no text changes. If the trainer crashes or diverges,
        or the disk is full, the drafter stays as it was, and the result's `message` says why.

        Args:
            max_seconds: The most time to take, including the trainer's start and the comparison. Without it,
                training goes over the answers twice.

        Raises:
            InputError: There is no `learn_dir`, it has too few answers, or an operator has paused learning.
        """
        if self._learner is None:
            raise InputError(
                'Nothing has been captured to learn from. Give speculative_config a "learn_dir".'
            )
        is_number = isinstance(max_seconds, numbers.Real) and not isinstance(max_seconds, bool)
        if max_seconds is not None and not (is_number and max_seconds > 0):
            raise InputError(f"max_seconds must be a positive number, not {max_seconds!r}.", "max_seconds")
        return self._learner.learn(self._driver.on_each, max_seconds)

    def warm_up(self) -> None:
        """Compile the programs for every batch size. Without this, each is compiled at its first use."""
        self._driver.on_each(Engine.warm_up)
        self._metrics.clear()  # Warming up has set the engines' own counts to zero.

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Empty the prefix cache, so that later requests reuse nothing from earlier ones.

        As in vLLM, the result says whether that worked. Here it always does, even while requests run, so
        vLLM's two arguments make no difference.
        """
        self._driver.on_each(Engine.reset_prefix_cache)
        return True

    @functools.cached_property
    def _tokenizer_copy(self) -> Any:
        if self._loaded.tokenizer is None:
            raise InputError("This model has no tokenizer, so it takes and gives only token ids.")
        return self._loaded.tokenizer.copy_inner()

    def _params_for(self, count: int, given: Params) -> Sequence[SamplingParams]:
        """Return a checked copy of the sampling parameters of each of `count` prompts."""
        return checked_params(self.get_default_sampling_params() if given is None else given, count)

    def _run(
        self,
        prompts: Sequence[Any],
        given: Params,
        call: CallOptions,
        progress: Progress,
        priority: Any = None,
    ) -> list[RequestOutput]:
        """Check every prompt, then run them all and wait for their results."""
        requests, count = [], len(prompts)
        all_params, priorities = self._params_for(count, given), for_each_prompt("priority", priority, count)
        for index, prompt in enumerate(prompts):
            with locating("prompts", index, count):
                requests.append(call.prepare(self._engine, prompt, all_params[index], priorities[index]))
        ids = [str(next(self._request_numbers)) for _ in requests]
        with self._submitted(requests), _progress_bar(progress, count) as advance:
            for request in requests:
                self._driver.wait(functools.partial(getattr, request, "finished"))
                advance(1)
        results = [replace(each.result(), request_id=id) for each, id in zip(requests, ids, strict=True)]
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

    async def _astream(
        self, prepare: Callable[[Callable[[Delta], None]], Request]
    ) -> AsyncGenerator[Delta, None]:
        loop, deltas, driver = asyncio.get_running_loop(), asyncio.Queue[Delta](), self._driver

        def start() -> Request:
            outbox = driver.threaded().outbox  # The first call may wait for another thread's step.
            return prepare(functools.partial(outbox.post, loop, deltas))

        request = await asyncio.to_thread(start)
        with self._submitted([request]):
            unfinished = len(request.samples)
            while unfinished:
                delta = await deltas.get()
                if delta.finish_reason == "abort":
                    request.check()
                unfinished -= delta.completion is not None
                yield delta

    @contextmanager
    def _submitted(self, requests: list[Request]) -> Iterator[None]:
        """Submit the requests, and abort any that are unfinished when the block is left."""
        driver = self._driver
        driver.submit(requests)
        try:
            yield
        finally:
            for request in requests:
                if not request.finished:
                    driver.abort(request)
                self._metrics.record(request)


@contextmanager
def _progress_bar(use_tqdm: Progress, total: int) -> Iterator[Callable[[float], None]]:
    """Show specjax's bar or the caller's own, and yield the function that advances it."""
    if callable(use_tqdm):
        with closing(use_tqdm(total=total, desc="Generating", dynamic_ncols=True)) as bar:
            yield bar.update
    else:
        with progress_bar("Generating", total, use_tqdm and total > 1) as advance:
            yield advance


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
    sampling_names = {*SamplingParams.model_fields, *SamplingParams.ignored, *SamplingParams.unsupported}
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
    prompt, call = plain(prompt), CallOptions(offered, chat_template_kwargs, as_chat=not raw)
    outputs = llm._run(prompt if is_batch(prompt) else [prompt], params, call, True)
    results = [done.outputs if params.n > 1 else done.outputs[0] for done in outputs]
    return results if is_batch(prompt) else results[0]
