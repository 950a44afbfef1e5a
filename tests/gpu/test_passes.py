"""What a pass costs the host, where its KV state ends up, and what happens when the GPU fails in the middle."""

import logging
import secrets
from contextlib import closing

import pytest

import colibri_client
from colibri_client.engine.runner import Runner
from colibri_client.gpu import backend, streaming
from colibri_client.runtime.batch import Chunk
from colibri_kernels.cpu import pool as pools
from colibrid.ipc import protocol
from tests.client.test_drafts import answer
from tests.gpu.helpers import LARGE, fill, gpus_of, logits_of, restart
from tests.kernels.helpers import same_bits
from tests.support import tiny
from tests.support.sandbox import wait_until

QWEN3 = tiny.REFERENCES["qwen3"] | {"num_hidden_layers": 3}
FEW = tiny.TOKENS[:12]


def new_driver_version():
    """One that no check has passed on. Clients' notes of those outlast a test."""
    return secrets.randbits(30)


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.parametrize(("vram", "graphs", "waits"), [("32M", 1, 1), ("10M", 2 * 3 + 1, 2 * 3 + 1)])
@pytest.mark.parametrize("tokens", [1, 4])
def test_a_token_takes_few_graphs_and_no_python_between_layers(
    sandbox, tmp_path, emulator, monkeypatch, vram, graphs, waits, tokens
):
    """With every expert in VRAM it is one graph. Otherwise it is two for each layer, and one more."""
    sandbox.colibrid("pull", tiny.write_model(tmp_path / "m", **QWEN3 | {"moe_intermediate_size": 4000}), "--name=m")
    restart(sandbox, "64M", vram)
    with closing(Runner("m", None, None, None, None)) as runner, runner.engine.new_sequence() as sequence:
        engine = runner.engine
        for expert in range(0, 24, 8):  # into RAM
            engine._connection.send(protocol.RoutingReport(16, list(range(expert, expert + 8)), [16] * 8, 0, 0))
        engine._connection.send(protocol.Fetch(list(range(24))))
        wait_until(lambda: engine.experts._versions(slice(24)).all())
        engine._connection.send(protocol.Release())
        wait_until(
            lambda: engine.experts.vram_versions().sum() and (graphs > 1 or engine.experts.vram_versions().all())
        )
        engine.forward([Chunk(sequence, FEW[:tokens], 1)])
        monkeypatch.setattr(engine.misses, "report", lambda: None)  # so that no expert moves
        call = pools._call
        pauses = []

        def watched(kernel, *arguments):
            call(kernel, *arguments)
            if kernel == "run_steps":
                pauses.append(arguments[4][1])

        monkeypatch.setattr(pools, "_call", watched)
        for _ in range(5):
            retries = engine.misses.retries
            pauses.clear()
            emulator.calls.clear()
            emulator.launched.clear()
            engine.forward([Chunk(sequence, FEW[:tokens], 1)])
            if engine.misses.retries == retries:
                break
        used = {name: count for name, count in emulator.calls.items() if not name.startswith("cuCtx")}
        assert used == {"cuGraphLaunch": graphs, "cuStreamSynchronize": waits}
        assert not any(pauses)
        assert emulator.launched.total() == 8 + 3 * (16 if graphs == 1 else 20)


@pytest.mark.parametrize("family", ["f32", "glm"])
def test_either_device_resumes_the_others_kv_state(sandbox, tmp_path, family):
    sandbox.colibrid("pull", tiny.write_model(tmp_path / "m", **tiny.REFERENCES[family]), "--name=m")
    turns = []
    prompt = tiny.TOKENS[:70]
    for vram in ("32M", "0", "32M"):
        restart(sandbox, "64M", vram)
        with closing(Runner("m", None, None, None, None)) as runner:
            report = answer(runner, prompt, max_tokens=35, draft=0)
            assert bool(runner.engine.gpus) == (vram != "0")
            assert report.cached_tokens == (len(prompt) - 12) // 32 * 32 * bool(turns)
            turns.append((prompt, report.token_ids))
            prompt = prompt + report.token_ids + FEW[:10]
    restart(sandbox, "64M", "0")
    with closing(Runner("m", None, None, None, None)) as runner:
        for prompt, tokens in turns:
            assert answer(runner, prompt, max_tokens=35, prompt_cache=False).token_ids == tokens


@pytest.mark.parametrize("ram", ["64M", "9M"])
def test_a_long_prompt_streams_the_absent_experts_a_layer_ahead(sandbox, tmp_path, monkeypatch, ram):
    sandbox.colibrid("pull", tiny.write_model(tmp_path / "m", num_hidden_layers=4, intermediate_size=4000), "--name=m")
    expected = logits_of("m", tiny.TOKENS[:130])
    restart(sandbox, ram, "20M")
    events = []
    for name in ("run_layer", "_start_copying"):

        def watched(streamer, index, *arguments, name=name, method=getattr(streaming.Streamer, name)):  # noqa: B008
            events.append((name, index))
            return method(streamer, index, *arguments)

        monkeypatch.setattr(streaming.Streamer, name, watched)
    with colibri_client.load("m") as model:
        assert same_bits(model.logits(tiny.TOKENS[:130]), expected)
        events.clear()
        assert same_bits(model.logits(tiny.TOKENS[:130]), expected)
        assert not model._runner.engine._batches
    copies = [index for name, index in events if name == "_start_copying"]
    assert len(copies) > len(set(copies))  # in waves
    if ram == "64M":
        assert any(events.index(("_start_copying", n)) < events.index(("run_layer", n)) for n in set(copies))


@pytest.mark.parametrize(("vram", "count", "chunk"), [("48M", 16, 4), ("20M", 9, 4)], ids=["resident", "shared"])
def test_an_expert_that_is_overwritten_while_the_gpu_has_it_is_computed_again(
    sandbox, tmp_path, emulator, monkeypatch, vram, count, chunk
):
    sandbox.colibrid("pull", tiny.write_model(tmp_path / "m", **LARGE), "--name=m")
    expected = logits_of("m", FEW)
    restart(sandbox, "64M", vram)
    fill(sandbox, "m", count)
    with colibri_client.load("m", prefill_chunk=chunk) as model:
        model.logits(FEW)
        [device] = gpus_of(model)._devices
        queue = emulator._queue
        waits = []

        def overwrite_first(stream):
            """Just before the first layer's experts run, their slabs are taken and cleared."""
            if queue(stream) and emulator.calls["cuGraphLaunch"] == (1 if count == 16 else 2) and not waits:
                while (slab := device._lease(1)) is not None:
                    waits.append(slab)
                    emulator.ctypes.memset(device.vram + (slab << 21), 0, 2 << 20)
                device._release(waits)
            return queue(stream)

        emulator.calls.clear()
        monkeypatch.setattr(emulator, "_queue", overwrite_first)
        assert same_bits(model.logits(FEW), expected)
        assert waits
        assert model._runner.engine.misses.retries


def test_a_sequence_too_long_for_vram_goes_on_on_the_cpu_and_the_next_is_on_the_gpu(
    sandbox, tmp_path, monkeypatch, caplog
):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 256, "hidden_size": 32}
    sandbox.colibrid("add", tiny.write_model(tmp_path / "m", **tiny.LLAMA | heads))
    expected = logits_of("m", tiny.TOKENS)
    restart(sandbox, "64M", "6M")
    with colibri_client.load("m", prefill_chunk=16) as model:
        assert same_bits(model.logits(tiny.TOKENS), expected)
        [warning] = warnings_in(caplog)
        assert "VRAM is too small" in warning
        wait_until(lambda: not sandbox.status()["clients"][0]["uses_vram"])
        later = backend.time.monotonic() + backend.RETRY_SECONDS
        monkeypatch.setattr(backend, "time", type("Clock", (), {"monotonic": lambda: later}))
        assert same_bits(model.logits(FEW), expected[: len(FEW)])
        wait_until(lambda: sandbox.status()["clients"][0]["uses_vram"])


def test_a_pass_that_is_given_up_changes_nothing(sandbox, small):
    expected = logits_of(small, FEW)
    restart(sandbox, "64M", "16M")
    with closing(Runner(small, None, None, None, None)) as runner, runner.engine.new_sequence() as sequence:
        runner.engine.forward([Chunk(sequence, FEW[:8], 1)])
        for tokens in (tiny.TOKENS[50:54], tiny.TOKENS[:140]):
            with pytest.raises(ZeroDivisionError):
                runner.engine.forward([Chunk(sequence, tokens, 4)], lambda: 1 / 0)
        assert same_bits(runner.engine.forward([Chunk(sequence, FEW[8:], 4)]), expected[8:])


@pytest.mark.parametrize("call", ["cuMemHostRegister", "cuStreamBeginCapture", "cuLaunchKernel", "LeaseVram"])
def test_ctrl_c_while_a_pass_is_recorded_leaves_nothing_behind(sandbox, small, emulator, call):
    expected = logits_of(small, FEW)
    restart(sandbox, "64M", "16M")
    pinned = dict(emulator._pinned)
    with colibri_client.load(small) as model:
        [device] = gpus_of(model)._devices
        owner, name = (device.leased, "_lease") if call == "LeaseVram" else (device.gpu, "_call")
        method = getattr(owner, name)

        def interrupted(*arguments):
            result = method(*arguments)
            if call in ("LeaseVram", arguments[0]):
                setattr(owner, name, method)
                raise KeyboardInterrupt
            return result

        setattr(owner, name, interrupted)
        with pytest.raises(KeyboardInterrupt):
            model.logits(FEW)
        assert same_bits(model.logits(FEW), expected)
        assert gpus_of(model)
    assert emulator._pinned == pinned
    assert sandbox.status()["vram"]["state_bytes"] == 0


def test_a_prompt_beside_decoding_is_recorded_once_and_its_vram_comes_back(sandbox, tmp_path, emulator):
    sandbox.colibrid("add", tiny.write_model(tmp_path / "m", **tiny.LLAMA | {"intermediate_size": 4000}))
    restart(sandbox, "64M", "32M")
    with closing(Runner("m", None, None, None, None)) as runner:
        engine = runner.engine
        with engine.new_sequence() as prompt, engine.new_sequence() as decoding:
            for _ in range(2):
                emulator.calls.clear()
                engine.forward([Chunk(prompt, tiny.TOKENS[:60], 0)])
                engine.forward([Chunk(decoding, FEW[:1], 1)])
            assert not emulator.calls["cuStreamBeginCapture"]
        borrowed = sandbox.status()["vram"]["state_bytes"]
        wait_until(lambda: sandbox.status()["vram"]["state_bytes"] < borrowed)


def test_a_fault_in_any_call_of_the_driver_leaves_the_answer_and_its_state_right(
    sandbox, tmp_path, emulator, emulated, monkeypatch, caplog
):
    sandbox.colibrid("pull", tiny.write_model(tmp_path / "m", hidden_size=32, intermediate_size=32), "--name=m")

    def converse(salt):
        with closing(Runner("m", None, None, None, None)) as runner:
            tokens = answer(runner, tiny.TOKENS[:30], max_tokens=5, draft=0, cache_salt=salt).token_ids
            if runner.engine.gpus:
                runner.engine.gpus.close()
            with runner.engine.new_sequence() as sequence:
                assert sequence.resume(tiny.TOKENS[:30] + tokens, salt) >= 32
                return tokens, runner.engine.forward([Chunk(sequence, tokens[-1:], 1)]).tobytes()

    expected = converse("cpu")
    restart(sandbox, "64M", "32M")
    fill(sandbox, "m", 16)
    emulator.reset()
    assert converse("gpu") == expected
    counts = dict(emulator.calls)
    assert {"cuGraphLaunch", "cuMemcpyDtoHAsync", "cuMemHostRegister", "cuIpcCloseMemHandle"} <= counts.keys()
    fallbacks = 0
    for name, count in counts.items():
        for successes in {0, count // 2, count - 1}:
            caplog.clear()
            with monkeypatch.context() as patch:
                patch.setenv(*emulated(fail={name: successes}).popitem())
                emulator.reset()
                assert converse(f"{name} {successes}") == expected, (name, successes)
            assert len(warnings_in(caplog)) <= 1
            fallbacks += len(warnings_in(caplog))
    emulator.reset()
    assert fallbacks > len(counts)
    assert sandbox.status()["vram"]["state_bytes"] == 0


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"wrong": "f16_attend"}, "and the CPU disagree"),
        ({"wrong": "tensor_core_product"}, "and the CPU disagree"),
        ({"cards": 0}, "CUDA_ERROR_NO_DEVICE"),
        ({"free_bytes": 1000}, "CUDA_ERROR_OUT_OF_MEMORY"),
    ],
)
def test_a_client_says_once_why_it_goes_on_without_the_gpu(sandbox, small, emulated, rules, cause):
    sandbox.colibrid("pull", small, "--name=m")
    arguments = ("run", "m", "Hello", "--max-tokens=12", "--ignore-eos", "--seed=1", "--no-prompt-cache")
    expected = sandbox.client(*arguments).stdout
    restart(sandbox, "64M", "32M")
    result = sandbox.client(*arguments, env=emulated(version=new_driver_version(), **rules))
    assert result.stdout == expected
    assert result.stderr.count("going on without the GPU") == 1
    assert cause in result.stderr


def test_the_kernels_are_checked_once_for_each_driver(sandbox, small, emulator, emulated, monkeypatch):
    restart(sandbox, "64M", "32M")
    first, second = new_driver_version(), new_driver_version()
    for version, is_checked in ((first, True), (first, False), (second, True)):
        monkeypatch.setenv(*emulated(version=version).popitem())
        emulator.launched.clear()
        with colibri_client.load(small) as model:
            assert gpus_of(model)
        assert bool(emulator.launched) == is_checked


def test_a_card_with_no_tensor_cores_gives_the_same_bits(sandbox, small, emulator, emulated, monkeypatch):
    sandbox.colibrid("pull", small, "--name=m")
    expected = logits_of("m")
    monkeypatch.setenv(*emulated(capability=[6, 1], version=new_driver_version()).popitem())
    restart(sandbox, "64M", "32M")
    emulator.launched.clear()
    assert same_bits(logits_of("m"), expected)
    assert "tensor_core_product" not in emulator.launched


@pytest.mark.parametrize("successes", [0, 5], ids=["with the dense weights", "with an expert"])
def test_after_the_daemons_gpu_error_the_tier_is_dropped(sandbox, small, emulated, successes):
    expected = logits_of(small, FEW)
    restart(sandbox, "64M", "32M", env=emulated(fail={"cuStreamSynchronize": successes}))
    with colibri_client.load(small, prefill_chunk=1) as model:
        assert same_bits(model.logits(FEW), expected)
        wait_until(lambda: sandbox.status()["vram"]["problem"])
        assert same_bits(model.logits(FEW), expected)
    assert sandbox.model_status("small")["experts"]["vram"] == 0
    assert "VRAM is dropped: cuStreamSynchronize failed" in sandbox.colibrid("status").stdout
    with colibri_client.load(small) as model:
        assert gpus_of(model) is None
