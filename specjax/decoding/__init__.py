"""The round, as pure functions of device state. Nothing here waits for the host or names a method.

Axes: S request slots, T tokens of a pass, R rows of logits, N drafts, V vocabulary.
"""
