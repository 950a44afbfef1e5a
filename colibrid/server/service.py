"""Handles each request and notification. Those about KV state go on to `StateService`."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from colibrid.cache.clients import AttachedClient
from colibrid.cache.ram import RamTier, StoredModel
from colibrid.common.errors import ColibriError, UnknownModelError
from colibrid.common.tasks import require_task
from colibrid.formats import partial_copies
from colibrid.formats.blocks import Blocks
from colibrid.formats.manifest import TOOL_TEMPLATE, Manifest
from colibrid.formats.stages import depth_of, select
from colibrid.formats.tables import shape_of
from colibrid.formats.towers.manifest import TowerManifest
from colibrid.ipc import protocol
from colibrid.server.atlases import Atlases
from colibrid.server.defaults import Defaults
from colibrid.server.histories import Histories
from colibrid.server.peers import Peer
from colibrid.server.registry import Registry
from colibrid.server.reports import Reports
from colibrid.server.state_service import StateService
from colibrid.server.towers import Towers
from colibrid.storage.checksum_store import CheckResult, damage_error
from colibrid.storage.index import Record

log = logging.getLogger(__name__)

OWNERS_ONLY = (
    protocol.Stop,
    protocol.Add,
    protocol.SetMirrors,
    protocol.SetChecksums,
    protocol.SetDefaults,
    protocol.Remove,
    protocol.Unload,
)


class Service:
    def __init__(
        self,
        registry: Registry,
        ram: RamTier,
        histories: Histories,
        atlases: Atlases,
        defaults: Defaults,
        state: StateService,
        shares_vram: bool,
    ) -> None:
        self._shares_vram = shares_vram  # with other users, who could then overwrite it
        self.stopping = asyncio.Event()
        self._registry = registry
        self._ram = ram
        self._histories = histories
        self._state = state
        self._atlases = atlases
        self._defaults = defaults
        self._reports = Reports(ram)
        self._towers = Towers(registry, ram)
        self._attached: list[Peer] = []
        # Clients that are still building their model. Its files' checksums are recorded once one succeeds.
        self._loading: dict[Peer, tuple[Manifest, CheckResult]] = {}
        self._preloading = asyncio.Lock()
        self._arriving: dict[str, bytes] = {}  # each model's uploaded checksums, until the last part comes
        self._accepting: set[str] = set()  # the identities whose checksums are being replaced

    async def handle(self, peer: Peer, request: protocol.Request) -> protocol.Response:
        if isinstance(request, OWNERS_ONLY) and not peer.is_owner:
            raise ColibriError("only the user who runs the daemon may add, change, remove, unload or stop")
        if isinstance(request, protocol.OpenKV) and peer in self._loading:  # the client has built the model
            await asyncio.to_thread(self._registry.checksums.record_files, *self._loading.pop(peer))
        if isinstance(request, protocol.StateRequest):
            return await self._state.handle(peer, request)
        self._drop_orphans()
        match request:
            case protocol.GetStatus():
                clients = [each.shown_to(peer) for each in self._attached]
                return self._reports.status(list(self._registry.records.values()), clients, self._state.usage(peer))
            case protocol.Add():
                return self._reports.describe(await self._registry.add(request))
            case protocol.SetMirrors():
                record = self._registry.set_mirrors(self._registry.find(request.model), request.mirrors)
                await self._ram.update((await self._stored(record))[0])
                return self._reports.describe(record)
            case protocol.SetChecksums():
                await self._take_checksums(self._registry.find(request.model), request)
            case protocol.SetDefaults():
                return protocol.StoredDefaults(await self._defaults.change(self._registry.find(request.model), request))
            case protocol.ReadDefaults():
                return protocol.StoredDefaults(self._defaults.read(self._registry.find(request.model).name))
            case protocol.ReadDocuments():
                record = self._registry.find(request.model)
                _, checked = await self._require_intact(record, (await self._stored(record))[0])
                return protocol.Documents(_documents(record, checked))
            case protocol.Inspect():
                stored, warning = await self._stored(self._registry.find(request.model), request.tower)
                checked = await self._check(stored)
                record = self._registry.find(request.model)  # it has been indexed again, if its files had changed
                return self._reports.details(record, stored, checked, warning)
            case protocol.FindTower():
                return await self._towers.describe(self._registry.find(request.model))
            case protocol.GetSnapshot():
                return await self._watch(peer, self._registry.find(request.model))
            case protocol.ReadAtlas():
                return self._atlases.read(peer, self._registry.find(request.model))
            case protocol.SaveTopic():
                await self._atlases.save(peer, self._registry.find(request.model), request)
            case protocol.Find():
                return self._reports.describe(self._registry.find(request.model))
            case protocol.Attach():
                return await self._attach(peer, self._registry.find(request.model), request)
            case protocol.GetUsage():
                client = _client_of(peer)
                client.model.store.collect()
                return protocol.Usage(client.bytes_read, client.model.store.problems)
            case protocol.ReadRows():
                client = _client_of(peer)
                data, bytes_read = await client.model.read_rows(request.table, request.rows)
                client.bytes_read += bytes_read
                return protocol.Rows(data)
            case protocol.LeaseVram():
                if not self._may_use_vram(peer):
                    raise ColibriError("only the user who runs the daemon may use its VRAM, unless it has --share-vram")
                return protocol.VramLease(await self._ram.vram.lease(_client_of(peer), request.card, request.slabs))
            case protocol.ReleaseVram():
                self._ram.vram.release(_client_of(peer), request.card, request.slabs)
            case protocol.ReadExpert():
                return await self._copy_expert(request)
            case protocol.Unload():
                await self._unload(self._registry.find(request.model))
            case protocol.Remove():
                record = self._registry.find(request.model)
                await self._unload(record)
                await self._towers.forget(record)
                await self._registry.remove(record)
                if not self._registry.names_of(record.identity):
                    await self._state.remove(record.identity)
            case protocol.Stop():
                self.stopping.set()
        return protocol.Done()

    def handle_notification(
        self, peer: Peer, notification: protocol.Notification, respond: Callable[[protocol.Response], object]
    ) -> None:
        client = _client_of(peer)
        if isinstance(notification, protocol.Prefilling):
            peer.prefill = notification.progress
            return
        if isinstance(notification, protocol.UseVram):
            self._ram.use_vram(client, notification.is_used and self._may_use_vram(peer))
            return
        model = client.model
        routed: protocol.RoutingReport | None = None
        _check_numbers(notification.experts or [], model.expert_count, peer.model_name)
        if isinstance(notification, protocol.Fetch):
            _check_numbers(notification.prefetch, model.expert_count, peer.model_name)
            routed = notification.routed
        elif isinstance(notification, protocol.RoutingReport):
            routed = notification
        if routed is not None:
            _check_numbers(routed.experts, model.expert_count, peer.model_name)
            if len(routed.experts) != len(routed.counts):
                raise ColibriError("a routing report needs one count for each expert")
            self._ram.learn(model, routed)
            self._reports.count(model, routed)
        if isinstance(notification, protocol.Fetch):
            self._ram.fetcher.fetch(client, notification, respond)
        elif isinstance(notification, protocol.Release):
            self._ram.fetcher.release(client, notification.experts)
        else:  # A forward pass has ended.
            model.free_stray_pages()

    def forget(self, peer: Peer) -> None:
        """Release all that a disconnected client had."""
        self._state.forget(peer)
        self._loading.pop(peer, None)
        if peer.client:
            self._attached.remove(peer)
            self._histories.save(peer.client.model)
            self._ram.vram.release_after_exit(peer.client, peer.pid)
            self._ram.detach(peer.client)
            peer.client = None
            self._drop_orphans()
            self._ram.audit()  # If this fails, the event loop logs it and carries on.

    async def preload(self) -> None:
        """Start loading the model that was last used, hottest experts first, before any client asks."""
        try:
            async with self._preloading:
                record = self._registry.find(None)
                stored, _ = await self._stored(record)
                if stored.history and not partial_copies.read_metadata(Path(stored.manifest.folder)):
                    stored, _ = await self._require_intact(record, stored)
                    self._ram.detach(await self._ram.attach(stored))
                    log.info("loading the hottest experts of %s", stored.manifest.folder)
        except UnknownModelError:
            pass
        except Exception as error:  # whatever it is, the daemon must start
            log.warning("the model that was last used is not preloaded: %s", error)

    async def _stored(self, record: Record, tower: bool = False) -> tuple[StoredModel, str | None]:
        """Also returns a warning, if a history in the model's folder had to be ignored."""
        if tower:
            return StoredModel(await self._towers.find(record), []), None
        manifest = await self._registry.manifest(record)
        names = self._registry.names_of(manifest.identity)
        loading = self._histories.thread.submit(self._histories.load, names, manifest)
        history, warning = await asyncio.wrap_future(loading)
        return StoredModel(manifest, self._registry.mirrors_of(manifest.identity), history), warning

    async def _check(self, stored: StoredModel) -> CheckResult:
        return await asyncio.to_thread(self._registry.checksums.check, stored.manifest)

    async def _require_intact(self, record: Record, stored: StoredModel) -> tuple[StoredModel, CheckResult]:
        """Raise if the model's documents or headers fail their checksums. Every load of weights calls this first."""
        checked = await self._check(stored)
        if checked.faults:
            raise damage_error(checked.faults, record.name)
        if stored.manifest.identity in self._accepting:
            raise ColibriError(f"the checksums of {record.name} are being replaced. Try again")
        return stored._replace(checksums=checked.checksums), checked

    async def _take_checksums(self, record: Record, request: protocol.SetChecksums) -> None:
        stored, _ = await self._stored(record, request.tower)
        if stored.manifest.identity != request.identity:
            raise ColibriError(f"the files in {record.path} changed while they were read. Try again")
        needed = (await asyncio.to_thread(Blocks, stored.manifest)).checksum_bytes
        earlier = self._arriving.pop(record.name, b"") if request.start else b""
        values = earlier + request.data
        if len(earlier) != request.start or len(values) > needed:
            raise ColibriError(f"this is not the next part of the checksums of {record.name}")
        if len(values) < needed:
            self._arriving[record.name] = values
            return
        if stored.manifest.checksums not in (b"", values):
            raise ColibriError(f"{record.name} has the checksums that `pull` gave it")
        checked = await self._check(stored)
        if checked.checksums and not checked.faults and not checked.checksums.contradicts(values):
            await asyncio.to_thread(self._registry.checksums.record_files, stored.manifest, checked)
            await asyncio.to_thread(checked.checksums.record, 0, np.frombuffer(values, "<u8"))
        elif request.accept:
            await self._accept(self._registry.find(record.name), stored, values)
        else:
            raise ColibriError(f"the files in {record.path} changed while they were read. Try again")

    async def _accept(self, record: Record, stored: StoredModel, values: bytes) -> None:
        """Replace the checksums. State from the old weights is deleted first, so a crash can't leave it in use."""
        self._accepting.add(stored.manifest.identity)
        try:
            await self._unload(record)
            await self._state.remove(record.identity)
            await asyncio.to_thread(self._registry.checksums.accept, stored.manifest, values)
        finally:
            self._accepting.discard(stored.manifest.identity)

    async def _watch(self, peer: Peer, record: Record) -> protocol.Snapshot:
        models = self._ram.models_of(record.identity)
        stored = StoredModel(models[0].whole, []) if models else (await self._stored(record))[0]
        return self._reports.snapshot(stored.manifest, stored.history, self._atlases.read(peer, record).saved_at)

    def _drop_orphans(self) -> None:
        """Unload the models that no name refers to any more, because their files were replaced."""
        self._ram.drop_idle_except({record.identity for record in self._registry.records.values()})

    async def _attach(self, peer: Peer, record: Record, request: protocol.Attach) -> protocol.Attached:
        if peer.client:
            raise ColibriError(f"this connection is already attached to {peer.model_name}")
        layers = range(*request.layers) if request.layers and not request.tower else None
        stored, warning = await self._stored(record, request.tower)
        if warning:
            log.warning("%s", warning)
        self._drop_orphans()
        stored, checked = await self._require_intact(record, stored)
        partial_copies.require_layers(Path(stored.manifest.folder), layers)
        stage = None if layers is None else _stage_of(record, stored, layers)
        documents = _documents(record, checked)
        defaults = self._defaults.read(record.name)
        self._registry.note_documents(record.name, documents)
        if layers is None or layers.start == depth_of(stored.manifest):  # Any other stage works for another machine.
            self._registry.note_use(record.name)
        client = await self._join(stored._replace(layers=layers))
        try:
            socket.send_fds(peer.control, [b"a"], [client.model.arena.read_only_descriptor])
        except OSError as error:
            self._ram.detach(client)
            raise ColibriError("the client left while its model was loading") from error
        peer.client = client
        peer.model_name = record.name
        self._attached.append(peer)
        self._loading[peer] = (stored.manifest, checked)
        log.info("process %d attached to %s", peer.pid, record.name)
        dense = client.model.placed_dense()
        experts = client.model.placed_experts()
        warnings = self._reports.describe(self._registry.records.get(record.name, record)).warnings
        cards = self._ram.vram.cards_for(client.model) if self._may_use_vram(peer) else []
        self._ram.use_vram(client, bool(cards))
        tables = {name: (parts[0].encoding, shape_of(parts)) for name, parts in client.model.manifest.tables.items()}
        manifest = stored.manifest
        tower = protocol.FoundTower(manifest.config, manifest.identity) if isinstance(manifest, TowerManifest) else None
        return protocol.Attached(
            record.name, documents, dense, experts, warnings, cards, tables, defaults, stage, tower
        )

    def _may_use_vram(self, peer: Peer) -> bool:
        return peer.is_owner or self._shares_vram

    async def _join(self, stored: StoredModel) -> AttachedClient:
        if self._preloading.locked():
            with suppress(ColibriError):
                return await self._ram.attach(stored)
            # A model that is being preloaded counts as in use, and may have left no room. Wait for it, and try again.
            async with self._preloading:
                pass
        return await self._ram.attach(stored)

    async def _unload(self, record: Record) -> None:
        pids = [
            str(peer.pid)
            for peer in self._attached
            if peer.model_name in self._registry.names_at(record.path)
            or _client_of(peer).model.whole.identity == record.identity
        ]
        if pids or not await self._ram.unload(record.identity):
            user = f"process {', '.join(pids)}" if pids else "a client that has just started"
            raise ColibriError(f"{record.name} is in use by {user}. Close that first")
        await self._state.unload(record.identity)

    async def _copy_expert(self, request: protocol.ReadExpert) -> protocol.ExpertCopy:
        record = self._registry.find(request.model)
        stored, _ = await self._require_intact(record, (await self._stored(record))[0])
        manifest = stored.manifest
        partial_copies.require_layers(Path(manifest.folder))
        if not manifest.experts:
            raise ColibriError(f"{request.model} is a dense model: it has no experts")
        for number, expert in enumerate(manifest.experts):
            if (expert.layer, expert.index) == (request.layer, request.expert):
                return await self._ram.copy_expert(stored, number)
        first = manifest.experts[0]
        last = manifest.experts[-1]
        raise ColibriError(
            f"{request.model} has no expert {request.expert} in layer {request.layer}: "
            f"it has experts 0 to {last.index} in layers {first.layer} to {last.layer}"
        )


def _check_numbers(experts: list[int], count: int, model: str) -> None:
    if len(experts) > count:
        raise ColibriError(f"a request lists {len(experts)} experts: {model} has {count}")
    highest = max(experts, default=0)
    if highest >= count:
        raise ColibriError(f"there is no expert {highest}: {model} has {count}")


def _stage_of(record: Record, stored: StoredModel, layers: range) -> protocol.Stage:
    whole = stored.manifest
    require_task(record.name, record.task, "generation")
    if not (stored.checksums and stored.checksums.is_complete):
        raise ColibriError(f"a stage needs all the checksums of {record.name}. Run `colibrid verify {record.name}`")
    others = [*whole.dense.keys() - select(whole, layers).dense.keys()]
    down = whole.experts[0].matrices["down"] if whole.experts else whole.dense.get(protocol.FIRST_MLP)
    encoding = down.encoding if down else whole.main_encoding
    return protocol.Stage((layers.start, layers.stop), others, encoding, whole.state.recurrent_bytes > 0)


def _documents(record: Record, checked: CheckResult) -> dict[str, str]:
    """The model's own, with the chat template that was set in place of its own."""
    documents = dict(checked.documents)
    if record.chat_template:
        documents["chat_template.jinja"] = record.chat_template
        documents.pop(TOOL_TEMPLATE, None)
    return documents


def _client_of(peer: Peer) -> AttachedClient:
    if peer.client is None:
        raise ColibriError("this connection is not attached to a model")
    return peer.client
