"""Check the Harmony format against OpenAI's own renderer and parser, with gpt-oss's tokenizer and template.

pip install openai-harmony
python benchmarks/harmony_oracle.py openai/gpt-oss-20b

No weights are read. The seeded replies and conversations are random, and any difference raises an error.
"""

import argparse
import datetime
import json
import random
from typing import Any

import openai_harmony as oracle

from specjax import SamplingParams
from specjax.checkpoint import Checkpoint, Tokenizer
from specjax.checkpoint.harmony import ASSISTANT
from specjax.config import EngineConfig
from specjax.engine.requests.request import Request, Sample
from specjax.replies.reply_formats import ReplyFormats
from specjax.replies.tools import Tools

WORDS = ["We", " need", " 1 < 2", "\n", " 世界", " 🦜", ' "so"', " final", " to=", " {", "<|", " \\", "."]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}, "days": {"type": "number"}},
    "required": ["city"],
}
NAMES = ("get", "get_weather", "final-check")
FUNCTIONS = [{"name": name, "description": f"Runs {name}.", "parameters": SCHEMA} for name in NAMES]
TOOLS = [{"type": "function", "function": function | {"strict": True}} for function in FUNCTIONS]
VOCAB_SIZE = 201_088


def words(rng: random.Random) -> str:
    return "".join(rng.choices(WORDS, k=rng.randint(1, 12)))


def assistant(channel: str, text: str) -> Any:
    return oracle.Message.from_role_and_content(oracle.Role.ASSISTANT, text).with_channel(channel)


def call(name: str, arguments: str) -> Any:
    return assistant("commentary", arguments).with_recipient(f"functions.{name}").with_content_type("json")


def random_reply(rng: random.Random, encoding: Any) -> list[int]:
    """Return the tokens of thinking and commentary, and then of an answer or a call."""
    channels = rng.choices(["analysis", "commentary"], k=rng.randint(0, 3))
    text = "".join(encoding.decode(encoding.render(assistant(channel, words(rng)))) for channel in channels)
    if rng.random() < 0.4:
        text += f"{ASSISTANT}<|channel|>final<|message|>{words(rng)}<|return|>"
    else:
        separators = rng.choice([(",", ":"), (", ", ": ")])
        arguments = json.dumps({"city": words(rng), "days": 2}, ensure_ascii=False, separators=separators)
        to, channel = (
            f" to=functions.{rng.choice(NAMES)}",
            f"<|channel|>{rng.choice(['analysis', 'commentary'])}",
        )
        header = rng.choice([to + channel, channel + to]) + rng.choice(["", " json", " <|constrain|>json"])
        text += f"{ASSISTANT}{header}<|message|>{arguments}<|call|>"
    return encoding.encode(text.removeprefix(ASSISTANT), allowed_special="all")


def oracles_parts(encoding: Any, tokens: list[int]) -> tuple[str, str, list[tuple[str, Any]]]:
    """Sort the oracle's messages as vLLM does."""
    reasoning, content, calls = [], [], []
    for message in encoding.parse_messages_from_completion_tokens(tokens, oracle.Role.ASSISTANT):
        text = message.content[0].text
        if message.recipient:
            calls.append((message.recipient.removeprefix("functions."), json.loads(text)))
        elif message.channel == "analysis":
            reasoning.append(text)
        else:
            content.append(text)
    return "\n".join(reasoning), "\n".join(content), calls


def check_reply(rng: random.Random, encoding: Any, tokenizer: Tokenizer, formats: ReplyFormats) -> None:
    tokens, prompt = random_reply(rng, encoding), tokenizer.encode(ASSISTANT, False)
    params = SamplingParams(max_tokens=None, skip_special_tokens=rng.random() < 0.5)
    matcher, config = formats.plan(prompt, params, Tools.parse(TOOLS))
    assert matcher and matcher.consume_tokens(tokens), f"The grammar refuses {encoding.decode(tokens)!r}."
    request = Request(prompt, params, 10_000, 0, formats.eos_ids, tokenizer, None, parser_config=config)
    sample = Sample(request, 0, 0, 0)
    sample.extend(tokens, 0, 0, None)
    done = sample.completion
    assert done
    ours = done.reasoning, done.content, [(made.name, json.loads(made.arguments)) for made in done.tool_calls]
    assert ours == oracles_parts(encoding, tokens), (ours, encoding.decode(tokens))


def check_prompt(rng: random.Random, encoding: Any, tokenizer: Tokenizer) -> None:
    """Render a conversation whose last turn is in the middle of its calls."""
    effort, instructions = rng.choice(list(oracle.ReasoningEffort)), words(rng)
    today = datetime.date.today().isoformat()
    system = oracle.SystemContent.new().with_reasoning_effort(effort).with_conversation_start_date(today)
    tools = [oracle.ToolDescription.new(**function) for function in FUNCTIONS]
    developer = oracle.DeveloperContent.new().with_instructions(instructions).with_function_tools(tools)
    message = oracle.Message.from_role_and_content
    theirs = [message(oracle.Role.SYSTEM, system), message(oracle.Role.DEVELOPER, developer)]
    ours: list[dict[str, Any]] = [{"role": rng.choice(["system", "developer"]), "content": instructions}]
    for turns_left in reversed(range(rng.randint(1, 3))):
        ours.append({"role": "user", "content": words(rng)})
        theirs.append(message(oracle.Role.USER, ours[-1]["content"]))
        for _ in range(rng.randint(0, 2)):
            thought, said, calls, results = words(rng), rng.choice(["", words(rng)]), [], []
            if not turns_left:
                theirs += [assistant("analysis", thought), *([assistant("commentary", said)] if said else [])]
            for id, name in enumerate(rng.choices(NAMES, k=rng.randint(1, 3))):
                arguments, result = json.dumps({"city": words(rng)}, ensure_ascii=False), words(rng)
                calls.append({"id": str(id), "function": {"name": name, "arguments": arguments}})
                results.append({"role": "tool", "tool_call_id": str(id), "content": result})
                author = oracle.Author.new(oracle.Role.TOOL, f"functions.{name}")
                answer = oracle.Message.from_author_and_content(author, result).with_recipient("assistant")
                theirs += [call(name, arguments), answer.with_channel("commentary")]
            rng.shuffle(results)
            ours += [
                {"role": "assistant", "content": said, "reasoning": thought, "tool_calls": calls},
                *results,
            ]
        if turns_left:
            ours.append({"role": "assistant", "content": words(rng), "reasoning": words(rng)})
            theirs.append(assistant("final", ours[-1]["content"]))
    text = tokenizer.render_chat(ours, {"tools": TOOLS, "reasoning_effort": effort.value.lower()})
    right = encoding.render_conversation_for_completion(
        oracle.Conversation.from_messages(theirs),
        oracle.Role.ASSISTANT,
        oracle.RenderConversationConfig(auto_drop_analysis=False),
    )
    assert text == encoding.decode(right), (text, encoding.decode(right))
    assert tokenizer.encode(text, False) == right, text


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="gpt-oss, as a Hugging Face id or a folder")
    parser.add_argument("--count", type=int, default=500)
    args = parser.parse_args()
    checkpoint = Checkpoint.open(args.model)
    tokenizer = Tokenizer.load(checkpoint)
    assert tokenizer, f"{args.model} has no tokenizer."
    formats = ReplyFormats(EngineConfig(model=args.model), tokenizer, VOCAB_SIZE, checkpoint.eos_token_ids)
    encoding, rng = oracle.load_harmony_encoding(oracle.HarmonyEncodingName.HARMONY_GPT_OSS), random.Random(0)
    for _ in range(args.count):
        check_reply(rng, encoding, tokenizer, formats)
    print(f"{args.count} replies fit the grammar, and have the oracle's reasoning, content and calls.")
    for _ in range(args.count):
        check_prompt(rng, encoding, tokenizer)
    print(f"{args.count} conversations have the oracle's tokens.")


if __name__ == "__main__":
    main()
