import os
import signal

import pytest

from tests.support.sandbox import command, wait_until


def test_the_file_is_printed_with_or_without_a_daemon(sandbox):
    assert "there is no log yet" in sandbox.colibrid("logs", code=1).stderr
    pid = sandbox.serve()
    assert f"as pid {pid}" in sandbox.colibrid("logs").stdout
    sandbox.colibrid("stop")
    whole = sandbox.colibrid("logs")
    assert (whole.stdout, whole.stderr) == (sandbox.log.read_text(), "")
    assert sandbox.colibrid("logs", "-n2").stdout.splitlines() == whole.stdout.splitlines()[-2:]
    sandbox.colibrid("status", code=1)


def test_following_goes_on_when_the_file_is_replaced(sandbox):
    follower = sandbox.spawn(command("colibrid", "logs", "--follow"))
    assert b"Waiting for" in follower.stderr.readline()
    sandbox.log.parent.mkdir(parents=True)
    for line in (b"one\n", b"not UTF-8: \xff\n"):
        with sandbox.log.open("ab") as log:
            log.write(line)
        assert follower.stdout.readline() == line
    sandbox.log.rename(sandbox.log.with_suffix(".old"))
    sandbox.log.write_text("anew\n")
    assert follower.stdout.readline() == b"anew\n"
    follower.send_signal(signal.SIGINT)
    assert follower.wait() == 130


@pytest.mark.slow
def test_it_goes_where_the_last_daemon_logged(sandbox, tmp_path):
    def serve_in_the_foreground(is_journal):
        with (tmp_path / "stream").open("w") as stream:
            found = os.fstat(stream.fileno())
            environment = os.environ | {"JOURNAL_STREAM": f"{found.st_dev}:{found.st_ino}" if is_journal else ""}
            sandbox.spawn(command("colibrid", "serve", "--ram=64M"), env=environment, stderr=stream)
        wait_until(lambda: "listening" in (tmp_path / "stream").read_text())

    def logs(*flags):
        return sandbox.colibrid("logs", *flags, env={"PATH": str(tmp_path)})

    (tmp_path / "journalctl").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "journalctl").chmod(0o755)
    serve_in_the_foreground(is_journal=True)
    sandbox.colibrid("serve", "--detach", code=1)
    sandbox.colibrid("stop")
    assert logs("-f", "-n5").stdout == "--user-unit=colibrid.service --no-pager --lines=5 --follow\n"
    serve_in_the_foreground(is_journal=False)
    assert "ran in the foreground" in logs().stderr
    sandbox.colibrid("stop")
    pid = sandbox.serve()
    assert f"as pid {pid}" in logs().stdout
