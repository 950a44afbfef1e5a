import os
import signal
from contextlib import closing

import pytest

from tests.support.api import Server


@pytest.mark.slow
def test_a_daemon_that_hangs_does_not_keep_a_server_with_a_dashboard_from_exiting(sandbox):
    pid = sandbox.serve()
    with closing(Server(sandbox)) as server:
        assert server.http.get("/dashboard/state").json()["status"]["pid"] == pid
        os.kill(pid, signal.SIGSTOP)
        try:
            assert "has not answered" in server.http.get("/dashboard/state").json()["problem"]
            server.process.terminate()
            assert server.process.wait(20) == 0
        finally:
            os.kill(pid, signal.SIGCONT)
