"""A tokenizer, a chat template and a speaker for Harmony, the format of gpt-oss.

`benchmarks/harmony_oracle.py` makes the checks that need the real tokenizer and template.
"""

import functools
import re
from types import SimpleNamespace

import dialects
import tokenizers
import transformers

from specjax.checkpoint import Tokenizer
from specjax.config import EngineConfig
from specjax.engine.requests.inputs import InputProcessor

MARKERS = [f"<|{name}|>" for name in ("return", "call", "end", "start", "channel", "constrain", "message")]


def spell(text):
    """Spell each `[name]` in the text as a marker. `[next]` ends a message and begins the assistant's."""
    text = text.replace("[next]", "[end][start]assistant")
    return re.sub(r"\[(return|call|end|start|channel|constrain|message)\]", r"<|\1|>", text)


# This is short, but it reads the same keys as gpt-oss's template, and has the same limits and errors.
TEMPLATE = spell("""
{%- set first = messages[0].role in ("system", "developer") %}
{%- set loop_messages = messages[1:] if first else messages %}
{%- set state = namespace(tool=none) -%}
[start]system[message]{{ reasoning_effort | default("medium") }}[end][start]developer[message]
{{- messages[0].content if first }}
{%- for tool in tools or () %}
    {{- "|" + tool.function.name + ":" + tool.function.description }}
    {%- for name, spec in ((tool.function.parameters or {}).properties or {}).items() %}
        {{- " " + name + ("" if name in (tool.function.parameters.required or []) else "?") }}
        {{- "=" + spec.default if spec.enum and spec.default is defined }}
    {%- endfor %}
{%- endfor %}[end]
{%- for message in loop_messages %}
    {%- if "tool_calls" in message %}
        {{- raise_exception("Not both.") if message.content and message.thinking }}
        {%- if message.content or message.thinking -%}
            [start]assistant[channel]analysis[message]{{ message.content or message.thinking }}[end]
        {%- endif %}
        {%- set call = message.tool_calls[0].function %}{% set state.tool = call.name -%}
        [start]assistant to=functions.{{ call.name }}[channel]commentary json[message]
        {{- call.arguments|tojson }}[call]
    {%- elif message.role == "assistant" %}
        {%- if "thinking" in message and loop.last and not add_generation_prompt %}
            {{- "[start]assistant[channel]analysis[message]" + message.thinking + "[end]" }}
        {%- endif %}{% set state.tool = none -%}
        [start]assistant[channel]final[message]{{ message.content }}[end]
    {%- elif message.role == "tool" %}
        {{- raise_exception("No call.") if state.tool is none -}}
        [start]functions.{{ state.tool }} to=assistant[channel]commentary[message]
        {{- message.content|tojson }}[end]
    {%- elif message.role == "user" -%}
        [start]user[message]{{ message.content }}[end]
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}[start]assistant{% endif %}
""")


@functools.cache
def tokenizer():
    """Train a tiny tokenizer, in which the words of a header are several tokens each."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=360, special_tokens=MARKERS, initial_alphabet=alphabet, max_token_length=4
    )
    trainer.show_progress = False
    words = "assistant analysis commentary to=functions.weather json final"
    inner.train_from_iterator([words] * 3 + [dialects.WRITTEN["kimi_k2"].reply], trainer)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE)
    return Tokenizer(wrapped), inner.get_vocab_size()


class Speaker(dialects.Speaker):
    """A model whose checkpoint lists only `<|return|>` as an end of text, unless `eos` says otherwise."""

    def __init__(self, eos=(0,), **settings):
        self.tokenizer, self.size = tokenizer()
        layout = SimpleNamespace(vocab_size=self.size, max_len=100_000, max_drafts=16)
        config = EngineConfig(model="none", **settings)
        self.inputs = InputProcessor(
            SimpleNamespace(config=config, layout=layout, tokenizer=self.tokenizer, eos_token_ids=set(eos))
        )

    def encode(self, text):
        return super().encode(spell(text))

    def request(self, prompt="[start]user[message]Hi[next]", **options):
        return super().request(prompt, **options)
