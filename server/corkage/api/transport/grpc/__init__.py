"""gRPC, on grpcio or on h2corn."""
