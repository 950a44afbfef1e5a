"""A prompt is computed once, whoever sends it again and whenever, and the logits can't tell."""

import os
import signal
import sys
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

import colibri_client
from colibri_client.generation.report import Report
from colibri_client.runtime.batch import Chunk
from colibrid.common.errors import ColibriError
from colibrid.formats.folders import read_manifest
from colibrid.formats.manifest import FileStamp
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection
from tests.kernels.helpers import same_bits
from tests.kv.helpers import (
    BLOCK_BYTES,
    FILE_BYTES,
    answer,
    answer_once,
    last_logits,
    listing,
    opened,
    prompt,
    saved_files,
)
from tests.support import tiny
from tests.support.sandbox import wait_until


@pytest.mark.slow_variants
@pytest.mark.parametrize("family", ["f32", "glm", "deepseek", "deepseek-v32", "glm4", "minimax", "gemma4"])
@pytest.mark.parametrize("quant", [None, "int4"])
def test_state_from_memory_and_from_disk_gives_the_same_logits(sandbox, tmp_path, monkeypatch, family, quant):
    folder, tokens = tiny.write_model(tmp_path / "m", **tiny.REFERENCES[family]), prompt(150)
    sandbox.colibrid(*(("pull", folder, "--quant", quant) if quant else ("add", folder)), "--name=m")
    with opened("m", chunk=50) as runner:
        tokens += answer(runner, tokens, max_tokens=60, draft=2).token_ids
        expected = runner.logits(tokens)[-1]
        known, logits = last_logits(runner, tokens)
        assert (known, same_bits(logits, expected)) == (208 if runner.engine.decoder.mtp else 209, True)
    sandbox.colibrid("stop")
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    with opened("m") as runner:
        known, logits = last_logits(runner, tokens)
    assert (known, same_bits(logits, expected)) == (192, True)
    block_bytes = listing()["prefixes"][0]["size_bytes"] / 6
    assert 0.5 < read_manifest(sandbox.home / "models/m" if quant else folder).kv_token_bytes() * 32 / block_bytes <= 1


def test_a_heads_restored_state_drafts_as_a_fresh_one_does(sandbox, tmp_path):
    folder, tokens, drafts = tiny.write_model(tmp_path / "m", **tiny.GLM), prompt(100), []
    answer_once(folder, [*tokens[:96], 7, 7])  # the same three blocks, but for the token after the third
    for expected in (64, 96, 0):
        with opened("m") as runner:
            forward = runner.engine.forward_mtp
            runner.engine.forward_mtp = lambda *given, call=forward: drafts.append(call(*given)) or drafts[-1]
            assert answer(runner, tokens, draft=1, max_tokens=3, prompt_cache=bool(expected)).cached_tokens == expected
    first, second, third = (logits for logits, _ in drafts if len(logits))
    assert same_bits(first, third)
    assert same_bits(second, third)


@pytest.mark.parametrize("position", [0, 31, 32, 100, 199])
def test_reuse_stops_within_a_block_of_the_first_difference_and_the_log_says_where(sandbox, small, position):
    answer_once(small, tokens := prompt(200), max_tokens=40)
    tokens[position] ^= 1
    report = answer_once(small, tokens)
    assert report.cached_tokens == position // 32 * 32
    assert report.token_ids == answer_once(small, tokens, prompt_cache=False).token_ids
    assert f"first differs at token {position}\n" in sandbox.log.read_text()


def test_conversations_that_share_a_start_get_what_they_get_alone(sandbox, small):
    prompts = [prompt(100) + prompt(70, seed) for seed in (1, 2)]
    alone = [answer_once(small, each, max_tokens=50, prompt_cache=False).token_ids for each in prompts]
    assert not listing()["prefixes"]
    with opened(small, chunk=20) as first, opened(small, chunk=20) as second:
        reports = [Report(), Report()]
        options = {"temperature": 0, "max_tokens": 50, "ignore_eos": True}
        streams = [
            each.generate(*given, options, report)
            for each, *given, report in zip((first, second), prompts, reports, strict=True)
        ]
        while [piece for stream in streams if (piece := next(stream, None))]:
            pass
    assert [report.token_ids for report in reports] == alone
    assert len(saved_files(sandbox)) == 3 + 2 * 3
    sandbox.colibrid("stop")
    assert [answer_once(small, each, max_tokens=50).token_ids for each in prompts] == alone


def test_two_who_compute_the_same_blocks_end_up_sharing_them(sandbox, small):
    with opened(small) as runner, runner.engine.new_sequence() as first, runner.engine.new_sequence() as second:
        runner.engine.forward([Chunk(first, prompt(70), 0), Chunk(second, prompt(70), 0)])
        first.commit()
        second.commit()
        assert (first.table == second.table).tolist() == [True, True, False]
        assert sandbox.status()["kv"]["ram_bytes"] == 4 * BLOCK_BYTES


def test_other_weights_or_arithmetic_share_nothing(sandbox, tmp_path, monkeypatch, small):
    answer_once(small, prompt(100))
    assert answer_once(tiny.write_model(tmp_path / "tuned", seed=1), prompt(100)).cached_tokens == 0
    assert answer_once(tiny.write_model(tmp_path / "stretched", rope_theta=9.0), prompt(100)).cached_tokens == 0
    assert answer_once(small, prompt(100)).cached_tokens == 96
    monkeypatch.setattr("colibri_client.runtime.kv.ARITHMETIC_VERSION", 0)
    assert answer_once(small, prompt(100)).cached_tokens == 0


def test_an_edited_config_shares_nothing_with_the_old_one(sandbox, small):
    sandbox.colibrid("pull", small, "--name=m")
    answer_once("m", prompt(100))
    config = sandbox.home / "models/m/config.json"
    config.write_text(config.read_text().replace("5000.0", "9.0"))
    sandbox.colibrid("verify", "m", "--accept")
    assert answer_once("m", prompt(100)).cached_tokens == 0


def test_a_drive_that_gets_another_number_holds_the_same_model(small, monkeypatch):
    before, stamp_of = read_manifest(small), FileStamp.of
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_fsid=7))
    first = read_manifest(small)
    monkeypatch.setattr(FileStamp, "of", lambda stat: replace(stamp_of(stat), device=1))
    assert read_manifest(small).identity == first.identity != before.identity


def test_a_sequence_that_was_never_closed_is_given_back_at_the_next(sandbox, small):
    with opened(small) as runner:
        runner.engine.new_sequence().reserve(100)
        assert sandbox.status()["kv"]["ram_bytes"] == 4 * BLOCK_BYTES
        answer(runner, prompt(3))
        assert sandbox.status()["kv"]["ram_bytes"] == 0


def test_a_cancelled_prefill_keeps_its_finished_chunks(sandbox, small):
    with opened(small, chunk=100) as runner:
        forward = runner.engine.forward

        def interrupted(chunks, _):
            if len(chunks[0].sequence.tokens) == 200:
                raise KeyboardInterrupt
            return forward(chunks)

        runner.engine.forward = interrupted
        with pytest.raises(KeyboardInterrupt):
            answer(runner, prompt(500))
        assert answer_once(small, prompt(500)).cached_tokens == 192


def test_a_long_prompt_is_matched_and_committed_in_parts(sandbox, small, monkeypatch):
    monkeypatch.setattr("colibri_client.runtime.sequence._BLOCKS_PER_REQUEST", 2)
    for length, expected in [(300, 0), (300, 288), (129, 128), (128, 96)]:
        assert answer_once(small, prompt(300)[:length]).cached_tokens == expected


@pytest.mark.parametrize(
    "getting",
    [
        "sequence.resume(prompt(40)); table = sequence.table",
        "sequence.reserve(1); table = sequence.table; sequence.close()",
    ],
)
def test_a_block_that_is_committed_or_given_back_cannot_be_written_by_mistake(sandbox, small, getting):
    answer_once(small, prompt(40))
    script = (
        "import ctypes; from tests.kv.helpers import *\n"
        "with opened('small') as runner, runner.engine.new_sequence() as sequence:\n"
        f"    {getting}; ctypes.memset(int(table[0]), 0, 1)"
    )
    assert sandbox.spawn([sys.executable, "-c", script]).wait() == -signal.SIGSEGV


@pytest.mark.slow
def test_memory_grows_with_tokens_and_pushes_out_experts_until_it_is_refused(sandbox, tmp_path):
    folder = tiny.write_model(tmp_path / "m", max_position_embeddings=1 << 20, **tiny.WIDE)
    sandbox.serve("6200K", "--kv-disk=0")
    with opened(folder) as runner:
        answer(runner, prompt(40))
        assert sandbox.model_status("m")["experts"]["ram"] == 4
        assert sandbox.status()["kv"]["ram_bytes"] == BLOCK_BYTES
        expected = answer(runner, prompt(2000, 1), prompt_cache=False).token_ids
        stream = runner.generate(
            prompt(2000, 1), {"temperature": 0, "max_tokens": 4, "ignore_eos": True}, report := Report()
        )
        next(stream)
        status = sandbox.status()
        assert status["models"][0]["experts"]["ram"] == 2
        assert 63 * BLOCK_BYTES <= status["kv"]["ram_bytes"] < status["ram"]["used_bytes"] <= 6200 << 10
        list(stream)
        assert report.token_ids == expected
        with pytest.raises(ColibriError, match=r"of 3008 tokens needs 2\.2 MiB, .* leaves 2\.1 MiB .* --ram 7M"):
            answer(runner, prompt(3000, 2))
        for seed in range(200):
            answer(runner, prompt(70, seed), max_tokens=1)
        assert sandbox.status()["ram"]["used_bytes"] <= 6200 << 10
        assert answer_once("m", prompt(70, 199)).cached_tokens == 64
    assert not (sandbox.home / "state/kv").exists()


def test_unloading_gives_kv_back_and_removing_deletes_it(sandbox, small):
    answer_once(small, prompt(100))
    sandbox.unload("small")
    assert sandbox.status()["ram"]["used_bytes"] == 0
    assert answer_once(small, prompt(100)).cached_tokens == 96
    wait_until(lambda: not sandbox.status()["clients"])
    sandbox.colibrid("rm", "small")
    assert not saved_files(sandbox)


def test_state_can_be_listed_read_and_deleted(sandbox, small):
    for seed in (1, 2):
        answer_once(small, prompt(64) + prompt(40 * seed, seed))
    assert len(saved_files(sandbox)) == 5
    with colibri_client.connect() as daemon:
        longer, shorter = daemon.list_kv()["prefixes"]
        assert (longer["model"], longer["tokens"], shorter["blocks"]) == ("small", 128, 3)
        from_memory = daemon.read_kv(longer["id"], 2)
        assert (list(from_memory.token_ids), len(from_memory.data)) == (prompt(80, 2)[:32], BLOCK_BYTES)
        sandbox.colibrid("stop")
        sandbox.serve()
        assert daemon.read_kv(longer["id"], 2) == from_memory
        assert longer["id"][:12] in sandbox.colibrid("kv", "list").stdout
        for wrong in [(longer["id"], 4), ("zz", 0), (longer["id"][:3], 0)]:
            with pytest.raises(ColibriError, match=r"has no block 4|no KV state with the id"):
                daemon.read_kv(*wrong)
        daemon.delete_kv(longer["id"][:12])
        assert [each["id"] for each in daemon.list_kv()["prefixes"]] == [shorter["id"]]
        assert daemon.status()["kv"]["disk_bytes"] == 3 * FILE_BYTES
    assert "Deleted 72.0 KiB" in sandbox.colibrid("kv", "clear").stderr
    assert not saved_files(sandbox)


def test_clearing_does_not_disturb_an_answer(sandbox, small):
    expected = answer_once(small, prompt(100), max_tokens=100).token_ids
    with opened(small) as runner:
        stream = runner.generate(
            prompt(100), {"temperature": 0, "max_tokens": 100, "ignore_eos": True}, report := Report()
        )
        next(stream)
        sandbox.colibrid("kv", "clear", "small")
        list(stream)
    assert report.token_ids == expected
    assert not saved_files(sandbox)
    assert sandbox.status()["kv"]["ram_bytes"] == 0


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    "nonsense",
    [
        protocol.CommitKV(0, bytes(128)),
        protocol.CommitKV(0, b"abc"),
        protocol.GrowKV(0, 1 << 40),
        protocol.OpenKV("again", 1, 0),
        protocol.SaveConversation(5, b"x", True),
        protocol.SaveConversation(0, b"[[", True),
        protocol.ReadConversation("../0/other"),
    ],
    ids=lambda message: type(message).__name__,
)
def test_nonsense_is_refused_and_a_client_that_dies_frees_its_blocks(sandbox, small, nonsense):
    sandbox.colibrid("add", small)
    with Connection(sandbox.socket) as connection:
        connection.ask(protocol.Attach("small"), protocol.Attached)
        connection.ask(protocol.OpenKV("any", 5000, 0), protocol.KVLimit)
        assert connection.ask(protocol.MatchKV(0, b"x"), protocol.Slots).slots == []
        assert len(connection.ask(protocol.GrowKV(1, 3), protocol.Slots).slots) == 3
        with pytest.raises(ColibriError, match=r"^(?!the daemon failed)"):
            connection.ask(nonsense, protocol.Done)
        connection.send(protocol.GrowKV(2, 500))
    wait_until(lambda: sandbox.status()["kv"]["ram_bytes"] == 0)
