"""The messages of proto/reflection.proto."""

from corkage_client.wire.descriptors import load_messages

globals().update(load_messages(__file__))
