"""Finds the image that a URL in a chat stands for, and turns an image's file into pixels."""

import binascii
import http.client
import os
import stat
import time
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from corkage.config.server_settings import ServerSettings
from corkage.errors import InvalidRequest, TooLarge, short_repr
from corkage.tensors.decoding import DecodeBudget
from corkage.tensors.image_files import ImageFile
from corkage_client.wire.datatypes import Array

LARGEST_FILE_BYTES = 2**25
FETCH_SECONDS = 20


def read_media(url: str, settings: ServerSettings, budget: DecodeBudget) -> bytes:
    """Blocks."""
    scheme = url[:8].lower()
    if scheme.startswith("data:"):
        budget.reserve(len(url))
        return _from_data_url(url)
    if scheme.startswith(("http://", "https://")):
        return _fetched(url, settings.allowed_media_domains, budget)
    return _from_file(url, settings.allowed_local_media_path, budget)


def rgba_pixels(file: bytes, what: str, budget: DecodeBudget) -> tuple[Array, Array | None]:
    """The upright RGB pixels as bytes, and the alpha channel if there is one."""
    pixels = ImageFile(memoryview(file), what, budget, exif_rotation=True).pixels()
    if pixels.dtype not in (np.uint8, np.uint16):
        raise InvalidRequest(f"Image parsing failed - {what} has pixels of {pixels.dtype}, and not of 8 or 16 bits")
    budget.spend(6 * pixels.shape[0] * pixels.shape[1], f"Decoding {what}")
    pixels = (pixels >> 8).astype(np.uint8) if pixels.dtype == np.uint16 else pixels
    channels = pixels.shape[2]
    return pixels[..., [2, 1, 0] if channels > 2 else [0, 0, 0]], pixels[..., -1] if channels in (2, 4) else None


def _from_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    try:
        if not header.lower().endswith(";base64"):
            raise ValueError
        return binascii.a2b_base64(data)
    except ValueError:
        raise _invalid(url, "a data URL has to hold base64, as in data:image/png;base64,iVBOR...") from None


def _from_file(url: str, allowed: Path | None, budget: DecodeBudget) -> bytes:
    if not allowed:
        raise _invalid(url, "Expected: a data URL. Files need --allowed_local_media_path")
    # The same words answer a file outside the folder and one that does not exist, so that none can be probed for.
    refusal = _invalid(url, "there is no such file within --allowed_local_media_path")
    try:
        written = unquote(urlsplit(url).path) if url[:5].lower() == "file:" else url
        if not (path := (allowed / written).resolve()).is_relative_to(allowed.resolve()):
            raise refusal
        # A pipe would otherwise block, and a link may have been put in the file's place since it was resolved.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise refusal
            return _read_within_limits(file, url, budget)
    except (OSError, ValueError, RuntimeError):
        raise refusal from None


def _fetched(url: str, domains: tuple[str, ...], budget: DecodeBudget) -> bytes:
    class Redirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, request: Any, reply: Any, *arguments: Any) -> Any:
            # The library would otherwise read the redirect's whole body, however long that is.
            reply.close()
            _check_host(arguments[-1], domains)
            return super().redirect_request(request, reply, *arguments)

    try:
        _check_host(url, domains)
        request = urllib.request.Request(url, headers={"User-Agent": "Corkage"})
        with urllib.request.build_opener(Redirects).open(request, timeout=FETCH_SECONDS) as reply:
            return _read_within_limits(reply, url, budget)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _invalid(url, f"it cannot be fetched: {short_repr(str(error))}") from None


def _check_host(url: str, domains: tuple[str, ...]) -> None:
    parts, allowed = urlsplit(url), {domain.lower() for domain in domains}
    # Parsers disagree on where the host is in a URL with a user's name or a backslash.
    is_plain = parts.scheme in ("http", "https") and parts.hostname and not {"@", "\\", "%"} & {*parts.netloc}
    if not (is_plain and allowed & {"all", parts.hostname, parts.netloc.lower()}):
        raise _invalid(url, "its host is not among --allowed_media_domains; send the image as a data URL")


def _read_within_limits(source: Any, url: str, budget: DecodeBudget) -> bytes:
    content, deadline = bytearray(), time.monotonic() + FETCH_SECONDS
    while piece := source.read1(2**18):
        budget.reserve(2 * len(piece))
        content += piece
        if len(content) > LARGEST_FILE_BYTES:
            raise TooLarge(f"Image too large - {short_repr(url)} has more than {LARGEST_FILE_BYTES} bytes")
        if time.monotonic() > deadline:
            raise _invalid(url, f"it did not arrive within {FETCH_SECONDS} s")
    return bytes(content)


def _invalid(url: str, detail: str) -> InvalidRequest:
    return InvalidRequest(f"Invalid image URL {short_repr(url)} - {detail}")
