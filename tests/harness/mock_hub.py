"""A hub on loopback that offers local folders as repositories."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

from harness.stand_ins import answering

COMMIT = "c" * 40


class MockHub:
    """The folder `org/repo` below its root is the repository of that name."""

    def __init__(self, root):
        self.root, self.downloads, self.authorizations, self.extra_names = root, [], set(), []
        # A download of a file with one of these names fails, or waits for `resume`.
        self.failing, self.stalling, self.resume = set(), set(), threading.Event()
        # These arrive with their last byte changed, under their true hash.
        self.damaged = set()
        # These are the revisions that listings have been asked for.
        self.revisions = []

    @property
    def environment(self):
        return os.environ | {"HF_ENDPOINT": self.url, "HF_HOME": str(self.root / ".home")}

    def __call__(self, request):
        path = unquote(urlsplit(request.path).path)
        self.authorizations.add(request.headers.get("authorization"))
        if path.startswith("/api/models/"):
            self.revisions.append(path.partition("/revision/")[2])
            return self._listing("/".join(path.split("/")[3:5]))
        repository, _, name = path[1:].partition(f"/resolve/{COMMIT}/")
        if not name or name in self.failing:
            return 403, {}, b""
        content = (self.root / repository / name).read_bytes()
        # As the real hub does, it gives SHA-256 for weights and git's blob id for the rest.
        blob = hashlib.sha1(b"blob %d\0" % len(content) + content)
        tag = (blob if name.endswith((".json", ".txt")) else hashlib.sha256(content)).hexdigest()
        if name in self.damaged:
            content = content[:-1] + bytes([content[-1] ^ 1])
        if request.command == "GET":
            self.downloads.append(name)
            if name in self.stalling:
                self.resume.wait(60)
        return 200, {"x-repo-commit": COMMIT, "etag": tag}, content

    def _listing(self, repository):
        if not (folder := self.root / repository).is_dir():
            return 404, {"x-error-code": "RepoNotFound"}, b"{}"
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        siblings = [{"rfilename": name} for name in names + self.extra_names]
        return 200, {}, json.dumps({"id": repository, "sha": COMMIT, "siblings": siblings}).encode()


@contextmanager
def mock_hub(root):
    with answering(hub := MockHub(root)) as hub.url:
        try:
            yield hub
        finally:
            hub.resume.set()
