"""Serves the console's static files, and the overview that they poll."""

from importlib.resources import files
from pathlib import PurePath

import orjson
from fastapi import APIRouter, HTTPException, Response

from corkage.core.service import Service

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # Nothing is fetched from elsewhere, and no text from a model could run even if it reached the page as markup.
    "content-security-policy": (
        "default-src 'self'; img-src 'self' blob:; media-src blob:; frame-ancestors 'none'; base-uri 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def console_routes(service: Service) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    contents = {
        file.name: file.read_bytes() for file in (files("corkage.api.console") / "static").iterdir() if file.is_file()
    }

    @router.get("/console/{name}")
    async def console_file(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        return Response(contents[name], headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(name).suffix])

    @router.get("/")
    async def console() -> Response:
        return await console_file("index.html")

    # It lies outside /console/, where no key is needed. Only the console of the same release may rely on its form.
    @router.get("/console-api/overview")
    async def overview() -> Response:
        headers = {"cache-control": "no-store"}
        return Response(orjson.dumps(await service.overview()), headers=headers, media_type="application/json")

    return router
