"""Stream several answers at once in an asyncio program. The engine batches them."""

import asyncio

from specjax import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-360M-Instruct", quantization="int8")


async def ask(country: str) -> str:
    messages = [{"role": "user", "content": f"Name the capital of {country}."}]
    params = SamplingParams(temperature=0, max_tokens=32)
    return "".join([delta.text async for delta in llm.astream(messages, params)])


async def main() -> None:
    for answer in asyncio.as_completed([ask(country) for country in ("Italy", "Japan", "Kenya", "Peru")]):
        print(await answer)


asyncio.run(main())
