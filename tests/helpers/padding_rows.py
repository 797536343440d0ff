"""One model saved with 288 and with 320 rows in its tables, so that it is known which drafts must stand."""

import itertools
import re

import exactness
import families
import tiny

import specjax
from specjax import SamplingParams

FEW, MANY, NUM_DRAFTS = 288, 320, 3
PROMPT = [*tiny.random_tokens(9), FEW - 1]
SIZES = {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 16}


def save(folder, rows, **changes):
    """The further tokens are as likely as any. Their embeddings are zero, as those that a drafter lacks."""
    model = families.build("qwen2", vocab_size=MANY, use_sliding_window=False, **changes)
    model.model.embed_tokens.weight[FEW:] = 0
    model.resize_token_embeddings(rows)
    model.save_pretrained(folder / str(rows))
    return tiny.save_tokenizer(folder / str(rows))


def accepted_per_position(tokens):
    """For a drafter that is right about every token for which it has a row, and wrong about the others."""
    rest, rounds = tokens[1:], []
    while len(rest) > 1:
        room = rest[: min(NUM_DRAFTS, len(rest) - 1)]
        rounds.append(len(list(itertools.takewhile(lambda token: token < FEW, room))))
        rest = rest[rounds[-1] + 1 :]
    return [sum(count > position for count in rounds) for position in range(NUM_DRAFTS)]


def check_drafts(folder, target_rows, method, devices=1):
    target, drafter = save(folder, target_rows), save(folder, FEW + MANY - target_rows)
    config = {"model": drafter, "num_speculative_tokens": NUM_DRAFTS, "draft_sample_method": method}
    llm = specjax.LLM(target, speculative_config=config, tensor_parallel_size=devices, **SIZES)
    last, temperature = target_rows - 1, float(method != "greedy")

    def complete(**settings):
        params = SamplingParams(seed=0, temperature=temperature, max_tokens=60, ignore_eos=True, **settings)
        drafts, [result] = exactness.drafts_and_results(llm, tiny.ids(PROMPT), params)
        assert all(0 <= token < target_rows for draft in drafts for token in draft)
        if method != "probabilistic":
            plain = tiny.complete(llm, PROMPT, params.model_copy(update={"max_speculative_tokens": 0}))
            assert result.outputs[0].token_ids == plain.token_ids
        return result.outputs[0], {token for draft in drafts for token in draft}

    done, drafted = complete(logit_bias={last: 5.0, FEW - 1: 5.0}, frequency_penalty=0.5)
    assert last in done.token_ids and max(drafted) == FEW - 1
    if method == "probabilistic" and target_rows == MANY:  # There the two distributions differ everywhere.
        done, _ = complete(logit_bias=dict.fromkeys(range(FEW, MANY), -100))
    assert list(done.stats.num_accepted_tokens_per_pos) == accepted_per_position(done.token_ids)

    done, _ = complete(allowed_token_ids=[last - 1, last])
    assert set(done.token_ids) <= {last - 1, last} and len(done.token_ids) == 60

    done, _ = complete(structured_outputs={"regex": "[ -~]{70}"}, logit_bias={10: 6.0, last: 6.0})
    assert re.fullmatch("[ -~]{60}", done.text) and done.stats.num_accepted_tokens > 0
