"""The RAM tier on real files and a real arena, audited after every step."""

import asyncio
import mmap
import os
import platform
import random
import threading
from pathlib import Path

import pytest

import colibri_client
from colibrid.cache import fetching, numa
from colibrid.cache.arena import Arena
from colibrid.cache.ram import RamTier, StoredModel
from colibrid.common.errors import ColibriError
from colibrid.common.machine import memory_nodes
from colibrid.common.sizes import MIB
from colibrid.formats.folders import read_manifest
from colibrid.ipc import protocol
from colibrid.storage import files, readers
from tests.support import tiny


class Client:
    def __init__(self, tier, attached):
        self.tier, self.attached, self.heard = tier, attached, []

    def fetch(self, experts, attempt=0, prefetch=()):
        self.tier.fetcher.fetch(
            self.attached, protocol.Fetch(list(experts), attempt, list(prefetch)), self.heard.append
        )

    def landed(self):
        return [expert for expert in self.attached.leased if self.attached.model.arena.ram.is_published(expert)]

    def check_bytes(self, expert):
        model = self.attached.model
        for name, tensor in model.manifest.experts[expert].matrices.items():
            start = model.cache.offset(expert) + model.store.blocks.layouts[expert].placed[name].offset
            with Path(model.manifest.folder, tensor.file).open("rb") as file:
                assert model.arena.bytes[start : start + 64].tobytes() == os.pread(file.fileno(), 64, tensor.offset)


async def attach(tier, folder):
    return Client(tier, await tier.attach(StoredModel(read_manifest(folder), [])))


async def settle(tier):
    await asyncio.sleep(0)
    while any(model.reads for model in tier.models.values()):
        await asyncio.sleep(0.001)
    tier.audit()


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "other", seed=1, intermediate_size=2500)


@pytest.mark.parametrize("budget", [8 * MIB, 24 * MIB])
@pytest.mark.parametrize("seed", range(4))
def test_random_clients_with_failing_reads_all_finish(wide, other, monkeypatch, seed, budget):
    chance, read = random.Random(seed), files.read_exactly

    def flaky(path, stamp, offset, nbytes, *rest):
        if chance.random() < 0.1:
            raise ColibriError("the drive failed")
        read(path, stamp, offset, nbytes, *rest)

    async def work(tier, folder):
        for _ in range(3):
            try:
                client = await attach(tier, folder)
            except ColibriError:
                continue
            for _ in range(6):
                waiting, gives_up = set(chance.sample(range(16), 6)), chance.random() < 0.2
                client.heard.clear()
                client.fetch(waiting, prefetch=chance.sample(range(16), 2))
                while waiting and not gives_up and protocol.Failure("the drive failed") not in client.heard:
                    await asyncio.sleep(0.0005)
                    for expert in client.landed():
                        client.check_bytes(expert)
                        waiting.remove(expert)
                        tier.fetcher.release(client.attached, [expert])
                    tier.audit()
                    assert sum(model.arena.used_bytes for model in tier.models.values()) <= budget
            tier.detach(client.attached)

    async def main():
        tier = RamTier(budget)
        await asyncio.gather(*(work(tier, folder) for folder in (wide, wide, other, other)))
        await settle(tier)
        assert not any(cache.leases[:-2].any() or cache.users for cache in tier.placement.caches)
        for identity in list(tier.models):
            assert await tier.unload(identity)

    monkeypatch.setattr(files, "read_exactly", flaky)
    monkeypatch.setattr(fetching, "FIRST_LEASE_SECONDS", 60)
    asyncio.run(main())


def test_two_clients_missing_one_expert_cause_one_read_and_each_keeps_its_share(wide):
    async def main():
        tier = RamTier(6 * MIB)
        first, second = await attach(tier, wide), await attach(tier, wide)
        first.fetch(range(8))
        second.fetch([1, 9, 10])
        await settle(tier)
        assert (sorted(first.landed()), sorted(second.landed())) == ([0, 1], [1, 9])
        assert first.attached.model.arena.ram.residency.sum() == 3
        assert second.attached.bytes_read < 1 * MIB

    asyncio.run(main())


def test_leases_expire_only_in_someones_way_and_last_longer_at_each_attempt(wide, monkeypatch):
    async def main():
        tier = RamTier(5 * MIB)
        slow = await attach(tier, wide)
        slow.fetch([0, 1])
        await settle(tier)
        await asyncio.sleep(0.1)
        assert protocol.LeaseExpired() not in slow.heard
        await attach(tier, wide)
        for _ in range(100):
            tier.fetcher.release(slow.attached, [7])  # it doesn't hold that one, so this is no progress
            await asyncio.sleep(0.001)
        assert (slow.heard, slow.landed()) == ([protocol.LeaseExpired()], [])
        slow.fetch([0], attempt=12)
        await asyncio.sleep(0.1)
        assert slow.landed() == [0]

    monkeypatch.setattr(fetching, "FIRST_LEASE_SECONDS", 0.01)
    asyncio.run(main())


def test_pages_that_a_stale_reader_brings_back_are_punched_again(wide):
    async def main():
        tier = RamTier(5 * MIB)
        client = await attach(tier, wide)
        client.fetch([0, 1])
        await settle(tier)
        model = client.attached.model
        with mmap.mmap(model.arena.read_only_descriptor, 0, prot=mmap.PROT_READ) as mapped:
            mapped.read(model.cache.end)
        assert model.arena.used_bytes > 16 * MIB
        tier.detach(client.attached)
        assert model.arena.used_bytes <= 4 * MIB
        client.check_bytes(1)

    asyncio.run(main())


class Gate:
    """Lets reads of experts through one at a time, and notes the order in which they began."""

    def __init__(self, monkeypatch, model):
        self.order, self.opened, read = [], threading.Semaphore(0), files.read_exactly
        starts = {run.offset: expert for expert, layout in enumerate(model.store.blocks.layouts) for run in layout.runs}

        def gated(path, stamp, offset, *rest):
            if offset in starts and starts[offset] not in self.order:
                self.order.append(starts[offset])
                self.opened.acquire()
            read(path, stamp, offset, *rest)

        monkeypatch.setattr(files, "read_exactly", gated)
        monkeypatch.setattr(readers, "QUEUE_DEPTH", 1)


def test_misses_overtake_prefetches_and_wrong_prefetches_are_never_read(wide, monkeypatch):
    async def main():
        tier = RamTier(64 * MIB)
        client = await attach(tier, wide)
        gate = Gate(monkeypatch, client.attached.model)
        client.fetch([0], prefetch=[8, 9, 10, 11])
        await asyncio.sleep(0.01)
        assert client.attached.leased == {0}
        client.fetch([11, 12], prefetch=[1, 9])
        await asyncio.sleep(0.01)
        gate.opened.release(100)
        await settle(tier)
        assert gate.order == [0, 11, 12, 9, 1]
        assert client.attached.model.arena.ram.residency.nonzero()[0].tolist() == [0, 1, 9, 11, 12]

    asyncio.run(main())


@pytest.mark.parametrize(("part_bytes", "prefetches_started"), [(MIB // 2, 8), (3 * MIB, 3), (12 * MIB, 2)])
def test_prefetches_keep_few_bytes_ahead_of_a_miss(part_bytes, prefetches_started):
    async def main():
        threads, drive, opened = readers.Readers(), readers.DriveQueue(), threading.Event()
        priorities = [readers.Priority.PREFETCH] * 10 + [readers.Priority.DEMAND]
        parts = [readers.ReadPart(drive, readers.ReadHandle(each), part_bytes, opened.wait) for each in priorities]
        ended = [threads.submit([part]) for part in parts]
        started = [bool(part.started) for part in parts]
        opened.set()
        await asyncio.wait(ended)
        assert (sum(started[:-1]), started[-1]) == (prefetches_started, True)

    asyncio.run(main())


def test_an_expert_wanted_after_its_prefetch_was_cancelled_still_comes(wide, monkeypatch):
    async def main():
        tier = RamTier(64 * MIB)
        client = await attach(tier, wide)
        gate = Gate(monkeypatch, client.attached.model)
        client.fetch([0], prefetch=[8])
        await asyncio.sleep(0.01)
        client.fetch([0])
        client.fetch([8])
        gate.opened.release(100)
        await settle(tier)
        assert client.landed() == [8]
        client.check_bytes(8)

    asyncio.run(main())


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="this kernel has no NUMA")
def test_an_arena_can_be_interleaved():
    arena = Arena(4 * MIB, 1)
    if not numa.interleave(address := arena.bytes.ctypes.data, 4 * MIB, memory_nodes()):
        pytest.skip("this container refuses memory policies")
    assert f"{address:x} interleave:" in Path("/proc/self/numa_maps").read_text()
    arena.close()


def _kernel_collapses_shared_memory():
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    version = tuple(map(int, platform.release().split(".")[:2]))
    return version >= (6, 1) and setting.exists() and "[deny]" not in setting.read_text()


@pytest.mark.skipif(not _kernel_collapses_shared_memory(), reason="this kernel can't give a memfd huge pages")
def test_the_daemon_and_a_client_both_map_huge_pages(sandbox, wide):
    def huge_bytes(pid):
        return 1024 * int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("ShmemPmdMapped:")[1].split()[0])

    with colibri_client.load(wide) as model:
        model.logits(tiny.TOKENS)
        assert min(huge_bytes(os.getpid()), huge_bytes(sandbox.status()["pid"])) >= 8 * MIB


def test_a_model_that_goes_idle_stops_loading_its_rest(wide):
    async def main():
        tier = RamTier(64 * MIB)
        client = await attach(tier, wide)
        model = client.attached.model
        model.plan_rest(64 * MIB)
        assert len(model.to_warm) == 16
        tier.unload_idle(0)
        tier.fetcher.serve()
        await settle(tier)
        assert not model.arena.ram.residency.any()

    asyncio.run(main())


def test_the_rest_of_a_model_evicts_nothing_if_memory_has_filled_meanwhile(wide, small):
    async def main():
        tier = RamTier(12 * MIB)
        earlier = await attach(tier, small)
        earlier.fetch(range(4))
        await settle(tier)
        tier.detach(earlier.attached)
        model = (await attach(tier, wide)).attached.model
        model.plan_rest(64 * MIB)
        tier.fetcher.serve()
        while model.to_warm:
            await settle(tier)
        await settle(tier)
        assert 0 < model.arena.ram.residency.sum() < 16
        assert earlier.attached.model.arena.ram.residency.sum() == 4

    asyncio.run(main())
