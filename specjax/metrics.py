"""The kinds of metric that `LLM.get_metrics` returns. Their names and fields are vLLM's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """A named figure, such as "vllm:prompt_tokens". Its labels tell it from others of the same name."""

    name: str
    labels: dict[str, str]


@dataclass(frozen=True)
class Counter(Metric):
    """A count of what has happened so far."""

    value: int


@dataclass(frozen=True)
class Vector(Metric):
    """A count for each position in a draft."""

    values: list[int]


@dataclass(frozen=True)
class Gauge(Metric):
    """A figure that holds at this moment."""

    value: float


@dataclass(frozen=True)
class Histogram(Metric):
    """The distribution of some observed values.

    Attributes:
        count: The number of values.
        sum: Their total.
        buckets: For each of several bounds, how many of the values are at most that. The last is "+Inf".
    """

    count: int
    sum: float
    buckets: dict[str, int]
