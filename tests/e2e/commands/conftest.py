import pytest


@pytest.fixture(params=["http", "grpc"])
def url(request, server):
    return f"http://{server.rest_address}" if request.param == "http" else f"grpc://{server.grpc_address}"
