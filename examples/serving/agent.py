"""Run a tool-calling loop against `specjax serve` with the openai SDK: python agent.py [BASE_URL]

First serve a model that can call tools. SmolLM2's own chat template does not show tools to the model, so
SmolLM2 needs the template in this folder:

specjax serve HuggingFaceTB/SmolLM2-135M-Instruct --chat-template examples/serving/chatml_tools.jinja
"""

import json
import os
import sys
from typing import Any

from openai import OpenAI

WEATHER = {"Cairo": "34 degrees and sunny", "Oslo": "3 degrees and snowing", "Paris": "18 degrees and cloudy"}
TOOL: Any = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city now.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": list(WEATHER)}},
            "required": ["city"],
        },
        "strict": True,  # The server holds every call's arguments to the schema.
    },
}


def get_weather(city: str) -> str:
    return f"In {city} it is {WEATHER[city]}."


url = sys.argv[1] if len(sys.argv) > 1 else "http://localhost:8000/v1"
client = OpenAI(base_url=url, api_key=os.environ.get("SPECJAX_API_KEY", "none"))
model = client.models.list().data[0].id
messages: list[Any] = [{"role": "user", "content": "What is the weather in Oslo?"}]
for turn in range(5):
    reply = client.chat.completions.create(
        model=model,
        messages=messages,
        tools=[TOOL],
        # The first turn requires a call, because a small model would otherwise guess the weather.
        tool_choice="auto" if turn else "required",
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=1024,
    )
    messages.append(message := reply.choices[0].message)
    if not message.tool_calls:
        print(message.content)
        break
    for call in message.tool_calls:
        assert call.type == "function"
        result = get_weather(**json.loads(call.function.arguments))
        print(f"{call.function.name}({call.function.arguments}) -> {result}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
