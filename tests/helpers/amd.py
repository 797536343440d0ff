"""Compiling Pallas kernels to AMD code objects on a machine without a GPU."""

import re
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import compile_pairs
import pytest
from jax.extend.mlir import ir
from jax.sharding import use_abstract_mesh
from jaxlib.triton import dialect

from specjax_kernels import Backend
from specjax_kernels.cards import AMD_TARGETS
from specjax_kernels.gpu import PallasBackend

NAMES = AMD_TARGETS
MARKS = [pytest.mark.rocm, pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux")]
_WITH_PRODUCTS = "paged_attention", "block_scores", "delta_net", "matmul"
_WITH_PRODUCTS += "index_scores", "chosen_attention", "expand_latents", "expanded_attention"


def lower(jitted, *args, placement):
    with use_abstract_mesh(placement.mesh):
        return jitted.trace(*args).lower(lowering_platforms=("rocm",))


def count_with_fault(fault, settings):
    """The counts of a decoding round on an MI300X, with a fault put into the backend."""
    faults = {
        None: nullcontext(),
        "lone rows": mock.patch.object(PallasBackend, "linear", staticmethod(Backend().linear)),
        "branches": mock.patch.object(PallasBackend, "when", staticmethod(Backend().when)),
    }
    with faults[fault]:
        return compile_pairs.count("mi300x", settings)["decoding"]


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
    """Returns them."""
    objects = compile_kernels(lowered, card, folder)
    for code in objects:
        assert code.uses_matrix_units == code.name.startswith(_WITH_PRODUCTS), code.name
        # No tiling that was tried fits DeltaNet into RDNA's 256 registers.
        allowed = 24 if (code.name, card.arch) == ("delta_net", "gfx1201") else 0
        assert code.spills <= allowed, f"{code.name} spills {code.spills} registers"
        assert code.lds_bytes <= card.lds, code.name
    return objects
