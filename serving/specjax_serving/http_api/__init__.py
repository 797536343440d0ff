"""The HTTP server, which offers the OpenAI API as vLLM does."""
