"""specjax's server, which speaks gRPC and the OpenAI API, and a Python client for it.

The public surface is `Client`, the `specjax.v1` protocol in `specjax_serving.v1`, and the commands
`specjax serve` and `specjax run-batch`.

A request passes through the package in this order. `http_api` or `grpc_api` turns it into a `model.Query`.
`service.Service` admits the query, has `model.Model` turn it into engine requests, and submits those. The
protocol's code then reads the output from a `generation.Generation`. `batch` does the same as `http_api` for
the lines of a file.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specjax_serving.client import Client

__all__ = ["Client"]


def __getattr__(name: str) -> Any:
    """Import gRPC only when it is needed, so that `specjax --help` answers at once."""
    if name == "Client":
        from specjax_serving.client import Client

        return Client
    raise AttributeError(f"module 'specjax_serving' has no attribute {name!r}")
