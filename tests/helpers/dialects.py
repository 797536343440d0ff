"""A sample reply in each model's format, and a way to parse and constrain replies without a model."""

import contextlib
import functools
import itertools
import json
import re
from types import SimpleNamespace
from typing import NamedTuple

import tokenizers
import transformers

from specjax.checkpoint import Tokenizer
from specjax.config import EngineConfig, SamplingParams
from specjax.engine.requests.inputs import InputProcessor
from specjax.replies.formats import CALL_FORMATS
from specjax.replies.thinking import THINKING
from specjax.replies.tools import Tools

EOS = 0
THOUGHT, SAID = "Is 1 < 2? I will ask <b>twice</b>. é", "One moment, 世界."
CALLS = [
    ("weather", {"city": 'São "P"\n{x}, <y>', "days": 3, "unit": "c", "zip": "007"}),
    ("add.all", {"exact": True, "rows": [{"at": 1.5, "tags": ["a", "2"]}]}),
]
_ROW = {
    "type": "object",
    "properties": {
        "at": {"type": "number", "minimum": 0, "maximum": 9},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["at"],
}
SCHEMAS = {
    "weather": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "unit": {"enum": ["c", "f"]},
            "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        },
        "required": ["city", "unit"],
    },
    "add.all": {
        "type": "object",
        "properties": {
            "exact": {"type": "boolean"},
            "rows": {"type": "array", "items": {"$ref": "#/$defs/Row"}},
        },
        "$defs": {"Row": _ROW},
    },
}


def declare(schemas, **more):
    return [
        {"type": "function", "function": {"name": name, "parameters": schema, **more}}
        for name, schema in schemas.items()
    ]


TOOLS = declare(SCHEMAS)


class Written(NamedTuple):
    reasoning_parser: str
    thinking: str
    calls: list[str]
    between: str = ""
    section: tuple[str, str] = ("", "")

    def block(self, *calls):
        return self.section[0] + self.between.join(calls or self.calls) + self.section[1]

    @property
    def reply(self):
        return f"{self.thinking}{SAID}\n{self.block()}"


def deepseek(text):
    """Spell each `~two words~` in the text as one of DeepSeek's markers."""
    return re.sub("~(.*?)~", lambda found: f"<\uff5c{found[1]}\uff5c>".replace(" ", "\u2581"), text)


def bare(value):
    return value if isinstance(value, str) else json.dumps(value)


def dsml_parameter(key, value):
    is_string = json.dumps(isinstance(value, str))
    return f'<{DSML}parameter name="{key}" string="{is_string}">{bare(value)}</{DSML}parameter>\n'


DSML = "\uff5cDSML\uff5c"
_DEEPSEEK_SECTION = deepseek("~tool calls begin~"), deepseek("~tool calls end~")
_CITY, _ROWS, _THINK = CALLS[0][1]["city"], json.dumps(CALLS[1][1]["rows"]), f"<think>{THOUGHT}</think>"
_JSON = [json.dumps(arguments, ensure_ascii=False) for _, arguments in CALLS]
WRITTEN = {
    "hermes": Written(
        "qwen3",
        f"{_THINK}\n\n",
        [
            f'<tool_call>\n{{"name": "weather", "arguments": {_JSON[0]}}}\n</tool_call>',
            f'<tool_call>\n{{"name": "add.all", "arguments": {_JSON[1]}}}\n</tool_call>',
        ],
        "\n",
    ),
    "qwen3_xml": Written(
        "qwen3",
        f"{_THINK}\n\n",
        [
            f"<tool_call>\n<function=weather>\n<parameter=city>\n{_CITY}\n</parameter>\n<parameter=days>\n3\n"
            "</parameter>\n<parameter=unit>\nc\n</parameter>\n<parameter=zip>\n007\n</parameter>\n"
            "</function>\n</tool_call>",
            "<tool_call>\n<function=add.all>\n<parameter=exact>\nTrue\n</parameter>\n"
            f"<parameter=rows>\n{_ROWS}\n</parameter>\n</function>\n</tool_call>",
        ],
        "\n",
    ),
    "gemma4": Written(
        "gemma4",
        f"<|channel>thought\n{THOUGHT}<channel|>",
        [
            f"<|tool_call>call:weather{{city:'{_CITY}',days:3,unit:'c',zip:'007'}}<tool_call|>".replace(
                "'", '<|"|>'
            ),
            "<|tool_call>call:add.all{exact:true,rows:[{at:1.5,tags:['a','2']}]}<tool_call|>".replace(
                "'", '<|"|>'
            ),
        ],
    ),
    "kimi_k2": Written(
        "kimi_k2",
        _THINK,
        [
            f"<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{_JSON[0]}<|tool_call_end|>",
            f"<|tool_call_begin|>functions.add.all:1<|tool_call_argument_begin|>{_JSON[1]}<|tool_call_end|>",
        ],
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ),
    "minimax_m2": Written(
        "minimax_m2",
        f"{_THINK}\n\n",
        [
            f'<invoke name="weather">\n<parameter name="city">{_CITY}</parameter>\n'
            '<parameter name="days">3</parameter>\n<parameter name="unit">c</parameter>\n'
            '<parameter name="zip">007</parameter>\n</invoke>',
            '<invoke name="add.all">\n<parameter name="exact">true</parameter>\n'
            f'<parameter name="rows">{_ROWS}</parameter>\n</invoke>',
        ],
        "\n",
        ("<minimax:tool_call>\n", "\n</minimax:tool_call>"),
    ),
    "minimax_m3": Written(
        "minimax_m3",
        f"<mm:think>{THOUGHT}</mm:think>",
        [
            call.replace("~", "]<]minimax[>[")
            for call in (
                f'~<invoke name="weather">~<city>{_CITY}~</city>~<days>3~</days>~<unit>c~</unit>'
                "~<zip>007~</zip>~</invoke>",
                '~<invoke name="add.all">~<exact>true~</exact>~<rows>~<item>~<at>1.5~</at>~<tags>'
                "~<item>a~</item>~<item>2~</item>~</tags>~</item>~</rows>~</invoke>",
            )
        ],
        "\n",
        ("]<]minimax[>[<tool_call>\n", "\n]<]minimax[>[</tool_call>"),
    ),
    "deepseek_v3": Written(
        "deepseek_r1",
        f"{_THINK}\n\n",
        [
            deepseek(f"~tool call begin~function~tool sep~{name}\n```json\n")
            + text
            + deepseek("\n```~tool call end~")
            for (name, _), text in zip(CALLS, _JSON, strict=True)
        ],
        "\n",
        _DEEPSEEK_SECTION,
    ),
    "deepseek_v31": Written(
        "deepseek_v3",
        _THINK,
        [
            deepseek(f"~tool call begin~{name}~tool sep~") + text + deepseek("~tool call end~")
            for (name, _), text in zip(CALLS, _JSON, strict=True)
        ],
        section=_DEEPSEEK_SECTION,
    ),
    "deepseek_v32": Written(
        "deepseek_v3",
        _THINK,
        [
            f'<{DSML}invoke name="{name}">\n'
            + "".join(dsml_parameter(key, value) for key, value in arguments.items())
            + f"</{DSML}invoke>"
            for name, arguments in CALLS
        ],
        "\n",
        (f"<{DSML}function_calls>\n", f"\n</{DSML}function_calls>"),
    ),
    "glm47": Written(
        "glm45",
        _THINK,
        [
            f"<tool_call>{name}"
            + "".join(
                f"<arg_key>{key}</arg_key><arg_value>{bare(value)}</arg_value>"
                for key, value in arguments.items()
            )
            + "</tool_call>"
            for name, arguments in CALLS
        ],
    ),
    "mistral": Written(
        "mistral",
        f"[THINK]{THOUGHT}[/THINK]",
        [f"[TOOL_CALLS]weather[ARGS]{_JSON[0]}", f"[TOOL_CALLS]add.all[CALL_ID]a1B2c4D5e[ARGS]{_JSON[1]}"],
    ),
}
# The formats whose calls have no markers. Such calls cannot follow text, so they have tests of their own.
UNMARKED = {
    "llama3_json": Written(
        "qwen3",
        f"{_THINK}\n\n",
        [
            f'{{"name": "weather", "parameters": {_JSON[0]}}}',
            f'{{"name": "add.all", "parameters": {_JSON[1]}}}',
        ],
        "; ",
    ),
    "pythonic": Written(
        "qwen3",
        f"{_THINK}\n\n",
        [
            f'weather(city={json.dumps(_CITY, ensure_ascii=False)}, days=3, unit="c", zip="007")',
            f"add.all(exact=True, rows={_ROWS})",
        ],
        ", ",
        ("[", "]"),
    ),
}
ALL_WRITTEN = WRITTEN | UNMARKED
MARKINGS = ["special", "added", "plain"]  # The markers may be special tokens, added tokens or plain text.


@functools.cache
def tokenizer(name, marking):
    """Train a tiny tokenizer.

    It has no word boundaries, so some tokens straddle the ends of plain markers.
    """
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|end|>", "<|turn|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=4,
        show_progress=False,
    )
    inner.train_from_iterator([written.reply for written in ALL_WRITTEN.values()], trainer)
    thinking = THINKING[ALL_WRITTEN[name].reasoning_parser]
    if marking != "plain":
        markers = thinking.open, thinking.close, *CALL_FORMATS[name].markers
        inner.add_tokens([tokenizers.AddedToken(text, special=marking == "special") for text in markers])
    return Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=inner)), inner.get_vocab_size()


class Speaker:
    """An engine's input processor without a model. A test supplies the tokens that a model would write."""

    def __init__(self, name="hermes", marking="special", **settings):
        self.tokenizer, size = tokenizer(name, marking)
        parsers = {"tool_call_parser": name, "reasoning_parser": ALL_WRITTEN[name].reasoning_parser}
        loaded = SimpleNamespace(
            config=EngineConfig(model="none", **parsers | settings),
            layout=SimpleNamespace(vocab_size=size + 7, max_len=100_000, max_drafts=16),
            tokenizer=self.tokenizer,
            eos_token_ids=frozenset([EOS]),
        )
        self.inputs = InputProcessor(loaded)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def request(self, prompt="<|turn|>", tools=TOOLS, choice=None, parallel=True, on_delta=None, **sampling):
        params = SamplingParams(**{"max_tokens": None} | sampling)
        return self.inputs.prepare(
            self.encode(prompt), params, on_delta, Tools.parse(tools, choice, parallel)
        )

    def say(self, reply, rng=None, **options):
        """Return the completion for `reply`, written as one block, or with `rng` in blocks of 1 to 16."""
        deltas, tokens = [], [*self.encode(reply), EOS] if isinstance(reply, str) else list(reply)
        [sample] = self.request(on_delta=deltas.append, **options).samples
        while not sample.completion:
            size = rng.randint(1, 16) if rng else len(tokens)
            sample.extend(tokens[:size], 0, 0, None)
            tokens = tokens[size:]
        done = sample.completion
        for part in ("text", "reasoning", "content"):
            assert "".join(getattr(delta, part) for delta in deltas) == getattr(done, part)
        assert [call for delta in deltas for call in delta.tool_calls] == done.tool_calls
        self.pieces = [piece for delta in deltas for piece in delta.tool_call_deltas]
        check_pieces(self.pieces, done.tool_calls)
        return done

    def allows(self, reply, **options):
        """Whether the request's grammar accepts `reply` as a whole reply."""
        tokens, matcher = self.encode(reply), self.request(**options).matcher
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def check_pieces(pieces, calls):
    """Check a reply's pieces against its calls. Return the number of calls that were begun and then broke."""
    begun = [list(group) for _, group in itertools.groupby(pieces, lambda piece: piece.index)]
    assert [group[0].index for group in begun] == list(range(len(begun)))
    assert len({group[0].id for group in begun}) == len(begun)
    good = []
    for first, *rest in begun:
        assert first.name and all((piece.id, piece.name) == (first.id, None) for piece in rest)
        arguments = "".join(piece.arguments for piece in (first, *rest))
        with contextlib.suppress(json.JSONDecodeError):
            json.loads(arguments.encode())
            good.append((first.id, first.name, arguments))
    assert good == [(call.id, call.name, call.arguments) for call in calls]
    return len(begun) - len(good)


def parts(done):
    return done.reasoning, done.content, [(call.name, json.loads(call.arguments)) for call in done.tool_calls]
