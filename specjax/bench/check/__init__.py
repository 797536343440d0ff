"""`specjax doctor --check`: the kernels and whole rounds on the device at hand, without the network."""
