"""The messages of proto/inference.proto."""

from corkage_client.wire.descriptors import load_messages

globals().update(load_messages(__file__))
