"""Anthropic's Messages API and OpenAI's Responses API, each as a translation of chat completions."""
