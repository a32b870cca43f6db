"""The messages of proto/introspection.proto."""

from corkage_client.wire.descriptors import load_messages

globals().update(load_messages(__file__))
