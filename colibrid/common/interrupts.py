"""Ctrl-C before a command has begun, and after it has ended. This imports next to nothing, so that it comes first."""

import os
import signal

EXIT_CODE = 130


def _exit(*_: object) -> None:
    os._exit(EXIT_CODE)


def exit_on_ctrl_c() -> None:
    """There is nothing to clean up at those times, and an exception within an import would print a traceback."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a shell has background jobs ignore it
        signal.signal(signal.SIGINT, _exit)


def raise_on_ctrl_c() -> None:
    if signal.getsignal(signal.SIGINT) is _exit:
        signal.signal(signal.SIGINT, signal.default_int_handler)
