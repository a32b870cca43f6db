"""The messages of proto/tensorflow_serving.proto."""

from corkage_client.wire.descriptors import load_messages

globals().update(load_messages(__file__))
