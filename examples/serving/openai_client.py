"""Stream an answer from `specjax serve` with the openai SDK: python openai_client.py [BASE_URL]"""

import os
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://localhost:8000/v1"
client = OpenAI(base_url=url, api_key=os.environ.get("SPECJAX_API_KEY", "none"))
for chunk in client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Why is the sky blue?"}],
    temperature=0,
    max_tokens=128,
    stream=True,
    stream_options={"include_usage": True},
):
    for choice in chunk.choices:
        print(choice.delta.content, end="", flush=True)
    # If the server has a drafter, the last chunk carries the acceptance statistics.
    if metrics := getattr(chunk, "metrics", None):
        print(f"\n\nMean accepted length {metrics['speculative_decoding']['mean_acceptance_length']:.2f}")
