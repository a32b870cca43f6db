from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from hypothesis import example, given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from corkage_client.wire.raw_contents import RAW_INPUTS_FIELD, raw_fields, split_raw_fields

Request = service_pb2.ModelInferRequest
CONTENTS = st.lists(st.sampled_from([0, 1, 127, 128, 16383, 16384, 70000]).map(lambda size: b"\xab" * size), max_size=5)


@given(st.text(), CONTENTS)
def test_splitting_and_joining_agree_with_protobuf(name, contents):
    rest, whole = Request(model_name=name), Request(model_name=name, raw_input_contents=contents)
    pieces = raw_fields(RAW_INPUTS_FIELD, map(memoryview, contents))
    assert b"".join([rest.SerializeToString(), *pieces]) == whole.SerializeToString()
    assert split_raw_fields(whole.SerializeToString(), RAW_INPUTS_FIELD) == (rest.SerializeToString(), contents)


def is_ordinary(data):
    """Whether protobuf finds in it only fields that have a length and a tag of one byte."""
    try:
        fields = UnknownFieldSet(Empty.FromString(data))
    except DecodeError:
        return False
    return all(field.wire_type == 2 and field.field_number < 16 for field in fields)


@example(b":\1a\n\0:\0")
@given(st.lists(st.sampled_from([b":", b"\n", b"\0", b"\1", b"\2", b"\x80", b"\xff", b"a"])).map(b"".join))
def test_arbitrary_bytes_are_split_as_protobuf_would_or_left_to_it(data):
    def parsed(message):
        try:
            return Request.FromString(message)
        except Exception:
            return None

    if split := split_raw_fields(data, RAW_INPUTS_FIELD):
        if (rest := parsed(split[0])) is not None:
            rest.raw_input_contents.extend(map(bytes, split[1]))
        assert rest == parsed(data)
    else:
        assert not is_ordinary(data)
