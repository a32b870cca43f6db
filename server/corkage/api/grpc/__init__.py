"""KServe over gRPC, with health and reflection."""
