"""The child process of a card's trial, on a pretended card: `faulty_trial.py FAULTS JOB...`.

Its clock is made up. Each call takes one tick, and a slow kernel ten more.
"""

import itertools
import os
import sys
from types import SimpleNamespace

import jax
import pretend

from specjax.engine.startup import devices, trial_child
from specjax_kernels import Backend
from specjax_kernels.gpu import delta, lookup, routing, trials

ticks = itertools.count()


def waste_time():
    jax.debug.callback(lambda: [next(ticks) for _ in range(10)] and None)


def wrong():
    right = routing.best_few
    routing.best_few = lambda target, scores, count: right(target, scores.at[5, 7].set(99), count=count)


def slow():
    right = lookup.longest_match
    lookup.longest_match = lambda *args: waste_time() or right(*args)


def slow_as_listed():
    right, listed = delta.delta_net, pretend.pallas().card.tiles

    def delta_net(target, *args):
        if target.card.tiles == listed:
            waste_time()
        return right(target, *args)

    delta.delta_net = delta_net


def crash():
    routing.best_few = lambda *args, **options: os.abort()


def no_reference():
    Backend.longest_match = staticmethod(lambda *args: 1 / 0)


def graphs_crash():
    trial_child.texts = lambda ops: ops.graphs and os.abort()


def graphs_differ():
    trial_child.texts = lambda ops: [ops.graphs]


def no_device():
    devices.select_backend = lambda *_: sys.exit("No device.")


if __name__ == "__main__":
    devices.select_backend = lambda *_: pretend.pallas()
    trials.time = SimpleNamespace(perf_counter=lambda: next(ticks))
    print("A driver says hello.", end="")
    for fault in sys.argv[1].split():
        globals()[fault]()
    trial_child.main(sys.argv[2:])
