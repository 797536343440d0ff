"""Counting the kernel launches, host waits and memory traffic of compiled programs, from XLA's HLO.

The counts come from the text of the optimised HLO, so the program does not have to be run.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from specjax.engine.programs import Call, Programs

# The ops that launch no kernel.
_FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "add-dependency",
    "opt-barrier",
}
_IN_PLACE = "scatter", "dynamic-update-slice"
# The parameters that a program should never copy: the weights and the caches.
_GUARDED = re.compile(r'op_name="(weights\[|state\.(memory\.)?cache\.(pages|recurrent))')
# Both sizes are in elements. A parameter below the first is not guarded, and neither is a vector, such as the
# experts' biases. An op that reads a guarded array copies it if it writes half as many elements, or the
# second size.
_SMALLEST_GUARDED, _ALWAYS_A_COPY = 1 << 16, 1 << 26


@dataclass
class Counts:
    """What one or more compiled calls make a GPU and its host do."""

    # Pallas kernels are counted by name, and XLA's own kernels by their kind of op.
    launches: Counter[str] = field(default_factory=Counter)
    host_waits: int = 0  # The predicates that the host must read back before it can launch more.
    bytes_written: int = 0  # The bytes that XLA's own kernels write, apart from updates in place.
    # The ops that copy, widen or concatenate a weight or a cache.
    copies: list[str] = field(default_factory=list)
    working_bytes: int = 0

    def __add__(self, other: Counts) -> Counts:
        """Return the counts of running one call after the other."""
        return Counts(
            self.launches + other.launches,
            self.host_waits + other.host_waits,
            self.bytes_written + other.bytes_written,
            self.copies + other.copies,
            max(self.working_bytes, other.working_bytes),
        )

    def figures(self) -> dict[str, int]:
        """Return the totals, under the keys that reports use."""
        return {
            "launches": self.launches.total(),
            "host_waits": self.host_waits,
            "bytes_written": self.bytes_written,
            "weight_or_cache_copies": len(self.copies),
            "working_bytes": self.working_bytes,
        }

    def __str__(self) -> str:
        return (
            f"{self.launches.total()} launches, {self.host_waits} host waits, "
            f"{self.bytes_written / 1e6:.0f} MB written, {len(self.copies)} copies of a weight or cache, "
            f"{self.working_bytes / 1e6:.0f} MB of working memory"
        )


class _Array(NamedTuple):
    elements: int
    bits: int


class _Instruction(NamedTuple):
    """One line of HLO: `%name = shape op(rest`."""

    name: str
    shape: str
    op: str
    rest: str

    @property
    def results(self) -> list[_Array]:
        arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", self.shape)
        return [
            _Array(math.prod(map(int, re.findall(r"\d+", sides))), int(bits or 8)) for bits, sides in arrays
        ]

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.rest.partition("), ")[0])

    @property
    def updated_in_place(self) -> list[str]:
        """The operands of a custom call that its outputs alias."""
        aliases = re.search(r"output_to_operand_aliasing=([^a-z]*)", self.rest)
        return [
            self.operands[int(index)] for index in re.findall(r": \((\d+),", aliases[1] if aliases else "")
        ]

    def called(self, attribute: str) -> list[str]:
        """Return the computations that an attribute names. `attribute` is a regex."""
        lists = re.findall(rf"{attribute}=(\{{[^}}]*|%[\w.-]+)", self.rest)
        return re.findall(r"%([\w.-]+)", " ".join(lists))


def of_calls(programs: Programs, calls: Sequence[Call]) -> Counts:
    """Compile the calls, and return the counts of running them one after another.

    A kernel that does not compile is an error here, and is not replaced by its reference.
    """
    programs.compile(calls, fall_back=False)
    counts = {call: of_text(programs.compiled(call).as_text()) for call in set(calls)}
    for call, one in counts.items():
        one.working_bytes = programs.compiled(call).memory_analysis().temp_size_in_bytes
    return sum((counts[call] for call in calls), Counts())


def of_text(text: str) -> Counts:
    """Return the counts for the text of an HLO module.

    A loop of unknown length counts as one iteration, and a conditional as its branch with the most launches.
    """
    computations: dict[str, list[_Instruction]] = {}
    for line in text.splitlines():
        if head := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            body = computations["ENTRY" if head[1] else head[2]] = []
        elif parts := re.match(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*)", line):
            body.append(_Instruction(*parts.groups()))

    def written(item: _Instruction) -> list[_Array]:
        inner = [step for name in item.called("calls") for step in computations[name]] or [item]
        in_place = [array for step in inner if step.op in _IN_PLACE for array in step.results]
        return list((Counter(item.results) - Counter(in_place)).elements())

    def least_copy(item: _Instruction, read: set[int]) -> int:
        """A lookup of rows in a quantised table is measured against the table, and not against its scales."""
        gathers = any(step.op == "gather" for name in item.called("calls") for step in computations[name])
        return min((max(read) if gathers else min(read)) // 2, _ALWAYS_A_COPY)

    def count(name: str) -> Counts:
        total = Counts()
        guarded: dict[str, set[int]] = {}  # The sizes of the weights and caches that each value holds.
        for item in computations[name]:
            sizes = {array.elements for array in item.results}
            read = set().union(*(guarded.get(operand, ()) for operand in item.operands))
            if item.op == "parameter" and _GUARDED.search(item.rest) and "," in item.shape:
                read = {size for size in sizes if size >= _SMALLEST_GUARDED}
            if item.op == "custom-call":
                read = set().union(*(guarded.get(operand, ()) for operand in item.updated_in_place))
            guarded[item.name] = read & sizes

            if item.op == "while":
                known = re.search(r'known_trip_count":\{"n":"(\d+)', item.rest)
                total = sum([count(*item.called("body"))] * (int(known[1]) if known else 1), total)
                total.host_waits += 0 if known else 2
            elif item.op == "conditional":
                branches = map(count, item.called("(?:branch_computations|e_computation)"))
                total += max(branches, key=lambda branch: branch.launches.total())
                total.host_waits += 1
            elif item.op == "call":
                total += count(*item.called("to_apply"))
            elif item.op == "custom-call":
                kernel = re.search(r"(\w+)/pallas_call", item.rest)
                total.launches[kernel[1] if kernel else "library call"] += 1
            elif item.op not in _FREE and not item.op.endswith("-done"):
                total.launches[item.op] += 1
                arrays = written(item)
                total.bytes_written += sum(array.elements * array.bits // 8 for array in arrays)
                if read and any(array.elements >= least_copy(item, read) for array in arrays):
                    total.copies.append(f"{item.name} {item.shape}")
        return total

    return count("ENTRY")
