"""`specjax doctor --check`, which tests and times kernels and whole rounds on the device, offline."""
