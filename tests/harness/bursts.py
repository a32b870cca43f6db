"""Requests that a server finds all at once, and so answers as groups."""

import json
from contextlib import closing
from http.client import HTTPConnection
from typing import NamedTuple


class Post(NamedTuple):
    path: str
    body: bytes
    headers: tuple = ()


def post_json(path, document, **headers):
    return Post(path, json.dumps(document).encode(), tuple(headers.items()))


def send_together(server, posts):
    """Gives each request's connection, on which its reply is yet to be read."""
    connections = [HTTPConnection(server.rest_address, timeout=60) for _ in posts]
    for connection in connections:
        # A connection that the server has yet to accept would be read in a later turn.
        connection.request("GET", "/v2/health/live")
        connection.getresponse().read()
    with server.suspended():
        for connection, (path, body, headers) in zip(connections, posts, strict=True):
            connection.request("POST", path, body, dict(headers))
    return connections


def reply_on(connection):
    """Its status and its body."""
    with closing(connection):
        response = connection.getresponse()
        return response.status, response.read()


def burst(server, posts):
    return list(map(reply_on, send_together(server, posts)))
