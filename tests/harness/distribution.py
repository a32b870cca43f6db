"""Which tests run in the same one of pytest's processes."""

from xdist.scheduler import LoadFileScheduling

# The files of each share a server, which every process that ran one of them would have to start.
_KEPT_TOGETHER = tuple(f"tests/e2e/{name}/" for name in ("client", "protocol", "tables"))


class _ByFileOrPackage(LoadFileScheduling):
    def _split_scope(self, nodeid):
        return next(filter(nodeid.startswith, _KEPT_TOGETHER), None) or super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return _ByFileOrPackage(config, log) if config.getvalue("dist") == "loadfile" else None
