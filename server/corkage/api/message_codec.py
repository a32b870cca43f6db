"""What the codecs of gRPC's inference methods share."""

from abc import ABC

from corkage.api.inference import Codec
from corkage.api.transport.grpc.methods import GrpcExchange
from corkage.api.transport.messages import Body, Pieces


class MessageCodec(Codec, ABC):
    """Its message has been read already, since only that names the model."""

    exchange: GrpcExchange

    def __init__(self, exchange: GrpcExchange) -> None:
        self.exchange = exchange

    async def read(self) -> Body:
        """Nothing keeps the message once it has been decoded."""
        message, self.exchange.message = self.exchange.message, None
        assert message is not None
        return message

    def send(self, reply: Pieces) -> None:
        self.exchange.settle(reply)
