"""Small servers on loopback, for what the real ones cannot be made to do here."""

import hashlib
import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape


@contextmanager
def answering(answer, certificate=None):
    """Yields the URL. `answer` gets the request, and gives a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in ({"content-length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_POST = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class AnyKeysBucket:
    """S3's listing and download. MinIO refuses keys that S3 takes, such as those with `//`."""

    def __init__(self, objects):
        self.objects, self.authorizations = objects, []

    def __call__(self, request):
        self.authorizations.append(request.headers.get("authorization", ""))
        url = urlsplit(request.path)
        if "list-type" in (query := dict(parse_qsl(url.query))):
            return 200, {}, self._listing(query.get("prefix", ""), query.get("start-after", ""), "delimiter" in query)
        if (key := unquote(url.path).split("/", 2)[2]) not in self.objects:
            return 404, {}, b""
        return 200, {"etag": self._tag(key), "last-modified": "Wed, 01 Jan 2020 00:00:00 GMT"}, self.objects[key]

    def _tag(self, key):
        return hashlib.sha256(self.objects[key]).hexdigest()

    def _listing(self, prefix, after, is_one_level):
        rows = {}
        for key in sorted(key for key in self.objects if key.startswith(prefix) and key > after):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and is_one_level:
                rows[prefix + name + "/"] = (
                    f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"
                )
            else:
                facts = f"<Size>{len(self.objects[key])}</Size><ETag>{self._tag(key)}</ETag>"
                dated = "<LastModified>2020-01-01T00:00:00Z</LastModified>"
                rows[key] = f"<Contents><Key>{escape(key)}</Key>{facts}{dated}</Contents>"
        return f"<ListBucketResult>{''.join(sorted(rows.values()))}</ListBucketResult>".encode()


class XetHub:
    """A hub with one file, which it gives only through Xet: as one uncompressed chunk in one block."""

    def __init__(self, content):
        self.content, self.url = content, None
        size = len(content).to_bytes(3, "little")
        self.block = b"\0" + size + b"\0" + size + content

    def __call__(self, request):
        digest, one_chunk = "a" * 64, {"start": 0, "end": 1}
        if "/resolve/" in request.path:
            facts = {"x-repo-commit": "c" * 40, "content-length": len(self.content)}
            facts["etag"] = hashlib.sha256(self.content).hexdigest()
            return 200, facts | {"x-xet-hash": digest, "x-xet-refresh-route": f"{self.url}/token"}, b""
        if request.path == "/token":
            facts = {"x-xet-cas-url": self.url, "x-xet-access-token": "t", "x-xet-token-expiration": 2**33}
            return 200, facts, json.dumps({"casUrl": self.url, "accessToken": "t", "exp": 2**33}).encode()
        if request.path.startswith("/v1/reconstructions/"):
            if not request.headers.get("range", "bytes=0-").startswith("bytes=0-"):
                return 416, {}, b""
            where = {
                "range": one_chunk,
                "url": f"{self.url}/block",
                "url_range": {"start": 0, "end": len(self.block) - 1},
            }
            terms = [{"hash": digest, "unpacked_length": len(self.content), "range": one_chunk}]
            return (
                200,
                {},
                json.dumps({"offset_into_first_range": 0, "terms": terms, "fetch_info": {digest: [where]}}).encode(),
            )
        if request.path == "/block":
            return 206, {}, self.block
        if request.path.startswith("/api/models/"):
            return 200, {}, json.dumps({"id": "o/r", "sha": "c" * 40, "siblings": [{"rfilename": "m.onnx"}]}).encode()
        return 404, {}, b""
