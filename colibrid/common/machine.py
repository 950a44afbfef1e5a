"""How much memory and how many cores this process may really use. `root` lets tests make up a machine."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from colibrid.common.sizes import GIB, format_size

_ROOT = Path("/")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _value_after(words: list[str], key: str) -> int:
    return int(words[words.index(key) + 1]) if key in words else 0


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup and its ancestors, in v2 and in v1: a limit on any of them binds us."""
    for line in _words(root / "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / each for each in (relative, *relative.parents))


def available_memory(root: Path = _ROOT) -> tuple[int, str]:
    """The bytes that we can take, counting reclaimable cache as free, and what limits them."""
    limits = [(_value_after(_words(root / "proc/meminfo"), "MemAvailable:") * 1024, "the machine")]
    for group in _cgroups(root, "memory"):
        stat = _words(group / "memory.stat")
        for limit_file, usage_file, cache_key in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.high", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            match _words(group / limit_file), _words(group / usage_file):
                case [limit], [usage] if limit.isdigit():
                    free = int(limit) - int(usage) + _value_after(stat, cache_key)
                    limits.append((max(0, free), str(group / limit_file)))
    return min(limits)


def default_ram(root: Path = _ROOT) -> tuple[int, str]:
    available, limit = available_memory(root)
    # Clients need room for activations, and the rest of the machine needs some too.
    spare = min(available // 2, max(2 * GIB, available // 8))
    return available - spare, f"{format_size(available)} available in {limit}, less {format_size(spare)} for clients"


def _numbers(words: list[str]) -> set[int]:
    """Parse one of the kernel's lists, such as 0-3,8."""
    ranges = (part.split("-") for word in words for part in word.split(","))
    return {number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)}


def _listed(path: Path) -> set[int]:
    return _numbers(_words(path))


def memory_nodes(root: Path = _ROOT) -> list[int]:
    """The NUMA nodes that have memory, and that our cpuset lets us use."""
    nodes = _listed(root / "sys/devices/system/node/has_memory")
    status = _words(root / "proc/self/status")
    if "Mems_allowed_list:" in status:
        nodes &= _numbers([status[status.index("Mems_allowed_list:") + 1]])
    return sorted(nodes)


def cpu_name(root: Path = _ROOT) -> str:
    found = re.search(r"^model name\s*: (.+)", (root / "proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else os.uname().machine


def total_memory(root: Path = _ROOT) -> int:
    return _value_after(_words(root / "proc/meminfo"), "MemTotal:") * 1024


def default_threads(root: Path = _ROOT, allowed: set[int] | None = None) -> int:
    """One for each physical performance core that we may run on, within our CPU quota."""
    allowed = allowed or os.sched_getaffinity(0)
    cpus = allowed & _listed(root / "sys/devices/cpu_core/cpus") or allowed
    topology = root / "sys/devices/system/cpu"
    threads = len({min(_listed(topology / f"cpu{cpu}/topology/thread_siblings_list") or {cpu}) for cpu in cpus})
    for group in _cgroups(root, "cpu"):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                threads = min(threads, math.ceil(int(quota) / int(period)))
    return max(1, threads)
