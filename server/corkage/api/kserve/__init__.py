"""The KServe v2 protocol, over REST and gRPC."""
