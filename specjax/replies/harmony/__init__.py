"""Harmony, the format of gpt-oss, in which thinking, text and calls are all messages of one kind.

    <|channel|>analysis<|message|>I need the weather.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{}<|call|>

A message's header says what its body is. So Harmony is not a pair of a `Thinking` and a `CallFormat`, and has
a parser and a grammar of its own.
"""

# The format's names among vLLM's parsers.
REASONING_PARSER, TOOL_CALL_PARSER = "openai_gptoss", "openai"
