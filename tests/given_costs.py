"""Automatic N without a clock: whatever the rounds take, drafts are thought cheap, so it drafts."""

from specjax.engine.auto.costs import Costs

# For a process of its own.
PRELUDE = f"""
import runpy, specjax.engine.auto.navigator as navigator
navigator.Costs = runpy.run_path({__file__!r})["GivenCosts"]
"""


class GivenCosts(Costs):
    def __init__(self, knee, drafter_share, stepwise):
        super().__init__(200, 0.02, stepwise)

    def _update(self, seconds, rows, terms):
        self.observations += 1

    def load(self, path):
        pass

    def save(self, path):
        pass
