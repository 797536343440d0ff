"""The form of a reply: the grammars that constrain it, and the formats of thinking and of tool calls.

`reply_formats.ReplyFormats` is the entry point. For each request it builds a grammar (`grammar`, `schemas`),
compiles it with llguidance (`compiler`), and says how `parser.ReplyParser` is to split the reply into
reasoning, content and tool calls. A marker is a fixed text that delimits one of those, such as `<think>`.

Each of the `formats` of tool calls has two parsers. A lenient one reads a whole call, and alone decides what
it means. A strict one, which `call_stream` runs, gives out the arguments while they are being written.
gpt-oss's format, `harmony`, covers thinking and calls at once, and has its own parser and grammar.
"""
