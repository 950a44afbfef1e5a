"""The RAM tier on real files and a real arena, audited after every step."""

import asyncio
import mmap
import os
import random
from pathlib import Path

import pytest

from colibrid import protocol
from colibrid.errors import ColibriError
from colibrid.formats.folders import read_manifest
from colibrid.sizes import MIB
from colibrid.tiers import disk, fetching
from colibrid.tiers.ram import RamTier
from tests.support import tiny


class Client:
    def __init__(self, tier, tenant):
        self.tier, self.tenant, self.heard = tier, tenant, []

    def fetch(self, experts, attempt=0):
        self.tier.fetcher.fetch(self.tenant, protocol.Fetch(list(experts), attempt), self.heard.append)

    def landed(self):
        return [expert for expert in self.tenant.held if self.tenant.model.arena.is_published(expert)]

    def check_bytes(self, expert):
        model = self.tenant.model
        for name, tensor in model.manifest.experts[expert].matrices.items():
            start = model.shelf.offset(expert) + model.layouts[expert].placed[name].offset
            with Path(model.manifest.folder, tensor.file).open("rb") as file:
                assert model.arena.bytes[start : start + 64].tobytes() == os.pread(file.fileno(), 64, tensor.offset)


async def attach(tier, folder):
    return Client(tier, await tier.attach(read_manifest(folder)))


async def settle(tier):
    while reads := [read for model in tier.models.values() for read in model.reads.values()]:
        await asyncio.wait(reads)
    tier.audit()


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "other", seed=1, intermediate_size=2500)


@pytest.mark.parametrize("seed", range(4))
def test_random_clients_with_failing_reads_all_finish(wide, other, monkeypatch, seed):
    chance, read = random.Random(seed), disk.read_exactly

    def flaky(path, stamp, offset, target):
        if len(target) > 300_000 and chance.random() < 0.03:
            raise ColibriError("the drive failed")
        read(path, stamp, offset, target)

    async def work(tier, folder):
        for _ in range(3):
            try:
                client = await attach(tier, folder)
            except ColibriError:
                continue
            for _ in range(6):
                waiting, gives_up = set(chance.sample(range(16), 6)), chance.random() < 0.2
                client.heard.clear()
                client.fetch(waiting)
                while waiting and not gives_up and protocol.Failure("the drive failed") not in client.heard:
                    await asyncio.sleep(0.0005)
                    for expert in client.landed():
                        client.check_bytes(expert)
                        waiting.remove(expert)
                        tier.fetcher.release(client.tenant, [expert])
                    tier.audit()
                    assert sum(model.arena.used_bytes for model in tier.models.values()) <= 8 * MIB
            tier.detach(client.tenant)

    async def main():
        tier = RamTier(8 * MIB, disk.Disks())
        await asyncio.gather(*(work(tier, folder) for folder in (wide, wide, other, other)))
        await settle(tier)
        assert not any(shelf.holds.any() or shelf.users for shelf in tier.placement.shelves)
        for identity in list(tier.models):
            assert await tier.unload(identity)

    monkeypatch.setattr(disk, "read_exactly", flaky)
    monkeypatch.setattr(fetching, "FIRST_HOLD_SECONDS", 60)
    asyncio.run(main())


def test_two_clients_missing_one_expert_cause_one_read_and_each_keeps_its_share(wide):
    async def main():
        tier = RamTier(6 * MIB, disk.Disks())
        first, second = await attach(tier, wide), await attach(tier, wide)
        first.fetch(range(8))
        second.fetch([1, 9, 10])
        await settle(tier)
        assert (sorted(first.landed()), sorted(second.landed())) == ([0, 1], [1, 9])
        assert first.tenant.model.arena.resident_experts == 3
        assert second.tenant.bytes_read < 1 * MIB

    asyncio.run(main())


def test_holds_expire_only_in_someones_way_and_last_longer_at_each_attempt(wide, monkeypatch):
    async def main():
        tier = RamTier(4 * MIB, disk.Disks())
        slow = await attach(tier, wide)
        slow.fetch([0, 1])
        await settle(tier)
        await asyncio.sleep(0.1)
        assert protocol.Expired() not in slow.heard
        await attach(tier, wide)
        for _ in range(100):
            tier.fetcher.release(slow.tenant, [7])  # it doesn't hold that one, so this is no progress
            await asyncio.sleep(0.001)
        assert (slow.heard[-1], slow.landed()) == (protocol.Expired(), [])
        slow.fetch([0], attempt=12)
        await asyncio.sleep(0.1)
        assert slow.landed() == [0]

    monkeypatch.setattr(fetching, "FIRST_HOLD_SECONDS", 0.01)
    asyncio.run(main())


def test_pages_that_a_stale_reader_brings_back_are_punched_again(wide):
    async def main():
        tier = RamTier(4 * MIB, disk.Disks())
        client = await attach(tier, wide)
        client.fetch([0, 1])
        await settle(tier)
        model = client.tenant.model
        with mmap.mmap(model.arena.read_only_descriptor, 0, prot=mmap.PROT_READ) as mapped:
            mapped.read()
        assert model.arena.used_bytes > 16 * MIB
        tier.detach(client.tenant)
        assert model.arena.used_bytes <= 4 * MIB
        client.check_bytes(1)

    asyncio.run(main())
