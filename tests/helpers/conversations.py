"""Seeded conversations with tools, each with the variables for its chat template."""

import hashlib
import random

from dialects import TOOLS

_WORDS = [*"ab1 \n\t\\\"'<>&{}é世😀", "null", "{{ x }}", "</result>", "<think>", "\n\n"]


def conversation(seed):
    rng = random.Random(seed)

    def text():
        return "x" + "".join(rng.choices(_WORDS, k=rng.randrange(6)))

    def value(depth=0):
        if depth < 2 and rng.random() < 0.3:
            return rng.choice([[value(depth + 1)], {text(): value(depth + 1)}, [], {}])
        return rng.choice([text(), text()[1:], 0, -1.5, 1e-7, True, False, None])

    def call():
        keys = rng.sample(["a", "items", "é-b"], rng.randrange(4))
        return {"function": {"name": rng.choice(["f", "add.all"]), "arguments": {k: value() for k in keys}}}

    messages = []
    for _ in range(rng.randint(1, 3)):
        messages += [{"role": "system", "content": text()} for _ in range(rng.choice([0, 0, 1, 2]))]
        messages += [{"role": "user", "content": text()} for _ in range(rng.choice([1, 1, 2]))]
        for _ in range(rng.randrange(3)):
            calls, said = [call() for _ in range(rng.randint(1, 3))], rng.choice(["", text()])
            thought = {"reasoning": text()} if rng.random() < 0.7 else {}
            messages.append({"role": "assistant", "content": said, "tool_calls": calls, **thought})
            messages += [{"role": "tool", "content": rng.choice(["", text()])} for _ in calls]
        messages.append({"role": "assistant", "content": text(), "reasoning": text()})
    options = {name: rng.random() < 0.6 for name in ("thinking", "enable_thinking") if rng.random() < 0.5}
    options["tools"] = TOOLS[: rng.randrange(3)]
    if rng.random() < 0.7:
        messages.pop()
    elif rng.random() < 0.4:
        return messages, options | {"continue_final_message": True}
    return messages, options | {"add_generation_prompt": rng.random() < 0.8}


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:8]
