"""What a chat's later turns lose when the drafter was paused during the first reply.

python benchmarks/long_chat.py DATASET
"""

import argparse
from typing import Any

from common import EXAMPLES, SMALL

import specjax
from specjax.bench.datasets import load_prompts
from specjax.engine.draft_length import AutomaticDraftLength
from specjax.engine.draft_length.costs import Costs

CHATS, NUM_DRAFTS = 4, 3
FOLLOW_UPS = [
    "Explain the second step again.",
    "Check your answer.",
    "Now double every number in the question, and solve it again.",
    "Say it more briefly.",
    "Write the solution as a Python function.",
    "What was my first question?",
    "Sum up our conversation.",
]


def set_costs(llm: specjax.LLM, drafter_share: float) -> None:
    """With costs that no timing changes."""
    engine = llm._engine
    draft_length: Any = AutomaticDraftLength(engine.loaded, engine.runner.programs.token_buckets)
    draft_length.costs = Costs(1000, drafter_share, engine.layout.policy.stepwise)
    draft_length.learn_timing, engine.draft_length = lambda timing: None, draft_length


def later_turns(llm: specjax.LLM, question: str, pauses: bool) -> tuple[int, int]:
    """Their tokens and their rounds."""
    llm.reset_prefix_cache()
    params = specjax.SamplingParams(temperature=0, max_tokens=96, max_speculative_tokens=NUM_DRAFTS)
    messages, tokens, rounds = [], 0, 0
    for turn, text in enumerate([question, *FOLLOW_UPS]):
        set_costs(llm, 100 if pauses and not turn else 1e-4)
        messages.append({"role": "user", "content": text})
        done = llm.chat(messages, params)[0].outputs[0]
        messages.append({"role": "assistant", "content": done.text})
        if turn:
            tokens += len(done.token_ids) - 1
            rounds += len(done.token_ids) - 1 - done.stats.num_accepted_tokens
    return tokens, rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    questions = [str(prompt) for prompt in load_prompts(parser.parse_args().dataset)[:CHATS]]
    for method in ("eagle3", "dflash", "dspark"):
        config = {"model": f"{EXAMPLES}-{method}", "enable_lookup": False}
        llm = specjax.LLM(SMALL, speculative_config=config, quantization="int8", max_model_len=2048)
        for pauses in (False, True):
            counts = [later_turns(llm, question, pauses) for question in questions]
            tokens, rounds = (sum(column) for column in zip(*counts, strict=True))
            name = "after a pause" if pauses else "never paused"
            print(f"{method}, {name}: {tokens / rounds:.2f} tokens a round, over {tokens}", flush=True)


if __name__ == "__main__":
    main()
