"""Answer one prompt, with a smaller model of the same family as the drafter."""

import specjax

done = specjax.generate(
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "What is the capital of France?",
    speculative_config={"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "quantization": "int8"},
    temperature=0,
    max_tokens=64,
)
print(done.text)
print(f"{done.stats.mean_accepted_length:.2f} tokens for each pass of the target")
