"""The GPU's kernels, dtypes and sizes, on whatever device there is."""

import jax

from specjax.engine import devices
from specjax_kernels import CARDS
from specjax_kernels.gpu import ImaginedBackend, PallasBackend


def pallas(card="mi300x", **changes):
    if jax.default_backend() == "gpu":
        return PallasBackend(card=devices.select_backend().card)
    return ImaginedBackend(card=CARDS[card]._replace(**changes), interpret=True)


def use(monkeypatch, ops):
    monkeypatch.setattr(devices, "select_backend", lambda *_: ops)
    return ops
