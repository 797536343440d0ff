"""The `specjax.v1` protocol: `inference.proto`, and the Python stubs that protoc generates from it.

To generate the stubs again, install the `grpcio-tools` whose version is the oldest `grpcio` that specjax
supports, since stubs refuse to run on a release older than their own. Then run this in the folder `serving`:

    python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. \\
        specjax_serving/v1/inference.proto
"""
