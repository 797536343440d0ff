"""`specjax tune`: the choice on made-up measurements, then the command and its report on tiny models."""

import contextlib
import html
import html.parser
import io
import json
import os
import re
import shlex
import shutil
import subprocess
from types import SimpleNamespace

import published
import pytest

from specjax import SamplingParams, drafters
from specjax.bench.measure import Speed, Spread, run_interleaved
from specjax.bench.tune import candidates
from specjax.bench.tune.candidates import Method
from specjax.bench.tune.charts import Chart, ticks_around
from specjax.bench.tune.choice import choose
from specjax.bench.tune.report import Report
from specjax.bench.tune.results import Piece, Point, Reply, Stage
from specjax.bench.tune.tracing import pieces_of, trace
from specjax.cli import main
from specjax.cli.tune import _show
from specjax.config import EngineConfig, SpeculativeConfig
from specjax.engine import Engine, programs
from specjax.engine.startup import loading

MARKUP = '</pre><img src=x id="bad">{{ 7*7 }}&amp;'
PROMPTS = [MARKUP, "\nTwo <!-- [bold]", "Three"]
FLAGS = ["--dtype", "float32", "--max-tokens", "12", "--ignore-eos", "--max-num-batched-tokens", "80"]


def measured(levels, noise=0.02, name="m"):
    """`levels` has the median speedup of each N, at each concurrency."""
    speed, stages = Speed(Spread(9, 9, 9), 1, 1), []
    for level, medians in levels.items():
        spreads = {n: Spread(value, value - noise, value + noise) for n, value in medians.items()}
        points = [Point(name, n, speed, spread, 1.5, [0.5], level) for n, spread in spreads.items()]
        stages.append(Stage(level, level, level, speed, points, []))
    return [Method(name, {"model": name}, [n for n in medians if n != "auto"])], stages


@pytest.mark.parametrize(
    ("levels", "noise", "expected"),
    [
        ({1: {"auto": 1.5, 2: 1.4, 4: 1.3}}, 0.02, "auto"),
        ({1: {"auto": 1.5, 2: 1.7, 4: 1.3}}, 0.15, "auto"),  # Their ranges overlap.
        ({1: {"auto": 1.5, 2: 1.53, 4: 1.3}}, 0.001, "auto"),  # Too small a lead.
        ({1: {"auto": 1.5, 2: 1.7, 4: 1.6}}, 0.02, 2),
        ({1: {"auto": 1.5, 2: 1.5}, 16: {"auto": 1.0, 2: 0.7}}, 0.02, "auto"),
        ({1: {"auto": 1.5, 2: 2.5}, 16: {"auto": 1.3, 2: 1.1}}, 0.02, "auto"),  # It loses under load.
        ({1: {"auto": 1.04, 2: 1.1}}, 0.05, 2),  # Only N = 2 leads plain decoding beyond the noise.
        ({1: {"auto": 1.01, 2: 0.8}, 4: {"auto": 0.99, 2: 0.6}}, 0.005, None),
        ({1: {"auto": 1.2, 2: 1.2}}, 0.25, None),
    ],
)
def test_automatic_n_stands_unless_it_is_beaten_beyond_the_noise(levels, noise, expected):
    config = choose(*measured(levels, noise)).speculative_config
    assert config == (expected and {"model": "m", "num_speculative_tokens": expected})


def test_a_schedule_is_chosen_when_the_best_n_falls_with_the_load():
    levels = {
        1: {"auto": 1.5, 2: 1.6, 4: 1.9},
        4: {"auto": 1.3, 2: 1.3, 4: 1.4},
        16: {"auto": 1.1, 2: 1.2, 4: 0.9},
        64: {"auto": 1.0, 2: 1.01, 4: 0.6},
    }
    choice = choose(*measured(levels))
    config = SpeculativeConfig.parse(json.dumps(choice.speculative_config))
    assert choice.speculative_config["num_speculative_tokens_per_batch_size"] == [
        [1, 8, 4],
        [9, 32, 2],
        [33, 64, 0],
    ]
    assert config.num_speculative_tokens == 4
    assert [speedup.median for speedup in choice.speedups] == [1.9, 1.4, 1.2, 1]


def test_a_gain_that_is_lost_under_load_is_not_passed_over_in_silence():
    choice = choose(*measured({1: {"auto": 1.3, 2: 1.0}, 4: {"auto": 0.7, 2: 0.7}}))
    assert choice.speculative_config is None and choice.reason.endswith("--concurrency 1.")


def test_the_faster_method_is_chosen():
    (slow, [stage]), (fast, [other]) = (
        measured({1: {"auto": speedup, 2: speedup}}, name=name) for name, speedup in (("a", 1.2), ("b", 1.6))
    )
    stage.points.extend(other.points)
    assert choose(slow + fast, [stage]).speculative_config == {"model": "b", "num_speculative_tokens": "auto"}


@pytest.mark.parametrize("values", [[1, 1], [1, 0.01, 1.02], [1, 0.97, 1.31], [1, 14.2]])
def test_a_chart_holds_its_marks_in_order(values):
    series = dict(zip(["auto", 12, 2], (Spread.of([value]) for value in values), strict=False))
    chart = Chart.of([series], ticks_around(values))
    assert chart.columns == [2, 12, "auto"][-len(values) :] and 2 <= len(chart.ticks) <= 8
    assert all(chart.top <= mark.y <= chart.bottom and chart.left < mark.x for mark in chart.marks(0))
    assert chart.y(2) < chart.y(1)


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def report_with(text):
    methods, stages = measured({1: {"auto": 1.5, 2: 1.4}}, name=text)
    replies = [Reply(text, 2, text, [Piece(kind, text) for kind in ("accepted", "rejected", "target")])]
    choice = choose(methods, stages)
    return Report(choice, {"model": text}, {"stop": [text]}, text, 3, text, text, methods, stages, replies)


def test_the_users_text_stays_text_everywhere():
    text = f"'\"></title></svg><script>{MARKUP}\x00\x1b\u202e\udcff"
    report = report_with(text)
    page, tame = Page(report.html().encode().decode()), Page(report_with("tame").html())
    assert (page.tags, page.attributes) == (tame.tags, tame.attributes)
    assert not {"script", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert text[:-4] + "\ufffd" * 4 in page.text and not set(text[-4:]) & set(page.text)
    assert json.loads(shlex.split(report.flag)[1])["model"] == text


def test_every_timed_run_starts_with_nothing_seen_and_the_order_turns(llms, monkeypatch):
    engine, calls = llms()._engine, []
    prepare = engine.prepare
    monkeypatch.setattr(engine, "reset_prefix_cache", lambda: calls.append("reset"))
    monkeypatch.setattr(engine, "prepare", lambda ids, *rest: calls.append(ids[0]) or prepare(ids, *rest))
    run_interleaved([(engine, [([token], SamplingParams(max_tokens=1))]) for token in (7, 8)], 1, 2)
    assert calls == ["reset", 7, "reset", 8, "reset", 8, "reset", 7]


def test_without_a_config_the_methods_that_need_no_checkpoint_are_tried(target, monkeypatch):
    monkeypatch.setattr(candidates, "METHODS", [one for one in drafters.METHODS if one.name != "scripted"])
    found = candidates._without_checkpoint(EngineConfig(model=target))
    assert sorted(config.method for config in found) == ["ngram", "suffix"]


def test_the_default_range_of_n_suits_the_method(target, near, tmp_path):
    base = EngineConfig(model=target)
    block = published.save("speculators-dflash", tmp_path, aux_hidden_state_layer_ids=[0, 1, 2])
    lookup, steps, blocks = (
        candidates._model_spec(base, **keys)
        for keys in ({"method": "ngram"}, {"model": near}, {"model": block})
    )
    assert candidates._worth_trying(lookup) == [1, 2, 3, 5, 8, 15]
    assert candidates._worth_trying(steps) == [1, 2, 3, 5, 8]
    assert (
        candidates._worth_trying(blocks)[-1]
        == json.loads((block / "config.json").read_text())["block_size"] - 1
    )


def test_names_say_only_what_sets_a_config_apart():
    configs = ["{model: a/x, revision: v1}", "{model: b/x, revision: v1}", "{model: c/y, revision: v1}"]
    configs += ["{method: ngram}", "{method: ngram, prompt_lookup_min: 2}"]
    names = candidates._names([SpeculativeConfig.parse(config) for config in configs])
    assert names == ["x (model=a/x)", "x (model=b/x)", "y", "ngram", "ngram (prompt_lookup_min=2)"]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("tune") / "<b>[bold]prompts.json"
    path.write_text(json.dumps(PROMPTS))
    return path


@pytest.fixture(scope="module")
def tuned(target, near, dataset):
    out, loads, load = dataset.with_name("report.html"), [], loading.load_weights
    args = ["tune", target, "--dataset", dataset, *FLAGS, "--concurrency", "4,1", "--repeats", "2"]
    args += ["-sc", f"{{model: {near}, num_speculative_tokens: 3}}", "--spec-tokens", "1", "--out", out]
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        pytest.raises(SystemExit, match="0"),
    ):
        patch.setattr(programs, "_buckets", lambda first, last, growth: [last])
        patch.setattr(loading, "load_weights", lambda *args: loads.append(args[1]) or load(*args))
        main([*map(str, args), "--json"])
    return SimpleNamespace(report=json.loads(stdout.getvalue()), page=out, loads=loads)


def test_a_sweep_times_every_n_at_every_level_on_one_target(tuned, target, near):
    report = tuned.report
    assert report["format_version"] == 1 and tuned.loads == [str(target)]
    assert report["methods"] == [
        {"name": near.name, "speculative_config": {"model": str(near)}, "depths": [1, 3]}
    ]
    assert [(level["concurrency"], level["requests"]) for level in report["levels"]] == [(1, 3), (4, 4)]
    for level in report["levels"]:
        automatic, one, three = level["points"]
        assert [point["num_speculative_tokens"] for point in level["points"]] == ["auto", 1, 3]
        assert {point["identical_outputs"] for point in level["points"]} == {level["requests"]}
        assert automatic["speed"]["output_tokens"] == 12 * level["requests"]
        assert one["mean_accepted_length"] == pytest.approx(1 + one["per_position_acceptance_rate"][0])
        assert one["mean_accepted_length"] < three["mean_accepted_length"]
        plain, _, fixed = level["rounds"]
        assert plain["tokens_per_request"] == 1 < fixed["tokens_per_request"] and fixed["draft_ms"] > 0
    assert "From concurrency 4 on, requests repeat" in tuned.page.read_text()


def test_the_sample_text_is_the_reply_with_the_rejected_drafts_beside_it(tuned, llms):
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    source = tuned.page.read_text("utf-8")
    for prompt, reply in zip(PROMPTS, tuned.report["replies"], strict=True):
        [expected] = llms().chat([{"role": "user", "content": prompt}], params)[0].outputs
        assert "".join(p["text"] for p in reply["pieces"] if p["kind"] != "rejected") == expected.text
        assert reply["prompt"] == prompt and prompt in Page(source).text
    kinds = [piece["kind"] for reply in tuned.report["replies"] for piece in reply["pieces"]]
    assert source.count("<ins>") - 1 == kinds.count("accepted") > 0  # The legend has one of each.
    assert source.count("<del>") - 1 == kinds.count("rejected") > 0


def test_a_character_left_open_is_no_rejected_draft(llms):
    params = SamplingParams(seed=0, max_tokens=40, ignore_eos=True)
    [piece] = pieces_of(trace(llms()._engine, [([7], params)], 1))
    assert piece.kind == "target" and "\ufffd" in piece.text


def test_the_result_for_people_ends_with_the_flag(capsys):
    _show(report_with("[bold]m"))
    lines = capsys.readouterr().out.splitlines()
    assert any(re.fullmatch(r"\[bold\]m, N = 2 +1.40 \(1.38-1.42\) *", line) for line in lines)
    assert lines[-1] == """--speculative-config '{"model": "[bold]m", "num_speculative_tokens": "auto"}'"""


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--out", "absent/report.html"], "Cannot write the report to absent/report.html"),
        (["--out", "."], "Cannot write the report"),
        (["--out", "./prompts.txt"], "would replace the data set"),
        (["--concurrency", "1;4"], "--concurrency takes"),
        (["--spec-tokens", "0,1"], "--spec-tokens takes"),
        (["--spec-tokens", "64"], "num_speculative_tokens=64 is not valid"),
        (["--repeats", "1"], "--repeats"),
        (["-sc", "{method: ngram}", "-sc", "{method: ngrams}"], "Did you mean 'ngram'"),
        (["-sc", "{method: ngram}", "-sc", "{model: /absent}"], "does not exist"),
        (["-sc", "{method: ngram}", "-sc", "{method: ngram, num_speculative_tokens: 2}"], "given twice"),
        (
            ["-sc", "{method: ngram, rejection_sample_method: synthetic, synthetic_acceptance_length: 2}"],
            "bench",
        ),
        (["--spec-method", "ngram", "--max-num-batched-tokens", "70"], "or lower --concurrency"),
    ],
)
def test_a_mistake_is_found_before_any_weight_is_read(run, target, tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(loading.ModelSpec, "load")
    (tmp_path / "prompts.txt").write_text("One\n")
    out, err = run("tune", target, "--dataset", "prompts.txt", *args, status=2)
    assert out == "" and message in err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["One\n"]


def test_a_long_prompt_is_found_before_the_rounds_compile_and_the_last_report_stays(
    run, target, tmp_path, monkeypatch
):
    monkeypatch.delattr(Engine, "warm_up")
    dataset, out = tmp_path / "prompts.txt", tmp_path / "report.html"
    dataset.write_text("One\n" + "x" * 200)
    out.write_text("Earlier")
    err = run("tune", target, "--dataset", dataset, "--spec-method", "ngram", "--out", out, status=2).err
    assert f"Prompt 2 of {dataset}" in err and out.read_text() == "Earlier"


@pytest.mark.slow
def test_the_report_fits_a_phone_in_a_browser(tuned, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Needs Chromium.")
    source = html.escape(tuned.page.read_text("utf-8"))
    (tmp_path / "phone.html").write_text(
        f"""<meta charset="utf-8"><iframe width="360" srcdoc="{source}" onload="
          const page = this.contentDocument, root = page.documentElement;
          page.querySelectorAll('details').forEach(one => one.open = true);
          document.body.textContent = JSON.stringify([
            root.scrollWidth - root.clientWidth, page.images.length, page.querySelectorAll('.chart').length,
            page.querySelectorAll('.prompt')[1].textContent.split('<')[0]])"></iframe>""",
        "utf-8",
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync" + " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    shown = subprocess.run(
        [*command, (tmp_path / "phone.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    assert json.loads(Page(shown.stdout).text) == [0, 0, 3, "\nTwo "]
