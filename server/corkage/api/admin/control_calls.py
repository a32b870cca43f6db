"""What the calls that change the server have in common."""

from typing import Any, TypeVar

from fastapi import Request
from pydantic import ValidationError

from corkage.api.kserve import schemas
from corkage.api.transport.http.exchange import HttpExchange
from corkage.api.transport.http.router import EXCHANGE
from corkage.errors import InvalidRequest, NotAllowed

Body = TypeVar("Body", bound=schemas.KServeSchema)


async def read_control_body(request: Request, schema: type[Body]) -> Body:
    """Clients send these with no body or no content type, which FastAPI's own parsing refuses."""
    exchange: HttpExchange = request.scope[EXCHANGE]
    body = await exchange.read(exchange.admission.control_limit)
    try:
        return schema.model_validate_json(bytes(body) or b"{}")
    except ValidationError as failure:
        error = failure.errors()[0]
        raise InvalidRequest(f"Invalid JSON - {' '.join(map(str, error['loc']))} {error['msg']}") from None


def described(schema: type[Body]) -> dict[str, Any]:
    return {"requestBody": {"content": {"application/json": {"schema": schema.model_json_schema()}}}}


async def refuse_web_pages(request: Request) -> None:
    """A browser adds this header to every POST. Even our own origin is refused, since DNS can be made to claim it."""
    if "origin" in request.headers:
        raise NotAllowed("A web page cannot reload, load or unload models, or register memory")
