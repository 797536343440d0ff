"""The form of a reply: grammars that constrain it, and the formats of thinking and of tool calls."""
