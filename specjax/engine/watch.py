"""Noticing a drafter that is almost never right. The text stays exact, so nothing else would show it."""

from __future__ import annotations

import logging

log = logging.getLogger("specjax")

_SAMPLE, _FLOOR = 100, 0.03


class AcceptanceWatch:
    """Looks at the first drafts of an engine, and speaks at most once."""

    def __init__(self) -> None:
        self._drafts = self._hits = 0

    def count(self, accepted: int) -> None:
        self._drafts += 1
        self._hits += accepted > 0
        if self._drafts == _SAMPLE and self._hits < _FLOOR * _SAMPLE:
            log.warning(
                "Only %d of the first %d drafts had a token accepted, so drafting gains nothing. "
                "Check that the drafter was made for this very target and revision (not its base or a "
                "fine-tune), that prompts use the chat template and thinking mode of its training, and that "
                "its config has the right layer ids and mask token.",
                self._hits,
                _SAMPLE,
            )
