"""Compiling Pallas kernels to AMD code objects on a machine without a GPU."""

import re
import sys
from dataclasses import dataclass

import pytest
from jax.extend.mlir import ir
from jax.sharding import use_abstract_mesh
from jaxlib.triton import dialect

from specjax_kernels import CARDS

NAMES = [name for name, card in CARDS.items() if card.platform == "rocm"]
MARKS = [pytest.mark.rocm, pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux")]


def lower(jitted, *args, placement):
    with use_abstract_mesh(placement.mesh):
        return jitted.trace(*args).lower(lowering_platforms=("rocm",))


def triton_calls(operation):
    """The backend configs of the Triton custom calls under an MLIR operation."""
    if operation.name == "stablehlo.custom_call" and "triton" in str(
        operation.attributes["call_target_name"]
    ):
        yield operation.attributes["mhlo.backend_config"]
    for region in operation.regions:
        for block in region:
            for child in block:
                yield from triton_calls(child.operation)


@dataclass
class CodeObject:
    name: str
    assembly: str
    lds_bytes: int

    @property
    def spills(self):
        return sum(map(int, re.findall(r"gpr_spill_count:\s*(\d+)", self.assembly)))

    @property
    def uses_matrix_units(self):
        return "v_mfma_" in self.assembly or "v_wmma_" in self.assembly


def compile_kernels(lowered, card, folder):
    import triton
    from triton.backends.compiler import GPUTarget

    objects = []
    for index, call in enumerate(triton_calls(lowered.compiler_ir().operation)):
        source = folder / f"{index}.ttir"
        with ir.Context() as context:
            dialect.register_dialect(context)
            source.write_text(str(ir.Module.parse(call["ir"].value_bytes)))
        options = {name: call[name].value for name in ("num_warps", "num_stages")}
        built = triton.compile(
            str(source), target=GPUTarget("hip", card.arch, card.wavefront), options=options
        )
        assert built.asm["hsaco"].startswith(b"\x7fELF")
        objects.append(CodeObject(built.name, built.asm["amdgcn"], built.metadata.shared))
    return objects


def assert_kernels_fit(lowered, card, folder):
    """Returns how many there are."""
    objects = compile_kernels(lowered, card, folder)
    for code in objects:
        assert code.uses_matrix_units, code.name
        # No tiling that was tried fits DeltaNet into RDNA's 256 registers.
        allowed = 24 if (code.name, card.arch) == ("delta_net", "gfx1201") else 0
        assert code.spills <= allowed, f"{code.name} spills {code.spills} registers"
    assert max(code.lds_bytes for code in objects) <= card.lds
    return len(objects)
