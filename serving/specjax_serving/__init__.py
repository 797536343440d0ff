"""specjax's server, and a client for it.

The public surface is `Client`, the `specjax.v1` protocol in `specjax_serving.v1`, and `specjax serve`.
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
