"""The control groups through which Linux limits this process, in either of their two versions."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def group_folders(controller: str, root: Path) -> Iterator[Path]:
    for line in read_value(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        # The second version names no controllers.
        if not controllers or controller in controllers.split(","):
            # A parent's limit binds too, and a container may see its own group mounted as the root.
            own = PurePosixPath(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (own, *own.parents))


def read_value(path: Path) -> str:
    """It is empty where the system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
