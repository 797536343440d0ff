"""The host's work for each request: checking it, applying its stop rules and grammar, and making its text."""
