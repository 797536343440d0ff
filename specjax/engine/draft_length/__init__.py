"""Deciding N, the number of drafts in each round. It is either fixed by the settings, or automatic.

Automatic N measures what rounds cost (`costs`) and how often drafts are accepted (`acceptance`), computes
the best N from both (`choice`), and applies that from round to round (`automatic`).
"""

from specjax.engine.draft_length.automatic import AutomaticDraftLength
from specjax.engine.draft_length.fixed import Decision, DraftLength, NoDrafts, Outcome

__all__ = ["AutomaticDraftLength", "Decision", "DraftLength", "NoDrafts", "Outcome"]
