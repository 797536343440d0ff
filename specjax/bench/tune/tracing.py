"""Recording an engine's rounds one by one, for the report's round times and sample replies.

Tracing stops the engine from running a round ahead, so no throughput figure comes from here.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence

from specjax.bench.measure import Job, run_jobs
from specjax.bench.tune.results import NumDrafts, Piece, RoundTime
from specjax.engine import Engine, RoundTrace
from specjax.engine.requests.detokenizer import Detokenizer

_CONTEXT = 4  # The number of earlier tokens that may affect how a token is decoded.
_PARTIAL = "\N{REPLACEMENT CHARACTER}"


def trace(engine: Engine, jobs: Sequence[Job], concurrency: int) -> list[RoundTrace]:
    """Run the jobs from an empty prefix cache, and return the record of every round."""
    rounds: list[RoundTrace] = []
    engine.reset_prefix_cache()
    engine.tracer = rounds.append
    try:
        run_jobs(engine, jobs, concurrency)
    finally:
        engine.tracer = None
    return rounds


def round_time(method: str | None, num_drafts: NumDrafts, rounds: list[RoundTrace]) -> RoundTime | None:
    """Average the rounds that only decoded. Return None if every reply ended with its first token."""
    decoding = [one for one in rounds if one.blocks and not one.prompt_rows]
    if not decoding:
        return None
    return RoundTime(
        method,
        num_drafts,
        1e3 * statistics.fmean(one.verify_seconds for one in decoding),
        1e3 * statistics.fmean(one.draft_seconds for one in decoding),
        1e3 * statistics.fmean(one.host_seconds for one in decoding),
        statistics.fmean(len(block.tokens) for one in decoding for block in one.blocks),
    )


def pieces_of(rounds: list[RoundTrace]) -> list[Piece]:
    """Split the reply to a single traced request into pieces, by where its tokens came from.

    A character that spans several tokens belongs to the token that completes it.
    """
    blocks = [block for one in rounds for block in one.blocks]
    sample = blocks[0].sample
    request, tokenizer = sample.request, sample.request.tokenizer
    assert tokenizer and sample.completion
    stream, text = Detokenizer(tokenizer, request.params, request.prompt), sample.completion.text
    pieces, length = [], len(request.prompt)
    for block in blocks:
        for position, token in enumerate(block.tokens[: len(sample.tokens) - length]):
            if position == block.accepted < len(block.drafts):
                before = sample.tokens[:length][-_CONTEXT:]
                known, whole = tokenizer.decode(before), tokenizer.decode(before + block.drafts[position:])
                pieces.append(Piece("rejected", whole[len(known.rstrip(_PARTIAL)) :]))
            start, length = len(stream.text), length + 1
            stream.add(token, drafted=False, may_stop=False)
            end = None if length == len(sample.tokens) else len(stream.text)
            pieces.append(Piece("accepted" if position < block.accepted else "target", text[start:end]))
    groups = itertools.groupby((piece for piece in pieces if piece.text), key=lambda piece: piece.kind)
    return [Piece(kind, "".join(piece.text for piece in group)) for kind, group in groups]
