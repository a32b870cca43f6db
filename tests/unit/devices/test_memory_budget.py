import pytest

from corkage.devices.memory_budget import usable_memory

V1 = "4:memory:/pod/box\n2:cpu,cpuacct:/a\n0::/"
STAT_1 = "cache 500\nrss 7\ntotal_cache 500\ntotal_rss 100\ntotal_rss_huge 50\ntotal_shmem 20"
STAT_2 = "anon 100\nfile 500\nshmem 20\nanon_thp 50\ninactive_anon 90"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "1000", "memory.stat": STAT_2}, (1000, 880)),
        ("0::/", {"memory.max": "100", "memory.stat": STAT_2}, (100, 0)),
        ("0::/", {"memory.max": "9000", "memory.stat": STAT_2}, (9000, 4096)),
        ("0::/pod/box", {"pod/box/memory.max": "max", "pod/memory.max": "900", "pod/memory.stat": STAT_2}, (900, 780)),
        (V1, {"memory/memory.limit_in_bytes": "1000", "memory/memory.stat": STAT_1}, (1000, 880)),
        (V1, {"memory/pod/box/memory.limit_in_bytes": "500", "memory/memory.limit_in_bytes": "9" * 19}, (500, 500)),
    ],
)
def test_the_tightest_limit_counts_and_cached_files_take_no_room(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups, "proc/meminfo": "MemAvailable:   4 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_memory(tmp_path) == expected
