"""A real daemon on drives that misbehave: `faulty RULES.json serve ...`. The rules may be rewritten while it runs.

Each rule is a folder's path and what to do to reads there: `rate` in bytes a second, `errno`, `hang`, `refuse` ("open"
or "read") for O_DIRECT, or `halve`. With `nth`, the errno strikes only from that read of the rule's, `times` times,
and leaves a `.struck` file beside the rules. The rule for "zstd" makes decoding seem `slowdown` times as dear, and
the rule for "fsync" makes every file's last step fail with its `errno`.
"""

import errno
import itertools
import json
import os
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path


def write_rules(path, rules):
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({str(folder): rule for folder, rule in rules.items()}))
    draft.replace(path)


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

    def faulty_preadv(descriptor, buffers, offset):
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

    os.open = faulty_open
    os.preadv = faulty_preadv
    time.thread_time = lambda: real_thread_time() * rule_for("zstd").get("slowdown", 1)


if __name__ == "__main__":
    from colibrid.cli.main import main

    install(Path(sys.argv[1]))
    main(sys.argv[2:])
