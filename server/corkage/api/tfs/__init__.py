"""TensorFlow Serving's API, which is also KServe v1, over REST and gRPC."""
