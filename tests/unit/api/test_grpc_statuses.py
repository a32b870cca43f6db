import grpc

from corkage.api.transport.grpc.statuses import StatusCode


def test_each_status_has_grpcs_own_number():
    assert {code.name: code for code in StatusCode} == {
        code.name: grpc.StatusCode[code.name].value[0] for code in StatusCode
    }
