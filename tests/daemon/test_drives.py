"""Drives that refuse, fail, lag and hang, under a real daemon. The logits never change."""

import errno
import itertools
import shutil
import signal

import pytest

import colibri_client
from colibri_client import ColibriError
from colibrid.ipc import protocol
from tests.support import tiny, worker
from tests.support.sandbox import wait_until
from tests.support.worker import digest, digest_of

pytestmark = pytest.mark.slow  # these wait for drives that are throttled or hang

DROPPED = "dropped a copy"


@pytest.fixture
def expected(sandbox, wide):
    return digest_of(wide)


@pytest.fixture
def mirror(sandbox, tmp_path, wide, expected):
    sandbox.colibrid("add", wide, "--mirror", shutil.copytree(wide, tmp_path / "second drive"))
    return tmp_path / "second drive"


@pytest.mark.parametrize("rule", [{"refuse": "open"}, {"refuse": "read"}, {"halve": True}], ids=str)
def test_where_direct_reads_fail_there_is_one_notice_and_the_same_answer(sandbox, wide, expected, rule):
    assert (wide / "model.safetensors").stat().st_size % 4096
    sandbox.serve_faulty("9M", {wide: rule})
    assert digest_of(wide) == expected
    assert sandbox.drive(wide)["healthy"]
    notices = sandbox.log.read_text().count("refuses direct reads")
    assert notices == 1 or (notices, "halve" in rule) == (0, True)  # some filesystems take any length
    assert sandbox.drive(wide)["direct"] == (notices == 0)


@pytest.mark.parametrize(("times", "has_mirror"), [(1, False), (1000, False), (1000, True)])
def test_failing_the_nth_read_gives_the_answer_or_a_clear_error(sandbox, tmp_path, small, times, has_mirror):
    expected, struck, outcomes = digest_of(small, [1, 2, 3]), sandbox.rules.with_suffix(".struck"), set()
    if has_mirror:
        sandbox.colibrid("mirror", small, tmp_path / "mirror")
    sandbox.serve_faulty("5M", {})
    for nth in itertools.count():
        sandbox.set_rules({small: {"errno": errno.EIO, "nth": nth, "times": times}})
        try:
            outcomes.add(digest_of(small, [1, 2, 3]))
        except ColibriError as error:
            outcomes.add(str(error).rpartition("can't read ")[2])
        sandbox.set_rules({})
        assert digest_of(small, [1, 2, 3]) == expected
        sandbox.unload("small")
        if not struck.exists():
            break
        struck.unlink()
    assert nth > 2
    is_fatal = times > 1 and not has_mirror
    assert outcomes == {expected, *[f"{small}/model.safetensors: Input/output error"] * is_fatal}


def test_reads_are_shared_by_speed_and_follow_a_change(sandbox, wide, mirror, expected):
    def share_of_mirror():
        own, other = sandbox.bytes_read_by(lambda: digests.add(digest(model.logits(worker.TOKENS))), wide, mirror)
        return other / (own + other)

    digests = set()
    sandbox.serve_faulty("9M", {wide: {"rate": 20e6}, mirror: {"rate": 10e6}})
    with colibri_client.load(wide) as model:
        wait_until(lambda: 0.28 < share_of_mirror() < 0.39)
        sandbox.set_rules({wide: {"rate": 10e6}, mirror: {"rate": 20e6}})
        wait_until(lambda: 0.61 < share_of_mirror() < 0.72)
    assert digests == {expected}


def test_a_single_miss_is_read_from_both_drives(sandbox, wide, mirror):
    sandbox.serve_faulty("9M", {wide: {"rate": 20e6}, mirror: {"rate": 20e6}})
    with colibri_client.load(wide), colibri_client.connect() as daemon:
        wait_until(lambda: sandbox.model_status("wide")["experts"]["ram"] == 6)  # warmed up
        absent = min(set(range(16)) - set(sandbox.ask(protocol.Inspect("wide")).in_ram))
        assert all(sandbox.bytes_read_by(lambda: daemon.read_expert("wide", *divmod(absent, 8)), wide, mirror))


@pytest.mark.parametrize(
    ("rule", "problem"),
    [({"errno": errno.EIO}, "Input/output error"), ({"rate": 1e6}, "is slow"), ({"hang": True}, "has not answered")],
    ids=["failing", "slow", "hanging"],
)
def test_a_mirror_that_breaks_mid_answer_is_dropped_once_and_taken_back(sandbox, wide, mirror, expected, rule, problem):
    def answers_and(condition):
        assert digest(model.logits(worker.TOKENS)) == expected
        return condition(sandbox.drive(mirror))

    sandbox.serve_faulty("13M", {})
    with colibri_client.load(wide, prefill_chunk=7) as model:
        assert answers_and(lambda drive: drive["healthy"] and drive["bytes_read"])
        sandbox.set_rules({mirror: rule})
        wait_until(lambda: answers_and(lambda drive: not drive["healthy"]))
        assert problem in sandbox.drive(mirror)["problem"]
        assert f"dropped: {sandbox.drive(mirror)['problem']}" in sandbox.colibrid("status").stdout
        assert sandbox.client("run", wide, "Hi", "--max-tokens=5").stderr.count("Warning") == 1
        before = sandbox.drive(mirror)["bytes_read"]
        sandbox.set_rules({})
        wait_until(lambda: answers_and(lambda drive: drive["healthy"] and drive["bytes_read"] > before + (4 << 20)))
    assert sandbox.log.read_text().count(DROPPED) == 1


def test_a_drive_that_hangs_does_not_keep_the_daemon_from_stopping(sandbox, wide, mirror, expected):
    daemon = sandbox.serve_faulty("13M", {mirror: {"hang": True}})
    assert digest_of(wide) == expected
    daemon.send_signal(signal.SIGTERM)
    assert daemon.wait() == 0


@pytest.mark.parametrize("ram", ["5M", "9M"])
def test_a_mirror_that_hangs_cannot_take_every_slot(sandbox, wide, mirror, expected, ram):
    sandbox.serve_faulty(ram, {})
    with colibri_client.load(wide) as model:
        sandbox.set_rules({mirror: {"hang": True}})
        assert digest(model.logits(worker.TOKENS)) == expected


def test_one_models_hung_drive_leaves_the_others_alone(sandbox, tmp_path, small):
    stuck = tiny.write_model(tmp_path / "stuck", num_local_experts=32, **tiny.WIDE)
    sandbox.serve_faulty("48M", {})
    with colibri_client.load(small) as bystander:
        victim = sandbox.spawn_python("tests.support.worker", stuck, 1, 512)
        assert victim.stdout.readline() == "ready\n"
        sandbox.set_rules({stuck: {"hang": True}})
        print(file=victim.stdin, flush=True)
        wait_until(lambda: not sandbox.drive(stuck)["healthy"])
        victim.kill()
        expected = digest(bystander.logits(worker.TOKENS))
        assert "have not ended" in sandbox.colibrid("unload", "stuck", code=1).stderr
        with pytest.raises(ColibriError, match="tied up by a drive that hangs"):
            colibri_client.load(tiny.write_model(tmp_path / "large", vocab_size=82_000))
        assert digest(bystander.logits(worker.TOKENS)) == expected


def test_a_missing_mirror_is_taken_back_when_it_returns(sandbox, tmp_path, wide, mirror, expected):
    sandbox.colibrid("stop")
    mirror.rename(tmp_path / "unplugged")
    sandbox.serve("9M")
    assert digest_of(wide) == digest_of(wide) == expected
    assert sandbox.drive(mirror)["problem"] == f"{mirror} is missing"
    (tmp_path / "unplugged").rename(mirror)
    wait_until(lambda: digest_of(wide) == expected and sandbox.drive(mirror)["bytes_read"])
    assert sandbox.log.read_text().count(DROPPED) == 1


def test_when_the_models_own_drive_fails_the_mirror_carries_on(sandbox, wide, mirror, expected):
    sandbox.serve_faulty("9M", {wide: {"errno": errno.EIO}})
    assert digest_of(wide) == expected
    assert [drive["healthy"] for drive in sandbox.status()["drives"]] == [False, True]
