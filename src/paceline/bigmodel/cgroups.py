"""The memory limits that Linux's control groups, of version 1 or 2, put on a container or a cluster's job."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _FileNames(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    cache_counters: tuple[str, ...]
    """The lines of `memory.stat` that count cached files."""


_BY_FILE_SYSTEM = {
    "cgroup2": _FileNames(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "cgroup": _FileNames(
        ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}


def container_room(process: Path = Path("/proc/self")) -> float:
    """The bytes left under the tightest limit of this process's control groups. Cached files count as free."""
    room = math.inf
    for folder, names in _memory_groups(process):
        for limit in _limits(folder, names):
            room = min(room, max(0, limit - _used(folder, names)))
    return room


def _limits(folder: Path, names: _FileNames) -> list[int]:
    texts = [(folder / name).read_text().strip() for name in names.limits if (folder / name).exists()]
    return [int(text) for text in texts if text != "max"]


def _used(folder: Path, names: _FileNames) -> int:
    stat = folder / "memory.stat"
    counters = dict(line.split() for line in stat.read_text().splitlines()) if stat.exists() else {}
    cached = sum(int(counters.get(name, 0)) for name in names.cache_counters)
    return max(0, int((folder / names.usage).read_text()) - cached)


def _memory_groups(process: Path) -> Iterator[tuple[Path, _FileNames]]:
    """The folders of the process's memory groups, and of their ancestors."""
    if not (process / "cgroup").exists():
        return
    groups = _group_paths(process)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        mount, file_system = (half.split() for half in line.split(" - ", 1))
        kind = file_system[0]
        if kind in groups and (kind == "cgroup2" or "memory" in file_system[-1].split(",")):
            root, mount_point = mount[3:5]
            # A container sees its own group at the mount point, whatever the host calls it.
            inner = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else PurePosixPath()
            for group in (inner, *inner.parents):
                yield Path(mount_point) / group, _BY_FILE_SYSTEM[kind]


def _group_paths(process: Path) -> dict[str, PurePosixPath]:
    """The process's memory group in each kind of file system. Version 2 lists no controllers."""
    groups = {}
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    return groups
