"""Run drafters that specjax trained in their publishers' own packages, and compare.

    python benchmarks/publishers.py DATASET DRAFTER...

A drafter in Z-Lab's layout generates through `dflash`; speculators loads any other. docs/training.md says
what to install.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from common import SMALL, encode_sets, load
from transformers import AutoModelForCausalLM

from specjax import SamplingParams
from specjax.bench.drafts import draft_logits, with_default_drafts
from specjax.checkpoint import Checkpoint
from specjax.engine import Engine, LoadedModel

MAX_TOKENS = 96


def blocks_of(engine: Engine, prompt: list[int]) -> list[list[int]]:
    blocks: list[list[int]] = []
    params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS)
    engine.submit(engine.prepare(prompt, params, lambda delta: blocks.append(delta.token_ids)))
    while engine.busy:
        engine.step()
    return blocks


def with_dflash(folder: str, loaded: LoadedModel, target: Any, prompts: list[list[int]]) -> bool:
    from dflash import model as package

    package._cuda_time = time.perf_counter  # Its statistics wait for a GPU.
    [architecture] = Checkpoint.open(folder).config["architectures"]
    drafter = getattr(package, architecture).from_pretrained(folder, dtype=torch.float32)
    engine, same, lengths = Engine(loaded), 0, []
    for prompt in prompts:
        ours = blocks_of(engine, prompt)
        theirs = package.dflash_generate(
            drafter, target, torch.tensor([prompt]), MAX_TOKENS, list(loaded.eos_token_ids), return_stats=True
        )
        lengths += theirs.acceptance_lengths
        same += [len(block) for block in ours[1:]] == theirs.acceptance_lengths
    print(
        f"{folder}: every round accepts the same length on {same} of {len(prompts)} prompts "
        f"({len(lengths)} rounds, mean {np.mean(lengths):.2f})."
    )
    return same == len(prompts)


def speculators_logits(
    drafter: Any, states: Sequence[torch.Tensor], text: list[int], anchors: list[int], num_drafts: int
) -> np.ndarray:
    ids, features = torch.tensor([text]), torch.cat([states[tap] for tap in drafter.target_layer_ids], dim=-1)
    documents, results = torch.zeros_like(ids), []
    if not hasattr(drafter, "block_size"):
        hook = drafter.lm_head.register_forward_hook(lambda module, inputs, logits: results.append(logits[0]))
        drafter(features, ids.roll(-1), documents, ttt_steps=num_drafts)
        hook.remove()
        return torch.stack(results, dim=1)[[anchor - 1 for anchor in anchors]].numpy()
    for anchor in anchors:
        chosen = (torch.arange(len(text)) == anchor)[None].long()
        final, logits, *_ = drafter._backbone_forward(
            features, ids, chosen, states[0], documents, max_anchors=1
        )
        final, logits = final[:, -num_drafts:], logits[:, -num_drafts:]
        if head := getattr(drafter, "markov_head", None):
            logits = logits + head.block_bias(
                prev_token_ids=ids[:, anchor : anchor + num_drafts], hidden_states=final
            )
        if selector := getattr(drafter, "candidate_selector", None):
            candidates, previous = logits.topk(selector.top_k).indices, ids[:, anchor : anchor + num_drafts]
            scores = selector.score_candidates(logits, final, previous, candidates)
            logits = torch.full_like(logits, -torch.inf).scatter(2, candidates, scores)
        results.append(logits[0])
    return torch.stack(results).numpy()


def with_speculators(folder: str, loaded: LoadedModel, target: Any, prompts: list[list[int]]) -> bool:
    sys.modules["speculators.train.data"] = mock.MagicMock()  # It imports packages that only training needs.
    from speculators import SpeculatorModel, SpeculatorModelConfig

    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    drafter = SpeculatorModel.from_pretrained(folder, config=config, dtype=torch.float32)
    engine, num_drafts, errors, same = Engine(loaded), loaded.layout.max_drafts, [], []
    for prompt in prompts[:2]:
        text = prompt + [token for block in blocks_of(engine, prompt) for token in block]
        anchors = list(range(len(prompt), len(text) - num_drafts - 2, 5))
        states = target(torch.tensor([text]), output_hidden_states=True).hidden_states
        ours, theirs = (
            draft_logits(loaded, text, anchors)[0],
            speculators_logits(drafter, states, text, anchors, num_drafts),
        )
        ours = ours if drafter.t2d is None else ours[..., drafter.t2d.numpy()]
        errors.append(np.abs(ours.clip(-1e9) - theirs.clip(-1e9)).max())  # What is no candidate has -inf.
        same += (ours.argmax(2) == theirs.argmax(2)).ravel().tolist()
    print(
        f"{folder}: logits differ by at most {max(errors):.1e}; "
        f"the same best token in {sum(same)} of {len(same)}."
    )
    return max(errors) < 1e-2


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("drafters", nargs="+")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--prompts", type=int, default=6)
    args = parser.parse_args()
    target, agreed = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), []
    for folder in args.drafters:
        fixed = with_default_drafts(args.model, model=folder)
        loaded = load(args.model, dtype="float32", speculative_config=fixed)
        [prompts] = encode_sets(loaded, [args.dataset], args.prompts).values()
        compare = with_dflash if "dflash_config" in Checkpoint.open(folder).config else with_speculators
        agreed.append(compare(folder, loaded, target, prompts))
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
