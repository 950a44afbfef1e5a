"""What a service manager hands to a server, and what it expects back. Without one, all of this does nothing."""

import asyncio
import logging
import os
import socket
from contextlib import suppress

from colibrid.common.errors import ColibriError
from colibrid.common.log_place import stderr_is_journal

_FIRST_DESCRIPTOR = 3
_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4}


def is_service() -> bool:
    return "NOTIFY_SOCKET" in os.environ or os.environ.get("LISTEN_PID") == str(os.getpid())


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as line:
            line.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


async def feed_watchdog() -> None:
    """From the event loop, so that a loop which hangs is noticed."""
    microseconds = int(os.environ.get("WATCHDOG_USEC") or 0)
    while microseconds and os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid()):
        notify("WATCHDOG=1")
        await asyncio.sleep(microseconds / 3e6)


def inherited_listener() -> socket.socket | None:
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return None
    listener = socket.socket(fileno=_FIRST_DESCRIPTOR) if os.environ.get("LISTEN_FDS") == "1" else None
    is_right = listener and (listener.family, listener.type) == (socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if not listener or not is_right or not isinstance(listener.getsockname(), str):
        raise ColibriError("socket activation needs exactly one socket, with ListenSequentialPacket= and a path")
    return listener


class _JournalFormatter(logging.Formatter):
    """The journal adds the time, and takes each line's priority from its start."""

    def format(self, record: logging.LogRecord) -> str:
        priority = _PRIORITIES.get(record.levelno, 3)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def start_logging() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%F %T")
    if stderr_is_journal():
        logging.root.handlers[0].setFormatter(_JournalFormatter())
