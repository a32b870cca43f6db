"""How an error's code travels."""

# This names an HTTP header, a gRPC trailer, and a parameter of an error that is sent within a gRPC stream.
ERROR_CODE = "corkage-error-code"
