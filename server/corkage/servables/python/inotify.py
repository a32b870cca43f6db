"""Asks Linux which files are read in a folder, by whatever code."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_IN_CLOSE_NOWRITE = 0x10
_EVENT = struct.Struct("iIII")
_MOST_FOLDERS = 64


@contextmanager
def files_read_below(root: str) -> Iterator[set[str]]:
    """Yields a set that receives the paths of the files read when the block ends. Without inotify it stays empty."""
    paths: set[str] = set()
    libc = ctypes.CDLL(None)
    descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if sys.platform == "linux" else -1
    if descriptor < 0:
        yield paths
        return
    with open(descriptor, "rb", buffering=0) as queue:
        folders = {libc.inotify_add_watch(descriptor, os.fsencode(f), _IN_CLOSE_NOWRITE): f for f in _nearest(root)}
        yield paths
        # Reading it all at once would sooner or later offer less room than the next event needs, which Linux refuses.
        events, start = b"".join(iter(lambda: queue.read(2**16), None)), 0
    while start < len(events):
        watch, mask, _, length = _EVENT.unpack_from(events, start)
        start += _EVENT.size + length
        # Events about folders and about the queue itself have other bits set.
        if mask == _IN_CLOSE_NOWRITE:
            paths.add(os.path.join(folders[watch], os.fsdecode(events[start - length : start].rstrip(b"\0"))))


def _nearest(root: str) -> list[str]:
    """The folders to watch, breadth first, so that a data set or a virtual environment does not use up the limit."""
    folders = [root]
    for folder in folders:
        if len(folders) >= _MOST_FOLDERS:
            break
        with suppress(OSError), os.scandir(folder) as entries:
            folders += [entry.path for entry in entries if entry.name[0] != "." and entry.is_dir()]
    return folders[:_MOST_FOLDERS]
