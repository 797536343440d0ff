"""The `specjax.v1` protocol: `inference.proto`, and the Python stubs that protoc generates from it."""
