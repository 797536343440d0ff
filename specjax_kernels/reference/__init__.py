"""The references: every op in plain XLA.

A reference defines the op's result and runs on any device. The kernels are tested against it.

Many ops take `live`, the number of leading rows that hold real tokens. The other rows are padding. They may
hold anything in the inputs and in the results, so a kernel is free to skip them.
"""
