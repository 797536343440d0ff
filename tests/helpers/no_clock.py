"""An engine that no clock sways: automatic N thinks drafts cheap, and grammars take no time."""

from types import SimpleNamespace

from specjax.engine.draft_length import costs
from specjax.engine.draft_length.costs import Costs
from specjax.engine.requests import guide

PRELUDE = f"import runpy; runpy.run_path({__file__!r})['apply'](setattr)\n"  # For a process of its own.


class GivenCosts(Costs):
    def __init__(self, knee, drafter_share, stepwise):
        super().__init__(200, 0.02, stepwise)

    def _update(self, seconds, rows, terms):
        self.observations += 1

    def load(self, path):
        pass

    def save(self, path):
        pass


def apply(set_attribute):
    set_attribute(costs, "Costs", GivenCosts)
    set_attribute(guide, "time", SimpleNamespace(thread_time=lambda: 0.0))
