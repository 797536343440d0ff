"""The gRPC services: `specjax.v1` for applications, and vLLM's service for the SMG gateway."""
