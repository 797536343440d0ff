"""The report of `specjax tune`, as data for `--json` and as a self-contained HTML page."""

from __future__ import annotations

import json
import re
import shlex
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from specjax.bench.measure import Spread
from specjax.bench.tune.candidates import Method
from specjax.bench.tune.charts import Chart, ticks_around
from specjax.bench.tune.choice import Choice
from specjax.bench.tune.results import NumDrafts, Reply, Stage, label

# Control characters, overrides of text direction, and the surrogates that a file name gets if it is not
# UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Report:
    """The recommended config, with the settings and the measurements that led to it."""

    choice: Choice
    settings: dict[str, Any]
    sampling: dict[str, Any]
    dataset: str
    repeats: int
    device: str
    kernels: str
    methods: list[Method]
    levels: list[Stage]
    replies: list[Reply]

    @property
    def flag(self) -> str | None:
        """The command-line flag for the recommended config, or None if that is plain decoding."""
        config = self.choice.speculative_config
        return None if config is None else f"--speculative-config {shlex.quote(json.dumps(config))}"

    @property
    def notes(self) -> list[str]:
        """The warnings that a reader should see before trusting the figures."""
        notes = []
        if short := [stage for stage in self.levels if stage.distinct_prompts < stage.requests]:
            notes.append(
                f"From concurrency {short[0].concurrency} on, requests repeat the data set's prompts, which "
                f"flatters a lookup. Give it at least {short[-1].requests}."
            )
        points = [(point, stage) for stage in self.levels for point in stage.points]
        if names := {point.method: 0 for point, stage in points if point.identical_outputs < stage.requests}:
            notes.append(
                f"Some replies differ from plain decoding's, with {'; '.join(names)}. Rejection sampling "
                "does that, and so can a near-tie anywhere but on the CPU kernels."
            )
        return notes

    def html(self) -> str:
        environment = jinja2.Environment(
            autoescape=True,
            finalize=_printable,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        folder = resources.files(__package__)
        template = environment.from_string((folder / "report.html.jinja").read_text("utf-8"))
        return template.render(
            report=self,
            style=Markup((folder / "report.css").read_text("utf-8")),
            speedups=self._speedup_charts(),
            acceptance=self._acceptance_chart(),
            label=label,
        )

    def _speedup_charts(self) -> list[Chart]:
        """Return a chart for each concurrency. They share one scale, which includes a speedup of 1."""
        spreads = [point.speedup for stage in self.levels for point in stage.points]
        ticks = ticks_around([1, *(end for spread in spreads for end in (spread.low, spread.high))])
        return [
            Chart.of(
                [{n: point.speedup for n, point in stage.of(method.name).items()} for method in self.methods],
                ticks,
            )
            for stage in self.levels
        ]

    def _acceptance_chart(self) -> Chart:
        """Chart each method's acceptance by position, at its largest fixed N and the highest concurrency."""
        series: list[dict[NumDrafts, Spread]] = []
        for method in self.methods:
            rates = self.levels[-1].of(method.name)[method.depths[-1]].per_position_acceptance_rate
            series.append({position: Spread.of([rate]) for position, rate in enumerate(rates, 1)})
        return Chart.of(series, [0, 0.25, 0.5, 0.75, 1])


def _printable(value: Any) -> Any:
    """Replace the unprintable characters in a value that the template prints.

    `Markup` is left alone, since its pieces have already been through this function.
    """
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", value) if type(value) is str else value
