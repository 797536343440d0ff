"""The pieces that targets and drafters are built from.

Modules hold weights only; whatever changes is an argument and a result. They work on a flat axis of
tokens, of which the first `live` matter.
"""
