"""The VRAM tier's policy, and what happens with no GPU. `tests/gpu` has the rest."""

import asyncio
import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_client.gpu.memory import LeasedMemory, OutOfVramError
from colibrid.cache.card import Card
from colibrid.cache.resident import ResidentModel
from colibrid.common.sizes import MIB
from colibrid.formats.blocks import Blocks
from colibrid.formats.folders import read_manifest
from colibrid.gpu.slots import dense_groups
from colibrid.planning.forecast import ModelShape, forecast
from colibrid.planning.vram_split import VramShape
from colibrid.policy.heat import History
from colibrid.policy.placement import EvictionLevel, Placement
from colibrid.policy.promotion import MARGIN, VramExpertCache, VramPlacement
from colibrid.policy.slabs import ExpertCache
from colibrid.policy.vram_layout import dense_slabs, split_layers
from colibrid.storage import copies
from colibrid.storage.readers import Readers, ReadHandle
from tests.daemon.test_placement import Ledger

VRAM_SLAB_BYTES, NO_GPU = 4 * MIB, {"CUDA_VISIBLE_DEVICES": ""}


def cache_in(promotion, sizes):
    cache = VramExpertCache(ExpertCache(1, [size or MIB for size in sizes], 1), sizes, VRAM_SLAB_BYTES)
    cache.ram_cache.users = 1
    promotion.admit(cache)
    return cache


def settle(promotion):
    """The number of moves."""
    for moves in range(500):
        if not promotion.promote():
            return moves
        promotion.audit()
    pytest.fail("experts chase each other in and out")


@given(st.data())
def test_it_settles_on_the_hottest_whatever_the_sizes_and_the_history(data):
    promotion, random = (
        VramPlacement(3 * VRAM_SLAB_BYTES, Ledger()),
        np.random.default_rng(data.draw(st.integers(0, 999))),
    )
    sizes = st.lists(st.sampled_from([0, MIB // 2, MIB, 3 * MIB]), min_size=4, max_size=24).filter(any)
    caches = [cache_in(promotion, each) for each in data.draw(st.lists(sizes, min_size=1, max_size=3))]
    for _ in range(4):
        for cache in caches:
            cache.heat.restore(History(random.random(len(cache.slots)) ** 4, 100))
            cache.ram_cache.users, cache.ram_cache.steady_activity = data.draw(st.integers(0, 1)), random.random()
        settle(promotion)
        for cache in caches:
            rates, is_in = cache.heat.conversation_rates(), cache.slots >= 0
            assert not is_in[~cache.is_eligible].any()
            for size in set(cache.slot_bytes):
                is_out = (cache.slot_bytes == size) & cache.is_eligible & ~is_in
                assert rates[is_out].max(initial=0) <= MARGIN * rates[(cache.slot_bytes == size) & is_in].min(initial=9)
        if any(cache.users and (cache.is_eligible & (cache.slots < 0)).any() for cache in caches):
            assert (
                promotion.used_bytes == sum(cache.used_bytes for cache in caches if cache.users) == 3 * VRAM_SLAB_BYTES
            )


def test_noise_moves_little_and_a_new_topic_moves_in():
    promotion, random = VramPlacement(8 * VRAM_SLAB_BYTES, Ledger()), np.random.default_rng(0)
    cache, moves = cache_in(promotion, [MIB] * 128), []
    for rates, tokens in ((0.97 ** np.arange(128), 200), (0.97 ** np.arange(128), 200), (1.03 ** np.arange(128), 1200)):
        moves.append(0)
        for _ in range(tokens):
            cache.heat.learn(1, random.choice(128, 8, replace=False, p=rates / rates.sum()).tolist(), [1] * 8)
            moves[-1] += settle(promotion)
    assert moves[1] < 0.02 * 200 * 8
    assert (cache.slots[-16:] >= 0).all()


def test_two_models_that_take_turns_share_it_without_swapping():
    promotion, placement, random = (
        VramPlacement(16 * VRAM_SLAB_BYTES, Ledger()),
        Placement(1 << 30, Ledger()),
        np.random.default_rng(0),
    )
    caches, rates, moves = [cache_in(promotion, [MIB] * 256) for _ in range(2)], 0.99 ** np.arange(256), []
    for cache in caches:
        cache.heat.restore(History(8 * rates / rates.sum(), 2048))
        placement.admit(cache.ram_cache)
    for token in range(8 * 64):
        chosen = random.choice(256, 8, replace=False, p=rates / rates.sum()).tolist()
        placement.learn(caches[token // 64 % 2].ram_cache, 1, chosen, [1] * 8)
        moves.append(settle(promotion))
    assert sum(moves[1:]) < 64  # a swap would take 32 at every turn


def test_a_copy_of_what_is_in_vram_leaves_ram_first_unless_a_client_has_no_gpu():
    ledger, cache = Ledger(), ExpertCache(1, [2 * MIB] * 4, 1)
    placement, cache.users = Placement(6 * MIB, ledger), 1
    cache.heat.restore(History(np.array([0.9, 0.5, 0.3, 0.1]), 100))
    placement.admit(cache)
    assert [placement.place(cache, expert, EvictionLevel.FREE_MEMORY) for expert in range(3)] == [True, True, False]
    cache.is_in_vram[0], cache.users_without_vram = True, 1
    placement.pin()
    assert not placement.place(cache, 2, EvictionLevel.FREE_MEMORY)
    cache.users_without_vram = 0
    placement.pin()
    assert placement.place(cache, 2, EvictionLevel.FREE_MEMORY)
    assert ledger.evicted == [0]


@given(
    layers=st.lists(st.tuples(st.integers(1, 50), st.integers(0, 500)), max_size=30),
    rooms=st.lists(st.integers(0, 600), min_size=1, max_size=4),
)
def test_cards_take_the_first_layers_in_order_and_within_their_room(layers, rooms):
    dense, experts = [each for each, _ in layers], [each for _, each in layers]
    cards = split_layers(dense, experts, rooms)
    assert cards == sorted(cards)
    used = [sum(size for size, each in zip(dense, cards, strict=False) if each == card) for card in range(len(rooms))]
    assert all(np.less_equal(used, rooms))
    assert len(cards) == len(layers) or used[-1] + dense[len(cards)] > rooms[-1]
    if sum(dense) <= rooms[-1]:
        assert len(cards) == len(layers)


def test_cards_share_a_model_by_their_size_and_leave_room_for_state():
    assert np.bincount(split_layers([10] * 48 + [250], [350] * 48 + [0], [16000, 8000])).tolist() == [32, 17]
    assert [dense_slabs(np.ones(slabs, bool)) for slabs in (1, 2, 32)] == [0, 1, 28]
    assert dense_slabs(np.array([1, 1, 0, 1, 1, 1, 0, 1], bool)) == 3


@given(st.lists(st.one_of(st.integers(1, 9 * MIB), st.none()), max_size=40), st.randoms())
def test_a_clients_memory_never_overlaps_itself_or_an_expert_and_all_comes_back(sizes, random):
    card = Card(None, (0, b""), 8, VRAM_SLAB_BYTES, lambda *_: None)
    cache = cache_in(card.placement, [MIB] * 40)
    memory = LeasedMemory(VRAM_SLAB_BYTES, lambda count: next(iter(card.reserve(count) or [None])), card.release)
    held = {}
    for nbytes in sizes:
        if nbytes:
            with suppress(OutOfVramError):
                held[memory.allocate(nbytes)] = nbytes
        elif held:
            memory.free(offset := random.choice(list(held)))
            del held[offset]
            memory.trim()
        while chosen := card.placement.promote():
            card.locate(*chosen)
        card.audit()
        experts = [(card.locate(cache, expert), MIB) for expert in np.flatnonzero(cache.slots >= 0)]
        edges = [edge for start, size in sorted([*held.items(), *experts]) for edge in (start, start + size)]
        assert edges == sorted(edges)
        assert len(experts) == 4 * np.count_nonzero(~card.is_reserved)
    for offset in held:
        memory.free(offset)
    memory.trim()
    assert not card.is_reserved.any()


def test_without_a_gpu_a_size_is_refused_and_auto_says_why(sandbox, small):
    refusal = sandbox.colibrid("serve", "--detach", "--vram=8G", env=NO_GPU, code=1).stderr
    assert "can't use 8.0 GiB of VRAM: " in refusal
    assert "is not a size" in sandbox.colibrid("serve", "--vram=lots", code=2).stderr
    assert "holds nothing" in sandbox.colibrid("serve", "--vram=8", code=1).stderr
    (sandbox.home / "config.toml").write_text('vram = "auto"\n')
    assert "It has no VRAM, since " in sandbox.colibrid("serve", "--detach", env=NO_GPU).stderr
    assert "VRAM is not used: " in sandbox.colibrid("status").stdout
    assert sandbox.status()["vram"]["budget_bytes"] == 0
    assert "none is usable" in sandbox.colibrid("doctor", env=NO_GPU).stdout
    assert len(sandbox.answer(small, "Hi", "--max-tokens=3", "--ignore-eos")["token_ids"]) == 3


@pytest.mark.slow
def test_plan_shows_the_split_for_a_card_that_is_not_here(sandbox, wide):
    def plan(vram, *flags):
        return sandbox.colibrid("plan", wide, "--ram=64M", f"--vram={vram}", *flags, env=NO_GPU).stdout

    assert "not used: 2.0 MiB holds no layer" in plan("2M")
    shown = plan("8M")
    assert "all 2 layers run on the GPU" in shown
    assert "4 of 16 experts fit beside them" in shown
    assert "assumed, since no GPU is here" in shown
    found = json.loads(plan("6M", "--quant=int8", "--json"))
    assert found["experts"]["vram"] == 2 * MIB // found["expert_bytes"] == 16 - found["experts"]["ram"]


def test_plan_expects_more_of_a_larger_card():
    dense = {f"model.layers.{layer}.q.weight": 12 * MIB for layer in range(48)} | {"lm_head.weight": 250 * MIB}
    experts = [(layer, 3 * MIB) for layer in range(48) for _ in range(128)]
    cache = ExpertCache(sum(dense.values()), [3 * MIB] * len(experts), 48)
    shape = ModelShape(cache, sum(dense.values()), 48 * 8, VramShape(dense_groups(dense, None), experts, None))
    found = [forecast(shape, 64 << 30, 50e9, 3e9, int(gib * 2**30), 400e9) for gib in (0, 0.5, 2, 8, 24)]
    speeds = [each.tokens_per_second for each in found]
    assert speeds == sorted(set(speeds))
    assert [each.cpu_layers for each in found] == [48, 11, 0, 0, 0]
    assert found[-1].experts.vram == len(experts)


def test_a_model_that_is_unloaded_while_an_expert_is_on_its_way_records_no_checksum_of_freed_memory(small, monkeypatch):
    blocks = Blocks(read_manifest(small))
    checksum = copies.checksum

    async def stage_and_unload():
        model = ResidentModel(blocks, Readers(), VRAM_SLAB_BYTES)
        closing = iter([model.close])

        def unload_first(memory):
            next(closing, lambda: None)()
            return checksum(memory)

        monkeypatch.setattr(copies, "checksum", unload_first)
        await model.stage_expert(0, ReadHandle(may_stripe=False))
        assert next(closing, None) is None

    asyncio.run(stage_and_unload())
    assert not any(bytes(blocks.checksums))
