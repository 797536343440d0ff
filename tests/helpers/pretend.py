"""The GPU's kernels, dtypes and sizes, on whatever device there is."""

from unittest import mock

import jax

import specjax
from specjax.engine.startup import devices
from specjax_kernels import CARDS
from specjax_kernels.gpu import PallasBackend, SimulatedBackend


def pallas(card="mi300x", **changes):
    if jax.default_backend() == "gpu":
        return PallasBackend(card=devices.select_backend().card)
    return SimulatedBackend(card=CARDS[card]._replace(**changes), interpret=True)


def llm(card, model, **settings):
    """Without a card, one to compare with: an ordinary one on a CPU, and the references on a GPU."""
    if card is None:
        if jax.default_backend() == "gpu":
            settings = {"kernels": "reference"} | settings
        return specjax.LLM(model, **settings)
    with mock.patch.object(devices, "select_backend", return_value=pallas(card)):
        return specjax.LLM(model, **settings)


def use(monkeypatch, ops):
    monkeypatch.setattr(devices, "select_backend", lambda *_: ops)
    return ops
