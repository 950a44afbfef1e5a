"""Starts our commands and daemons by forking a process that has already imported them.

Each is still a real process, with its own environment, streams and exit code. Only Python's start is spared, which
would be most of the tests' time. `Popen` and `run` stand in for the little of `subprocess` that the product uses.
"""

import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

DEVNULL = subprocess.DEVNULL
# By the command's name, or by the module that `python -m` is given.
ENTRY_POINTS = {
    "colibrid": "colibrid.__main__",
    "colibri-client": "colibri_client.__main__",
    "colibri_client.engine.preflight": "colibri_client.engine.preflight",
}
# The modules that start our own commands.
CALLERS = ("colibrid.ipc.launch", "colibrid.ipc.preflight")
# The hub's library reads its variables when it is imported, and Ray is optional.
NOT_PRELOADED = ("huggingface_hub", "ray")

address = None  # of the fork server, while one runs


def _preload():
    sys.modules.update(dict.fromkeys(NOT_PRELOADED))  # importing one of them now fails
    for package in map(importlib.import_module, ("colibrid", "colibri_client")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.", onerror=lambda _: None):
            try:
                importlib.import_module(module.name)
            except ModuleNotFoundError as error:
                if not error.name.startswith(NOT_PRELOADED):
                    raise
    for name in NOT_PRELOADED:
        del sys.modules[name]
    gc.freeze()


def _stand_in_for_subprocess(set_attribute):
    for name in CALLERS:
        set_attribute(importlib.import_module(name), "subprocess", sys.modules[__name__])


def _become(request, streams):
    """Turn this fork into the command."""
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdin = os.fdopen(0, encoding="utf-8", closefd=False)
    sys.stdout = os.fdopen(1, "w", encoding="utf-8", closefd=False)
    sys.stderr = os.fdopen(2, "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False)
    os.setsid()
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["arguments"]
    importlib.import_module(ENTRY_POINTS[sys.argv[0]]).main()


def _start_and_report(connection):
    """In a fork. It returns only in the command's own process, once that has finished."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, streams, _, _ = socket.recv_fds(connection, 1 << 20, 3)
    if not (pid := os.fork()):
        connection.close()
        return _become(json.loads(message), streams)
    try:
        for descriptor in streams:
            os.close(descriptor)
        connection.send(b"%d" % pid)
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def serve():
    """Until its standard input is closed."""
    global address  # noqa: PLW0603
    address = sys.argv[1]
    _preload()
    _stand_in_for_subprocess(setattr)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if not os.fork():
                listener.close()
                return _start_and_report(connection)
            connection.close()
    return None


@contextmanager
def running(root):
    """Yields the server's address."""
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "forkserver"))
        command = [sys.executable, "-c", f"from {__name__} import serve; serve()", path]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # a fork would lose its threads
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=root, env=environment, **pipes) as server:
            assert server.stdout.readline() == b"ready\n"
            yield path


def use(patch, path):
    """Until the MonkeyPatch is undone, commands and daemons are forked by the server at this path."""
    patch.setattr(sys.modules[__name__], "address", path)
    _stand_in_for_subprocess(patch.setattr)


class Popen:
    def __init__(self, command, stdin, stdout, stderr, cwd=None, env=None, start_new_session=True):
        arguments = command[command.index("-m") + 1 :] if command[0] == sys.executable else command
        arguments = [Path(arguments[0]).name, *arguments[1:]]
        request = {"arguments": arguments, "cwd": str(Path(cwd or ".").absolute()), "env": dict(env or os.environ)}
        self.returncode, self._waiting = None, threading.Lock()
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.connect(address)
        with Path(os.devnull).open("r+b") as nothing:
            streams = [(nothing if each == DEVNULL else each).fileno() for each in (stdin, stdout, stderr)]
            socket.send_fds(self._connection, [json.dumps(request).encode()], streams)
        self.pid = int(self._connection.recv(32))

    def wait(self):
        with self._waiting, self._connection:
            if self.returncode is None:
                self.returncode = int(self._connection.recv(32))
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            try:
                os.kill(self.pid, number)
            except ProcessLookupError:
                self.wait()

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run(command, input, capture_output, check, env=None, cwd=None):
    assert (capture_output, check) == (True, False)
    with ExitStack() as files:
        stdin, stdout, stderr = (files.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(3))
        stdin.write(input)
        stdin.seek(0)
        process = Popen(command, stdin, stdout, stderr, cwd, env)
        try:
            code = process.wait()
        finally:
            process.kill()  # if the test's time ran out
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, code, stdout.read(), stderr.read())
