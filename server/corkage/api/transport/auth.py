"""The API key and the TLS files, which guard both protocols alike."""

import hmac
import logging
import os
import ssl
from typing import Self

from corkage.config.server_settings import KEY_VARIABLE, ServerSettings
from corkage.config.text_files import read_text
from corkage.errors import ConfigError, Unauthenticated

log = logging.getLogger(__name__)


class ApiKey:
    def __init__(self, key: str, *, guards_all: bool) -> None:
        # Otherwise it guards only the calls to tasks, as OVMS's key does.
        self._key, self.guards_all = os.fsencode(key), guards_all

    @classmethod
    def of(cls, settings: ServerSettings) -> Self | None:
        if settings.api_key_file:
            source, key = str(settings.api_key_file), read_text(settings.api_key_file).strip()
        elif KEY_VARIABLE in os.environ:
            source, key = KEY_VARIABLE, os.environ[KEY_VARIABLE].strip()
        elif key := os.environ.get("API_KEY", "").strip():
            log.warning("API_KEY guards only the OpenAI-style routes, as in OVMS; CORKAGE_API_KEY guards all calls")
            return cls(key, guards_all=False)
        else:
            return None
        # An empty key is a secret that failed to arrive, and must not leave the server open.
        if not key or not (key.isascii() and key.isprintable()):
            raise ConfigError(f"the API key in {source} must be one line of ASCII text, and not empty")
        return cls(key, guards_all=True)

    def check(self, authorization: bytes) -> None:
        scheme, _, given = authorization.partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), self._key):
            raise Unauthenticated("The API key is missing or wrong - send it as `Authorization: Bearer <key>`")


def check_tls_files(settings: ServerSettings) -> None:
    """Each transport would otherwise fail in its own words, or ask the terminal for a password."""
    if not settings.tls_cert:
        return
    try:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=settings.tls_client_ca)
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise ConfigError(
            f"the TLS files must be PEM, with a key that is not encrypted and matches the certificate: {error}"
        ) from None
