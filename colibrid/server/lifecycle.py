"""The daemon's life: take the locks, open everything, serve until told to stop, and close it all again."""

import asyncio
import fcntl
import logging
import os
import signal
import socket
import stat
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import uvloop

from colibrid.cache.ram import RamTier
from colibrid.cache.vram_budget import choose_vram
from colibrid.common import systemd
from colibrid.common.errors import ColibriError
from colibrid.common.home import Home, make_private
from colibrid.common.os_errors import explain
from colibrid.common.saved_settings import Flags, forget, remember
from colibrid.common.sizes import MIB, SizeOrAuto, format_flag, format_size
from colibrid.ipc import protocol
from colibrid.ipc.connection import short_path
from colibrid.ipc.launch import ALREADY_RUNNING
from colibrid.kv.memory import KVMemory
from colibrid.policy.slabs import HUGE_PAGE_BYTES
from colibrid.server.atlases import Atlases
from colibrid.server.defaults import Defaults
from colibrid.server.guarded_index import GuardedIndex
from colibrid.server.histories import Histories
from colibrid.server.peers import MAX_PEERS, Peers
from colibrid.server.registry import Registry
from colibrid.server.router import Router
from colibrid.server.service import Service
from colibrid.server.state_service import StateService

log = logging.getLogger(__name__)

SMALLEST_BUDGET_BYTES = 2 * HUGE_PAGE_BYTES + MIB  # dense weights, one slab, and a short conversation
SAVE_SECONDS = 5.0


class Options(NamedTuple):
    budget_bytes: int
    budget_origin: str
    kv_disk_bytes: int
    group: int | None = None  # whose members may connect too
    idle_seconds: float = 0  # 0 for never
    preload: bool = True
    vram: SizeOrAuto = 0
    shares_vram: bool = False
    flags: Flags = Flags()  # saved for the next daemon, in case this one dies
    inherited_flags: Flags = Flags()


def _lock(path: Path, home: Home, resources: ExitStack) -> None:
    """Binding a socket would silently steal it from a running daemon, so a lock decides who serves."""
    file = resources.enter_context(path.open("a+"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ColibriError(f"{ALREADY_RUNNING}{path.read_text()}. `colibrid stop` ends it") from None
    file.truncate(0)
    file.write(f" (pid {os.getpid()}, at {home.socket})")
    file.flush()


def _claim_socket_path(path: Path, resources: ExitStack) -> str:
    if path.exists() and not path.is_socket():
        raise ColibriError(f"{path} exists and is not a socket. Choose another with --socket")
    path.unlink(missing_ok=True)  # left by a daemon that was killed
    resources.callback(path.unlink, missing_ok=True)
    return short_path(path, resources)


def _share(path: Path, group: int | None, mode: int) -> None:
    if group is not None:
        os.chown(path, -1, group)
        path.chmod(mode)


def _may_enter(folder: Path, group: int) -> bool:
    found = folder.stat()
    return bool(found.st_mode & (stat.S_IXGRP if found.st_gid == group else stat.S_IXOTH))


def _listen(path: Path, group: int | None, resources: ExitStack) -> socket.socket:
    listener = resources.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    listener.bind(_claim_socket_path(path, resources))
    _share(path, group, 0o660)
    listener.listen(MAX_PEERS)
    return listener


async def _housekeeping(ram: RamTier, histories: Histories, state: StateService, idle_seconds: float) -> None:
    while True:
        await asyncio.sleep(min(SAVE_SECONDS, max(0.1, idle_seconds / 4) if idle_seconds else SAVE_SECONDS))
        for model in ram.models.values():
            histories.save(model)
        if idle_seconds:
            ram.unload_idle(idle_seconds)
            await state.unload_idle(idle_seconds)


async def _serve(home: Home, options: Options, inherited: socket.socket | None, resources: ExitStack) -> bool:
    index = resources.enter_context(closing(GuardedIndex(home.state / "index", home.models)))
    registry = Registry(index)
    histories = resources.enter_context(closing(Histories(index, registry)))
    memory = KVMemory(options.budget_bytes)
    vram = choose_vram(options.vram)
    log.info("VRAM budget: %s", vram.describe())
    ram = RamTier(options.budget_bytes, histories.save, memory, vram)
    state = resources.enter_context(
        closing(StateService(home.state, options.kv_disk_bytes, index, registry, memory, ram))
    )
    atlases = Atlases(index, registry, histories.thread)
    service = Service(registry, ram, histories, atlases, Defaults(index, registry), state, options.shares_vram)
    signals = set()

    def stop(number: int) -> None:
        signals.add(number)
        service.stopping.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)

    try:
        remember(home, options.flags)
    except (ColibriError, OSError) as error:  # on a full drive, a daemon is still needed to remove a model
        log.warning("Warning: if the daemon dies, it may come back without its settings: %s.", explain(error))
    requests_path = home.socket.with_name(home.socket.name + protocol.REQUESTS_SUFFIX)
    router = resources.enter_context(closing(Router(_claim_socket_path(requests_path, resources))))
    _share(requests_path, options.group, 0o660)
    listener = inherited or _listen(home.socket, options.group, resources)
    peers = resources.enter_context(closing(Peers(listener, service.forget)))
    log.info("listening at %s as pid %d", home.socket, os.getpid())

    async with asyncio.TaskGroup() as tasks:
        running = [
            tasks.create_task(_housekeeping(ram, histories, state, options.idle_seconds)),
            tasks.create_task(systemd.feed_watchdog()),
            tasks.create_task(ram.vram.run()),
            tasks.create_task(registry.note_unread_documents()),
        ]
        if options.preload:
            running.append(tasks.create_task(service.preload()))
        router.start(peers, service)
        systemd.notify("READY=1")
        await service.stopping.wait()
        systemd.notify("STOPPING=1")
        # Only `colibrid stop` forgets the settings. A signal may come from a reboot, or from a shortage of memory.
        if not signals:
            forget(home)
        for task in running:
            task.cancel()
    for model in ram.models.values():
        histories.save(model)
    await state.finish()
    resources.close()
    return signal.SIGINT in signals


def serve(home: Home, options: Options) -> bool:
    """Returns whether Ctrl-C ended it."""
    budget_bytes = options.budget_bytes
    budget_origin = options.budget_origin
    if budget_bytes < SMALLEST_BUDGET_BYTES:
        raise ColibriError(
            f"a budget of {format_size(budget_bytes)} ({budget_origin}) holds no model. "
            f"The minimum is --ram {format_flag(SMALLEST_BUDGET_BYTES)}"
        )
    os.umask(0o077)
    if inherited := systemd.inherited_listener():
        home = home._replace(socket=Path(inherited.getsockname()))
    if not home.socket.parent.exists():
        _share(make_private(home.socket.parent), options.group, 0o710)
    elif options.group is not None and not _may_enter(home.socket.parent, options.group):
        log.warning("the group can't reach the socket until you `chgrp` and `chmod g+x` %s", home.socket.parent)
    with ExitStack() as resources:
        make_private(home.state)
        _lock(home.lock, home, resources)
        _lock(make_private(home.socket.parent) / f"{home.socket.name}.lock", home, resources)
        if kept := options.inherited_flags.arguments():
            log.info("Note: it keeps %s from the last daemon. `colibrid stop` forgets them.", " ".join(kept))
        log.info("RAM budget %s: %s", format_size(budget_bytes), budget_origin)
        log.info("KV state may take %s of disk, in %s", format_size(options.kv_disk_bytes), home.state / "kv")
        is_interrupted = uvloop.run(_serve(home, options, inherited, resources))
    log.info("stopped")
    return is_interrupted
