"""Record what AutoAWQ, AutoGPTQ and Model Optimizer make of small matrices, for the tests of those formats.

    PYTHONPATH=benchmarks python tests/oracles/record_quantised.py

benchmarks/packers.py says how to install them. In the file, the tensor `CASE/values` is the library's own
dequantisation of the other tensors of that case.
"""

from pathlib import Path

import packers
import safetensors.torch
import torch


def main():
    torch.manual_seed(0)
    inputs = torch.randn(512, 256) * torch.rand(256)

    def matrix(rows, columns):
        return torch.randn(rows, columns) * torch.logspace(-3, 0, rows)[:, None]

    # AutoGPTQ packs 32 outputs at a time.
    cases = {
        "awq": packers.awq(matrix(32, 256), 128),
        "gptq": packers.gptq(matrix(32, 96), inputs[:, :96], 4, -1, sym=True, desc_act=False),
        "gptq-zero-points": packers.gptq(matrix(32, 192), inputs[:, :192], 4, 128, sym=False, desc_act=False),
        "gptq-desc-act": packers.gptq(matrix(32, 96), inputs[:, :96], 4, 32, sym=False, desc_act=True),
        "gptq-8": packers.gptq(matrix(32, 128), inputs[:, :128], 8, 64, sym=False, desc_act=True),
        "modelopt": packers.modelopt(matrix(32, 80)),
    }
    tensors = {
        f"{case}/{name}": tensor.contiguous()
        for case, (stored, values) in cases.items()
        for name, tensor in (stored | {"values": values}).items()
    }
    safetensors.torch.save_file(tensors, Path(__file__).with_name("quantised.safetensors"))


if __name__ == "__main__":
    main()
