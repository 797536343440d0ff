"""HTTP: the OpenAI API as vLLM serves it."""
