"""Answer several prompts in one batch.

On the CPU kernels, a seeded request gives the same text whatever else is in the batch.
"""

from specjax import LLM, SamplingParams

countries = ["Italy", "Japan", "Kenya", "Peru"]
chats = [[{"role": "user", "content": f"Name the capital of {country}."}] for country in countries]

llm = LLM("HuggingFaceTB/SmolLM2-360M-Instruct", quantization="int8")
results = llm.chat(chats, SamplingParams(temperature=0.3, seed=1, max_tokens=32))
for country, result in zip(countries, results, strict=True):
    print(f"{country}: {result.outputs[0].text}")
