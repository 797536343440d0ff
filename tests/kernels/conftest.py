import os

import pytest

from specjax_kernels import cpu, select_backend


def instruction_sets():
    try:
        return cpu.library.instruction_sets()
    except cpu.library.NotBuilt:
        if os.environ.get("CI"):
            raise
        return []


@pytest.fixture(params=instruction_sets())
def native(request, monkeypatch):
    """The CPU backend, on each instruction set that this machine runs."""
    if not select_backend().on_host:
        pytest.skip("the device is not a CPU")
    with monkeypatch.context() as patch:
        patch.setenv("SPECJAX_CPU_ISA", request.param)
        yield select_backend()
    select_backend()
