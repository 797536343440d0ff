"""Automatic N, on the host: what rounds cost, what gets accepted, and what to draft in view of both."""

from specjax.engine.draft_length.automatic import AutoPilot

__all__ = ["AutoPilot"]
