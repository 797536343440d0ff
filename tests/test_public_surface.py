"""Whatever worked with the public surface of release fe71c01 still does. Additions are allowed."""

import public_surface
import pytest

RELEASE = public_surface.read_record()
VLLM_FLAGS = RELEASE.pop("vllm flags")
TAKE_ARGUMENTS = "arguments", "settings", "commands"


def breaks(before, after, are_arguments):
    """The changes between two lists of facts that would break a caller."""
    # A required argument may gain a default.
    names = {fact.partition("=")[0] for fact in after} if are_arguments else set()
    lost = [f"lost {fact}" for fact in before if fact not in after and fact not in names]
    added = [fact for fact in after if fact not in before and are_arguments]
    return lost + [f"requires {fact}" for fact in added if "=" not in fact and not fact.startswith("*")]


@pytest.fixture(scope="module")
def current():
    return public_surface.describe()


@pytest.mark.parametrize("section", RELEASE)
def test_nothing_is_removed_or_changed(current, section):
    entries = current[section]
    found = {
        name: breaks(facts, entries[name], section in TAKE_ARGUMENTS) if name in entries else ["removed"]
        for name, facts in RELEASE[section].items()
    }
    assert {name: changes for name, changes in found.items() if changes} == {}


@pytest.mark.parametrize("group", VLLM_FLAGS)
def test_serve_accepts_vllms_flags(group):
    assert [flag for flag in VLLM_FLAGS[group] if not public_surface.serve_accepts(flag)] == []


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b=1, new=2, *, c=3, newer=4, **rest: None, []),
        (lambda a=0, b=1, *, c=3: None, []),
        (lambda a, b=1: None, ["lost c=3"]),
        (lambda a, b=2, *, c=3: None, ["lost 1:b=1"]),
        (lambda a, *, b=1, c=3: None, ["lost 1:b=1"]),
        (lambda a, new=2, b=1, *, c=3: None, ["lost 1:b=1"]),
        (lambda a, b=1, *, c=3, new: None, ["requires new"]),
        (lambda a, b=1, *, c: None, ["lost c=3", "requires c"]),
    ],
)
def test_only_an_incompatible_signature_counts_as_a_break(function, expected):
    before = list(public_surface.arguments(lambda a, b=1, *, c=3: None))
    assert breaks(before, list(public_surface.arguments(function)), are_arguments=True) == expected
