"""`.coli_kv` files: their format, their quota, and what damage to them costs."""

import shutil
import stat
import struct

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from colibrid.policy.prefixes import DiskQuota, KVBlock, oldest_first
from tests.kv.helpers import BLOCK_BYTES, FILE_BYTES, answer_once, listing, prompt, saved_files
from tests.support import tiny
from tests.support.sandbox import wait_until


def test_the_format_is_as_documented_and_private(sandbox, small):
    answer_once(small, prompt(40))
    [path] = saved_files(sandbox)
    data = path.read_bytes()
    magic, version, number, nbytes, checksum, key, _, count = struct.unpack_from("<8sIIQQ16s16sI", data)
    assert (magic, version, number, nbytes, key.hex(), count) == (b"CLBRDKV\0", 1, 0, BLOCK_BYTES, path.stem, 32)
    assert list(struct.unpack_from("<32I", data, 68)) == prompt(40)[:32]
    assert (len(data), checksum) == (FILE_BYTES, xxhash.xxh3_64_intdigest(data[4096:]))
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, *path.parents[:3])] == [0o600, 0o700, 0o700, 0o700]


def test_only_new_tokens_are_written_and_the_shared_start_survives_a_full_quota(sandbox, small):
    quota, system = f"--kv-disk={(4 + 3 * 2) * FILE_BYTES}", prompt(128)
    sandbox.serve("256M", quota)
    answer_once(small, [*system, 0])
    first = {path: path.stat().st_mtime_ns for path in saved_files(sandbox)}
    for seed in range(1, 11):
        if seed == 6:
            sandbox.colibrid("stop")
            sandbox.serve("256M", quota)
        assert answer_once(small, system + prompt(65, seed)).cached_tokens == 128
        assert len(saved_files(sandbox)) == 4 + 2 * min(seed, 3)
    assert first == {path: path.stat().st_mtime_ns for path in first}
    sandbox.colibrid("stop")
    sandbox.serve("256M", f"--kv-disk={(4 + 2) * FILE_BYTES}")
    assert [answer_once(small, system + prompt(65, seed)).cached_tokens for seed in (10, 9)] == [192, 128]


def test_a_conversation_past_the_quota_keeps_its_start(sandbox, small):
    sandbox.serve("256M", f"--kv-disk={3 * FILE_BYTES}")
    answer_once(small, prompt(300))
    sandbox.colibrid("stop")
    assert answer_once(small, prompt(300)).cached_tokens == 96


DAMAGE = {
    "a flipped byte of state": lambda paths: tiny.flip_byte(paths[2], 9000),
    "a flipped byte of header": lambda paths: tiny.flip_byte(paths[2], 70),
    "a short file": lambda paths: paths[2].write_bytes(paths[2].read_bytes()[:-1]),
    "another block's file": lambda paths: shutil.copy(paths[1], paths[2]),
    "several gone": lambda paths: [path.unlink() for path in paths[2::2]],
    "the folder gone": lambda paths: shutil.rmtree(paths[0].parents[1]),
}


@pytest.mark.slow_variants
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_costs_one_warning_and_a_recomputation(sandbox, small, damage):
    def ask():
        return sandbox.client("run", small, "ab" * 100, "--raw", "--temperature=0", "--max-tokens=9", "--verbose")

    expected = ask().stdout
    paths = sorted(saved_files(sandbox), key=lambda path: path.read_bytes()[12])
    sandbox.unload("small")
    DAMAGE[damage](paths)
    result = ask()
    assert (result.stdout, result.stderr.count("Warning: saved KV state is lost")) == (expected, 1)
    assert f"{0 if 'folder' in damage else 64} tokens cached" in result.stderr
    assert sandbox.log.read_text().count("KV state is lost") == 1
    sandbox.colibrid("stop")
    result = ask()
    assert (result.stdout, "192 tokens cached" in result.stderr, "Warning" in result.stderr) == (expected, True, False)


def test_a_full_disk_costs_one_warning_and_saving_recovers(sandbox, small, caplog):
    sandbox.colibrid("add", small)
    sandbox.serve_faulty("256M", {"fsync": {"errno": 28}})
    assert len(answer_once(small, prompt(100), max_tokens=200).token_ids) == 200
    assert wait_until(lambda: sandbox.status()["kv"]["problem"]).endswith("again: No space left on device")
    assert answer_once(small, prompt(100)).cached_tokens == 96
    assert sandbox.log.read_text().count("not being saved") == 1
    assert 1 <= caplog.text.count("not being saved") <= 2  # once for each client
    wait_until(lambda: not listing()["usage"]["disk_bytes"])
    assert not [path for path in (sandbox.home / "state/kv").rglob("*") if path.is_file()]
    sandbox.set_rules({})
    answer_once(small, prompt(100), max_tokens=200)
    assert len(saved_files(sandbox)) == 9
    assert sandbox.status()["kv"]["problem"] is None


@given(st.lists(st.tuples(st.integers(0, 1), st.text("ab", min_size=1, max_size=6)), max_size=30), st.integers(0, 9))
def test_the_quota_gives_up_only_leaves_also_after_a_restart(prompts, capacity):
    quota, blocks = DiskQuota(2 * capacity, 1, 100), {}

    def check(order):
        kept = {(block.uid, block.key) for block in order}
        assert all(not block.number or (block.uid, block.parent) in kept for block in order)

    for time, (uid, text) in enumerate(prompts):
        keys = [f"{uid}{text[:end]}".encode() for end in range(len(text) + 1)]
        chain = [blocks.setdefault(key, KVBlock(key, keys[n], uid, "", n, b"", 1, 0)) for n, key in enumerate(keys[1:])]
        for block in chain:
            block.leases += 1
        for block in chain:
            while block not in quota and not quota.has_room(block) and (victim := quota.victim(block)):
                quota.remove(victim)
            if block not in quota and quota.has_room(block):
                quota.add(block)
        for block in reversed(chain):
            block.leases -= 1
            quota.touch(block)
        chain[-1].used_at = time
        assert quota.used_bytes.total() <= 2 * capacity
        check([block for block in blocks.values() if block in quota])
    order = oldest_first(block for block in blocks.values() if block in quota)
    for evicted in range(len(order)):
        check(order[evicted:])


@pytest.mark.parametrize(("budget", "count", "size"), [(10, 100, 1), (1000, 10, 50)])
def test_one_user_cannot_flush_out_another_who_has_less(budget, count, size):
    quota, modest = DiskQuota(budget, 0, count), [KVBlock(b"%d" % n, b"", 1, "", 0, b"", size, 0) for n in range(3)]
    for block in [*modest, *(KVBlock(b"x%d" % n, b"", 2, "", 0, b"", 1, 0) for n in range(50))]:
        if not quota.has_room(block):
            quota.remove(quota.victim(block))
        quota.add(block)
    assert all(block in quota for block in modest)
