"""Benchmarks and checks: the code behind `specjax bench`, `specjax tune` and `specjax doctor --check`."""
