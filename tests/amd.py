"""Compiling Pallas kernels to AMD code objects on a machine without a GPU."""

import re
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh
from jaxlib.triton import dialect

WAVEFRONT = {"gfx942": 64, "gfx950": 64, "gfx1201": 32}
LDS_LIMIT = {"gfx942": 64 << 10, "gfx950": 160 << 10, "gfx1201": 64 << 10}


def lower(jitted, *args, arch):
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=AbstractDevice(arch, None, "rocm"))):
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
    assembly: str
    lds_bytes: int

    @property
    def spills(self):
        return sum(map(int, re.findall(r"gpr_spill_count:\s*(\d+)", self.assembly)))

    @property
    def uses_matrix_units(self):
        return "v_mfma_" in self.assembly or "v_wmma_" in self.assembly


def compile_kernels(lowered, arch, folder):
    import triton
    from triton.backends.compiler import GPUTarget

    objects = []
    for index, call in enumerate(triton_calls(lowered.compiler_ir().operation)):
        source = folder / f"{index}.ttir"
        with ir.Context() as context:
            dialect.register_dialect(context)
            source.write_text(str(ir.Module.parse(call["ir"].value_bytes)))
        options = {name: call[name].value for name in ("num_warps", "num_stages")}
        built = triton.compile(str(source), target=GPUTarget("hip", arch, WAVEFRONT[arch]), options=options)
        assert built.asm["hsaco"].startswith(b"\x7fELF")
        objects.append(CodeObject(built.asm["amdgcn"], built.metadata.shared))
    return objects
