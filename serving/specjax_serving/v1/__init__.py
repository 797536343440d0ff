"""The `specjax.v1` protocol: `inference.proto`, and the stubs that protoc makes of it."""
