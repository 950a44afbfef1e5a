"""A real daemon on drives that misbehave: `faulty RULES.json serve ...`. The rules may be rewritten while it runs.

Each rule is a folder's path and what to do to reads there: `rate` in bytes a second, `errno`, `hang`, `refuse` ("open"
or "read") for O_DIRECT, or `halve`. With `nth`, the errno strikes only from that read of the rule's, `times` times,
and leaves a `.struck` file beside the rules. The rule for "zstd" makes decoding seem `slowdown` times as dear, and
the rules for "fsync" and "aio" make every file's last step, and Linux AIO, fail with their `errno`.
"""

import ctypes
import errno
import itertools
import json
import os
import queue
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

from colibrid.storage import aio


def write_rules(path, rules):
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({str(folder): rule for folder, rule in rules.items()}))
    draft.replace(path)


class ThreadedAio:
    """Stands in for the kernel's queue, and reads through `os.preadv`, so that the rules apply."""

    def __init__(self):
        self._events = queue.SimpleQueue()

    def _read(self, tag, descriptor, offset, buffers):
        done = 0
        try:
            for address, length in zip(buffers[::2], buffers[1::2], strict=True):
                buffer = memoryview((ctypes.c_ubyte * length).from_address(address)).cast("B")
                count = os.preadv(descriptor, [buffer], offset + done)
                done += count
                if count < length:
                    break
        except OSError as error:
            done = -error.errno
        self._events.put((tag, done))

    def submit(self, requests):
        for request in requests:
            threading.Thread(target=self._read, args=request, daemon=True).start()
        return []

    def wait(self, least):
        return [self._events.get() for _ in range(least)]


def install(rules_path):
    real_open = os.open
    real_preadv = os.preadv
    real_thread_time = time.thread_time
    opened = {}
    free_at = defaultdict(float)
    lock = threading.Lock()
    counters = defaultdict(itertools.count)

    rules = {}

    def refresh():
        nonlocal rules
        rules = json.loads(rules_path.read_bytes())

    def rule_for(folder):
        return rules.get(folder, {})

    def faulty_open(path, flags, *rest, **options):
        refresh()
        folder = str(Path(path).parent)
        if flags & os.O_DIRECT and rule_for(folder).get("refuse") == "open":
            raise OSError(errno.EINVAL, "Invalid argument")
        descriptor = real_open(path, flags, *rest, **options)
        opened[descriptor] = folder, flags & os.O_DIRECT
        return descriptor

    def faulty_fsync(descriptor):
        refresh()
        if code := rule_for("fsync").get("errno"):
            raise OSError(code, os.strerror(code))
        real_fsync(descriptor)

    real_fsync = os.fsync
    os.fsync = faulty_fsync

    def faulty_preadv(descriptor, buffers, offset, flags=0):
        if flags:  # a question about the filesystem
            return real_preadv(descriptor, buffers, offset, flags)
        (folder, is_direct), [buffer] = opened[descriptor], buffers
        rule = rule_for(folder)
        if rule.get("hang"):
            while rule_for(folder).get("hang"):
                time.sleep(0.02)
                refresh()
            buffer[:] = b"\xff" * len(buffer)  # a drive that gives up may have written anything
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if "nth" in rule:
            if 0 <= next(counters[str(rule)]) - rule["nth"] < rule["times"]:
                rules_path.with_suffix(".struck").touch()
            else:
                rule = {}
        if number := rule.get("errno") or (is_direct and rule.get("refuse") == "read" and errno.EINVAL):
            raise OSError(number, os.strerror(number))
        if rule.get("halve"):
            buffer = buffer[: -(-len(buffer) // 2)]
        with lock:  # like a drive, it serves one read after another
            done_at = free_at[folder] = max(free_at[folder], time.monotonic()) + len(buffer) / rule.get("rate", 1e18)
        count = real_preadv(descriptor, [buffer], offset)
        left = done_at - time.monotonic()
        if left > 0:
            time.sleep(left)
        return count

    def faulty_aio():
        if code := rule_for("aio").get("errno"):
            raise OSError(code, os.strerror(code))
        return ThreadedAio()

    aio.Aio = faulty_aio
    os.open = faulty_open
    os.preadv = faulty_preadv
    time.thread_time = lambda: real_thread_time() * rule_for("zstd").get("slowdown", 1)


if __name__ == "__main__":
    from colibrid.cli.main import main

    install(Path(sys.argv[1]))
    main(sys.argv[2:])
