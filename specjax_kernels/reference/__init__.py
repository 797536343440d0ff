"""The ops in plain XLA. These define the results, run on any device, and are the kernels' oracle.

`live` is the number of leading rows that matter. The others hold anything on the way in, and may hold
anything on the way out: a kernel is free to skip them.
"""
