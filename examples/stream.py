"""Stream an answer as it is generated.

The answer to a code edit repeats much of its prompt. The `ngram` method copies its drafts from the prompt, so
it needs no second model.
"""

from specjax import LLM, SamplingParams

CODE = """
def mean(values):
    return sum(values) / len(values)
"""

llm = LLM(
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    quantization="int8",
    speculative_config={"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5},
)
messages = [{"role": "user", "content": f"Add a docstring to this function.\n```python{CODE}```"}]
for delta in llm.stream(messages, SamplingParams(temperature=0, max_tokens=96)):
    print(delta.text, end="", flush=True)
print()
