"""The parts of automatic N that run on the host, on recorded acceptance and known costs."""

import json

import numpy as np
import pytest

from specjax.engine.draft_length import choice
from specjax.engine.draft_length.acceptance import Acceptance, RequestAcceptance
from specjax.engine.draft_length.costs import Costs

# Drafts accepted in each round, of 7: SmolLM2-135M with the example EAGLE-3 drafter, on training prompts.
TRACES = {
    "arithmetic": (
        "7541200201100623001203202630420201004230101331012172232717174001350014511541134010120010770020001011"
        "0211023441276173117476171000101010030027736133000115072030051570070711401552206730301027136751020021"
        "1171240127216437645300100431122372"
    ),
    "chat": (
        "3001000001000000100110020010002010210000010010020010030100000220100100110000010100011000000002002000"
        "0013000010621010000000121005002000000001020100224000400011001300001000101103110411200000010102070000"
        "0000001110000000002001000000001114000021007100021115001000212000100060031170002110000006000231600000"
    ),
    "hot": (
        "0000000000001000000100000001000000000001001100000100000000001000000010000000000000000000121100000000"
        "0000001000000200200000000000000000000000000000100000000000100000000000000000000000000000000010010000"
        "0101001000000000010002000101000000000000000000300001000000000000001000000200200001000000000000000000"
    ),
}
# The rows that cost as much as reading the weights, a drafting step against a plain one, and the requests.
MACHINES = {
    "cpu": (6, 0.06, 1),
    "dear drafter": (6, 0.4, 1),
    "busy cpu": (6, 0.06, 16),
    "gpu": (200, 0.05, 8),
}


def seconds(machine):
    knee, share, requests = MACHINES[machine]
    verify = 1 + (requests + np.arange(7 * requests + 1)) / knee
    return requests, verify, share * verify[0] * np.arange(8)


def replay(trace, machine, choose, see=lambda accepted, num_drafts: None):
    requests, verify, draft = seconds(machine)
    tokens = time = 0
    for accepted in 3 * [*map(int, TRACES[trace])]:
        num_drafts = choose()
        tokens, time = (
            tokens + 1 + min(accepted, num_drafts),
            time + verify[num_drafts * requests] + draft[num_drafts],
        )
        see(accepted, num_drafts)
    return tokens / time


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("trace", TRACES)
def test_the_policy_keeps_up_with_the_best_fixed_n(trace, machine):
    acceptance, request, (requests, verify, draft) = Acceptance(7), RequestAcceptance(0), seconds(machine)

    def choose():
        survival = acceptance.of([request])[1].cumprod(axis=1).repeat(requests, axis=0)
        return round(choice.best_drafts(survival, requests, verify, draft)[0].mean())

    def see(accepted, num_drafts):
        for position in range(min(accepted + 1, max(num_drafts, 1))):
            acceptance.update(request, 0, position, position < accepted)

    fixed = [replay(trace, machine, lambda num_drafts=num_drafts: num_drafts) for num_drafts in range(8)]
    assert replay(trace, machine, choose, see) >= 0.95 * max(fixed)
    assert min(fixed) < 0.9 * max(fixed)


def test_a_batch_spends_its_rows_on_the_likeliest_drafts():
    survival = np.array([[0.95, 0.9, 0.85], [0.6, 0.2, 0.1], [0.1, 0.0, 0.0]])
    verify = np.array([1] * 5 + [2] * 5)  # A bucket has room for four drafts.
    drafts, rate = choice.best_drafts(survival, 3, verify, 0.01 * np.arange(4))
    assert drafts.tolist() == [3, 1, 0]
    assert rate == pytest.approx((3 + 0.95 + 0.9 + 0.85 + 0.6) / 1.03)


def test_a_dear_drafter_must_promise_more_than_a_cheap_one():
    """Both would be 10% faster than plain decoding."""
    verify = np.ones(2)
    for chance, seconds, drafts in ((0.21, 0.1, 1), (0.76, 0.6, 0)):
        assert choice.best_drafts(np.array([[chance]]), 1, verify, np.array([0, seconds]))[0] == [drafts]


def test_confidence_is_calibrated_for_each_temperature_and_request():
    acceptance, usual, odd, rng = (
        Acceptance(1),
        RequestAcceptance(0),
        RequestAcceptance(0),
        np.random.default_rng(0),
    )
    for _ in range(600):
        acceptance.update(usual, 7, 0, rng.random() < 0.4)
    for _ in range(12):
        acceptance.update(odd, 7, 0, True)
    own, fresh, hot = acceptance.of([odd, RequestAcceptance(0), RequestAcceptance(1.5)])[0][:, 7]
    assert fresh == pytest.approx(0.45, abs=0.1)
    assert fresh + 0.15 < own < hot == 0.9


def test_positions_that_were_never_reached_follow_the_first():
    acceptance = Acceptance(3)
    for index in range(50):
        acceptance.update(RequestAcceptance(0), 0, 0, index % 10 == 0)
    first, *later = acceptance.of([RequestAcceptance(0)])[1][0]
    assert first < 0.2 and later == pytest.approx([first, first])


def learn(costs, rounds=400):
    """The machine's speed drifts, and now and then something else takes most of it."""
    rng, speed = np.random.default_rng(0), 0.02
    for _ in range(rounds):
        speed *= np.exp(rng.normal(0, 0.02))
        rows, steps = rng.choice([1, 2, 4, 8, 16, 64]), rng.integers(1, 6)
        noise = np.exp(rng.normal(0, 0.07, 2)) * (4 if rng.random() < 0.03 else 1)
        costs.saw_verify(speed * max(1, rows / 4) * noise[0], rows, 1, 0)
        costs.saw_draft(speed * 0.1 * steps * noise[1], 1, steps)
    return costs


def shape(costs):
    verify = costs.verify_seconds(np.array([1, 4, 16, 64]), 1)
    return np.append(verify, costs.draft_seconds(1, np.array(4))) / verify[0]


@pytest.mark.parametrize("knee", [2, 200])
def test_costs_are_learned_from_a_wrong_start(knee):
    assert shape(learn(Costs(knee, 0.4, True))) == pytest.approx([1, 1, 4, 16, 0.4], rel=0.15)


def test_a_drafter_that_was_thought_to_be_free_soon_gets_its_price():
    costs = Costs(6, 0.4, True)
    for rounds, share in ((300, 0.005), (30, 0.4)):
        for _ in range(rounds):
            costs.saw_verify(0.02, 1, 1, 0)
            costs.saw_draft(0.02 * share, 1, 1)
        found = costs.draft_seconds(1, np.array(1)) / costs.verify_seconds(np.array(1), 1)
        assert found == pytest.approx(share, rel=0.2)


@pytest.mark.parametrize("slowdown", [3, 10])
def test_one_slow_early_prompt_does_not_make_rows_dear_for_good(slowdown):
    costs = Costs(6, 0.4, True)
    for index, rows in enumerate([1, 40, *[1] * 7, *[90, 1] * 12]):
        seconds = (1 + (rows - 1) / 20) * (slowdown if index == 1 else 1)
        costs.saw_verify(0.004 * seconds, rows, 1, rows if rows > 1 else 0)
    one, eight = costs.verify_seconds(np.array([1, 8]), 1)
    assert eight / one == pytest.approx(1.35, rel=0.25)


def test_costs_are_kept_and_a_bad_file_is_passed_over(tmp_path):
    path, learned, fresh = (
        tmp_path / "new" / "costs.json",
        learn(Costs(6, 0.4, True)),
        shape(Costs(6, 0.4, True)),
    )

    def loaded():
        costs = Costs(6, 0.4, True)
        costs.load(path)
        return shape(costs).tolist()

    learned.save(path)
    learned.save(path / "below a file")
    assert loaded() == shape(learned).tolist() != fresh.tolist()
    content = json.loads(path.read_text())
    changes = [
        {"format_version": 2},
        {"mean": [0]},
        {"mean": [float("nan")] * 20},
        {"spread": [[0] * 20] * 20},
    ]
    for text in ["", "[]", path.read_text()[:99], *(json.dumps(content | change) for change in changes)]:
        path.write_text(text)
        assert loaded() == fresh.tolist()
