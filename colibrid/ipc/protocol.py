"""Every message between a client and the daemon, as MessagePack.

A client first opens the daemon's control socket, a plain Unix socket, and receives a `Welcome` there. It then speaks
ZeroMQ on the socket beside it, with the welcome's token as its routing id. After that the control socket carries only
file descriptors, and its end-of-file tells each side that the other is gone.

A request gets one response, which its docstring names after "->", or a `Failure`. A notification gets none of its own.
Experts are numbered across a model in the order of `Attached.experts`.
"""

import itertools
import re
from collections.abc import Container
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from colibrid.common.errors import ColibriError
from colibrid.common.model_defaults import ModelDefaults
from colibrid.common.tasks import Task

VERSION = 11
REQUESTS_SUFFIX = ".zmq"
MAX_REQUEST_BYTES = 1 << 20
MAX_TOKENS_PER_REPORT = 1 << 20
MAX_MIRRORS = 16
MAX_TABLE_ROWS = 1024  # in one request, so that other clients' misses get their turn on the drive
KV_BLOCK_TOKENS = 32
STATE_SLOTS = 2  # The least that a recurrent sequence needs: a pass reads its state from one, and writes to another.
KV_ENCODING = "kv-v1"  # Names a KV block's layout. A new layout needs a new name, or old blocks would be misread.
SHORT_ID_DIGITS = 12  # A cached prompt's id may be shortened to this many digits.
# Qwen allows four times as many. But a tower's time grows with their square, and this is 2,048 pixels a side.
DEFAULT_MAX_IMAGE_TOKENS = 4096
MAX_TOPICS = 48
MAX_TOPIC_NAME = 60
MAX_TOPIC_TOKENS = 16384
MAX_CONVERSATION_BYTES = 120 << 20  # so that its file is within the limit for any document
MAX_CONVERSATION_NAME = 60

# The version table, in shared memory, has a 64-bit word for each expert. It is 0 while the expert is not cached.
# Otherwise its high half is a version, which rises at each load, and its low half is the first page of the slot.
PAGE_BYTES = 4096
VERSION_SHIFT = 32

# Some encodings keep their scales in a separate tensor, and NVFP4 has one more scale for the whole matrix, which may
# be stored as a fraction. Their names are the matrix's with these suffixes.
SCALES = ".scales"
TENSOR_SCALE = ".tensor_scale"
DENOMINATOR = ".tensor_scale_denominator"
SCALE_SUFFIXES = (SCALES, TENSOR_SCALE, DENOMINATOR)
INTEGERS = ("i32", "i64")  # The encodings of dense tensors that hold whole numbers, and no weights.

ON_DISK, IN_RAM, PINNED, IN_VRAM = range(4)

Count = Annotated[int, Meta(ge=0, le=1 << 40)]
Name = Annotated[str, Meta(max_length=4096)]
Dimension = Annotated[int, Meta(ge=1, le=1 << 16)]
AboveZero = Annotated[float, Meta(gt=0)]
TowerKind = Literal["qwen3_5", "gemma4"]
FIRST_MLP = "model.layers.0.mlp.down_proj.weight"
GATE_UP = "gate_up"  # An expert may have this one matrix, whose rows are its gate's and its up's in turn.


def matrix_names(expert: Container[str]) -> tuple[str, str, str]:
    """Of the matrices that hold an expert's gate, its up and its down."""
    return (GATE_UP, GATE_UP, "down") if GATE_UP in expert else ("gate", "up", "down")


class Welcome(Struct):
    """The daemon's handshake, sent on the control socket."""

    version: int
    pid: int = 0
    token: bytes = b""
    refusal: str = ""  # why the daemon won't take this client, if it won't


class Message(Struct, tag=True):
    pass


# Requests that get one response, or a Failure.


class GetStatus(Message):
    """-> Status"""


class Stop(Message):
    """-> Done"""


class Add(Message):
    """-> ModelInfo. Register a model. Without `name`, it keeps the name that it has, or gets an unused one."""

    path: Name
    name: Name | None = None
    chat_template: str | None = None  # None keeps the one it has; "" goes back to the folder's
    pulled_from: Name | None = None  # set by `pull`, whose files `Remove` may delete
    indexer: Name | None = None  # the file that `add --indexer` wrote. None keeps the one it has
    must_be_intact: bool = False  # If false, a model that fails its checksums is still registered, for `verify`.


class SetMirrors(Message):
    """-> ModelInfo. Other folders to read the model from."""

    model: Name
    mirrors: Annotated[list[Name], Meta(max_length=MAX_MIRRORS)]


class SetChecksums(Message):
    """-> Done. Upload all of a model's block checksums, in parts. They apply after the last part."""

    model: Name
    identity: Name  # of the files that were read
    start: Count
    data: bytes
    accept: bool = False  # the files have been changed on purpose, so these replace the recorded ones
    tower: bool = False  # as for `Attach`


class SetDefaults(Message):
    """-> StoredDefaults. The keys that neither field names keep their values."""

    model: Name
    changes: ModelDefaults
    cleared: list[Name] = []


class ReadDefaults(Message):
    """-> StoredDefaults"""

    model: Name


class ReadDocuments(Message):
    """-> Documents, as `Attach` gives them. It loads no weights."""

    model: Name


class Inspect(Message):
    """-> Details"""

    model: Name
    tower: bool = False  # as for `Attach`


class FindTower(Message):
    """-> FoundTower. It loads no weights."""

    model: Name


class GetSnapshot(Message):
    """-> Snapshot"""

    model: Name


class Topic(Struct):
    """The routing counts of one topic's sample texts. An atlas lists these, to show what each expert is for."""

    name: Annotated[str, Meta(min_length=1, max_length=MAX_TOPIC_NAME)]
    tokens: Annotated[int, Meta(ge=1, le=MAX_TOPIC_TOKENS)]
    counts: bytes  # for each expert, the tokens that chose it, as a little-endian uint16


class SaveTopic(Message):
    """-> Done. Upload one topic. After the last, they replace this user's atlas of the model."""

    model: Name
    topic: Topic
    number: Annotated[int, Meta(ge=0, lt=MAX_TOPICS)]
    is_last: bool


class ReadAtlas(Message):
    """-> Atlas. The caller's own atlas, or else that of the user who runs the daemon."""

    model: Name


class Find(Message):
    """-> ModelInfo. Look a model up by its name or by the source of its pull. None means the one last used."""

    model: Name | None


class Remove(Message):
    """-> Done"""

    model: Name


class Unload(Message):
    """-> Done"""

    model: Name


class Attach(Message):
    """-> Attached. Load a model for this client. Its dense weights stay in RAM until the connection ends.

    The descriptor of the model's shared memory, its arena, comes first on the control socket.
    """

    model: Name
    layers: tuple[Count, Count] | None = None  # For a pipeline stage: its first layer, and the one after its last.
    tower: bool = False  # The model's vision tower, in place of the model.


class GetUsage(Message):
    """-> Usage"""


class ReadRows(Message):
    """-> Rows. From one of the attached model's tables, which stay on disk."""

    table: Name
    rows: Annotated[list[Count], Meta(max_length=MAX_TABLE_ROWS)]


class LeaseVram(Message):
    """-> VramLease. Borrow neighbouring slabs of a card, for KV state and scratch. Experts make way for them."""

    card: Count
    slabs: Annotated[int, Meta(ge=1, le=1 << 40)]


class ReleaseVram(Message):
    """-> Done. Give back leased slabs, which the GPU has finished with."""

    card: Count
    slabs: list[Count]


class ReadExpert(Message):
    """-> ExpertCopy"""

    model: Name
    layer: int
    expert: int


# Requests about KV state. A client numbers its own sequences, and tokens are little-endian 32-bit numbers.


class Windows(Struct, frozen=True):
    """The layers of a model that attend only to a sliding window."""

    ranges: Annotated[tuple[tuple[Count, Count], ...], Meta(max_length=1024)] = ()  # their whole pages in a block
    blocks: Count = 0  # how many before a token's own the longest window reaches into

    @property
    def whole_blocks(self) -> int:
        """The most that a sequence needs whole: its window, one kept for the next prompt, and a block after each."""
        return 2 * (self.blocks + 1)

    def freed_bytes(self, block_bytes: int) -> int:
        """A trimmed block counts as a page and a sixteenth at least, which bounds a budget's slots and bookkeeping."""
        least = max(block_bytes // 16, PAGE_BYTES)
        return max(0, min(sum(stop - start for start, stop in self.ranges), block_bytes - least))

    def other_ranges(self, block_bytes: int) -> list[tuple[int, int]]:
        edges = [0, *itertools.chain(*self.ranges), block_bytes]
        return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]


class OpenKV(Message):
    """-> KVLimit. Start using the KV cache of the attached model.

    The descriptor of the shared memory for this user's KV blocks comes first on the control socket. With
    `state_bytes`, that of the shared memory for recurrent state follows it.
    """

    fingerprint: Name  # of everything but the weights and the tokens that a block's bytes depend on
    block_bytes: Annotated[int, Meta(ge=1, le=1 << 30)]
    lookahead: Annotated[int, Meta(ge=0, le=1)]  # how many tokens past its end a block depends on: 1 with MTP
    state_bytes: Annotated[int, Meta(ge=0, le=1 << 30)] = 0  # of a slot for recurrent state, or of a snapshot
    windows: Windows = Windows()

    def __post_init__(self) -> None:
        edges = [*itertools.chain(*self.windows.ranges)]
        if any(edge % PAGE_BYTES or edge > self.block_bytes for edge in edges) or edges != sorted(set(edges)):
            raise ValueError("windows must be whole pages of a block, in order and apart")


class MatchKV(Message):
    """-> Slots. Prefix cache lookup: append to a sequence the cached blocks that match its next tokens.

    The last token is never matched, since the client has to compute it to get logits.
    """

    sequence: Count
    tokens: bytes
    salt: Annotated[bytes, Meta(max_length=64)] = b""  # sequences share blocks only if they have the same one


class GrowKV(Message):
    """-> Slots. Allocate blocks at a sequence's tail, the private part that the client writes."""

    sequence: Count
    blocks: Count
    passed: Count = 0  # how many of its first blocks its sliding windows will not read again
    kept: tuple[Count, Count] = (0, 0)  # a range of those that should stay whole all the same


class RestoreWindow(Message):
    """-> Restored. After `MatchKV`, make the last blocks whole. If need be, the sequence goes back."""

    sequence: Count


class CommitKV(Message):
    """-> Slots. The tail's first blocks are full with these tokens, and enter the prefix cache.

    If the cache has a block already, the response gives that block's slot instead.
    """

    sequence: Count
    tokens: bytes


class AllocateState(Message):
    """-> Slots. Private slots for a sequence's recurrent state. They hold zeros: the state before any token."""

    sequence: Count
    slots: Count
    are_spare: bool = False  # They only buy speed, so they must leave room for others.


class FreeState(Message):
    """-> Done"""

    sequence: Count
    slots: list[Count]


class TakeSnapshot(Message):
    """-> Done. A slot of recurrent state enters the prefix cache, and is no longer the sequence's.

    It holds the state after the sequence's first `blocks` and up to a block of `tokens`, which the lookahead follows.
    """

    sequence: Count
    slot: Count
    blocks: Count
    tokens: bytes


class RestoreSnapshot(Message):
    """-> Restored. After `MatchKV`, copy the latest snapshot that matches into one of the sequence's slots.

    `tokens` follow the matched blocks. The sequence keeps only the blocks before the one that the snapshot lies in.
    """

    sequence: Count
    slot: Count
    tokens: bytes


class CloseKV(Message):
    """-> Done"""

    sequence: Count


class ListKV(Message):
    """-> KVListing"""


class ReadKV(Message):
    """-> KVCopy"""

    prefix: Name
    block: int


class DeleteKV(Message):
    """-> Deleted. Delete one prefix, or one model's prefixes, or with neither field all of this user's."""

    prefix: Name | None = None
    model: Name | None = None


class Turn(Struct, omit_defaults=True):
    role: str
    content: str
    reasoning: str = ""  # Some templates put it into later prompts.
    images: list[bytes] = []  # whole files, which come before the text


class Conversation(Struct):
    """A named conversation. It is stored as it is, so its fields are part of a format."""

    name: str
    model: str
    started_at: datetime  # The chat template always gets this as the current time, so the prompt stays the same.
    messages: list[Turn] = []
    token_ids: list[Annotated[int, Meta(ge=0, lt=1 << 32)]] = []  # of the last prompt and its answer
    think: bool | None = None
    saved_at: Annotated[float, Meta(ge=0, le=1e11)] = 0


class ReadConversation(Message):
    """-> Found"""

    name: Name


class SaveConversation(Message):
    """-> Done, or Saved after the last part, once it is on the drive. The parts make up a Conversation in JSON."""

    start: Count
    data: bytes
    is_last: bool
    replaces: float = 0  # the `saved_at` of the version that this one was made from, whose messages it may change


class ListNames(Message):
    """-> Names"""


class DeleteConversation(Message):
    """-> Done"""

    name: Name


# Notifications from an attached client. They get no response of their own.


class RoutingReport(Message):
    """Routing counts: of `tokens` tokens, `counts[i]` were routed to `experts[i]`.

    A report covers every layer from that of its lowest expert to that of its highest.
    """

    tokens: Annotated[int, Meta(ge=1, le=MAX_TOKENS_PER_REPORT)]
    experts: list[Count]
    counts: list[Count]
    hits: Count
    misses: Count
    is_profiling: bool = False  # Set for profiling runs. Their texts are not real use, so they don't change the heat.


class Fetch(Message):
    """Load these experts and lease them, as many at a time as there is room for. This replaces the last Fetch.

    The version table shows each as it lands, and the arena's signals wake the client. A response comes only if a read
    fails, or the client keeps its leases for too long: `LeaseExpired`. Each further `attempt` gets longer leases.
    """

    experts: list[Count]
    attempt: Count = 0
    prefetch: list[Count] = []  # the next layer's experts to read when the drives are idle, likeliest first
    routed: RoutingReport | None = None  # applied first, so that evictions take it into account


class Release(Message):
    """End the leases on these experts. None ends them all, and cancels the prefetches too."""

    experts: list[Count] | None = None


class UseVram(Message):
    """Whether the client computes on the GPUs. While it doesn't, it needs every expert in RAM."""

    is_used: bool


class Progress(Struct):
    done_tokens: Count
    total_tokens: Count


class Prefilling(Message):
    """The client's progress with prefill, or None when it has no prompt to compute."""

    progress: Progress | None


# Responses.


class Done(Message):
    pass


class LeaseExpired(Message):
    """The daemon has taken back the client's leases. The client must send its Fetch again."""


class Failure(Message):
    message: str
    unknown_model: bool = False


class Usage(Message):
    bytes_read: int  # from disk, for this connection
    problems: list[str] = []  # why copies of the model are dropped, if any are


class Rows(Message):
    data: bytes  # as they are stored, end to end


class VramLease(Message):
    first_slab: int | None  # None if there is no room


class ExpertCounts(Struct):
    """An expert is counted only in the fastest tier that has it."""

    total: int
    vram: int = 0
    ram: int = 0
    pinned: int = 0


class ModelInfo(Message):
    name: str
    path: str
    family: str
    quant: str
    size_bytes: int
    pulled_from: str | None
    experts: ExpertCounts
    mirrors: list[str]
    ram_bytes: int = 0
    gpu_layers: int = 0  # both are 0 unless it is loaded and the daemon has VRAM
    cpu_layers: int = 0
    hits: int = 0
    misses: int = 0
    same_as: str | None = None  # an earlier name for the same weights, whose cache and figures these are too
    warnings: list[str] = []  # about its files
    task: Task = "generation"
    context: int | None = None  # the most tokens that its files allow, if they say


class Fault(Struct, frozen=True):
    """A file that is missing or damaged."""

    path: str
    detail: str


class Details(Message):
    info: ModelInfo
    identity: str
    heat: list[float]  # for each expert, the share of tokens that choose it
    heat_tokens: float
    in_vram: list[int]
    in_ram: list[int]  # and not in VRAM
    pinned: list[int]
    checksums: bytes  # a uint64 for each block, which is 0 until it has been read. Empty if they are lost
    warning: str | None
    faults: list[Fault]  # of its documents, its headers, and the record of their checksums
    indexer: str


class TowerConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The same for a checkpoint and for a GGUF. `pull` stores it as it is, so its fields are part of a format."""

    kind: TowerKind
    layers: Dimension
    dim: Dimension
    hidden_dim: Dimension
    heads: Dimension
    output_dim: Dimension  # the text model's width
    rope_theta: Annotated[float, Meta(gt=1)]
    patch: Annotated[int, Meta(ge=1, le=64)]  # pixels along a side
    merge: Annotated[int, Meta(ge=1, le=8)]  # patches along a token's side
    kv_heads: Dimension | None = None  # By default these two follow from `heads`.
    head_dim: Dimension | None = None
    eps: AboveZero = 1e-6
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    deviation: tuple[AboveZero, AboveZero, AboveZero] = (0.5, 0.5, 0.5)
    min_pixels: Annotated[int, Meta(ge=1, le=1 << 40)] = 1 << 16  # Qwen keeps an image's size, between these.
    max_pixels: Annotated[int, Meta(ge=1, le=1 << 40)] = 1 << 24
    tokens: Dimension = 280  # Gemma scales every image to nearly so many.
    is_bidirectional: bool = False  # whether an image's tokens see each other, in the text model's sliding windows
    has_channels_first: bool = True  # in the columns of the patches' matrix


class FoundTower(Message):
    config: TowerConfig | None
    identity: str = ""
    absence: str = ""  # why there is none that can be used, and what would help


class Snapshot(Message):
    """A snapshot of the expert cache, cheap enough to ask for several times a second.

    Each array has one little-endian number for each expert.
    """

    layers: list[int]  # those with experts
    places: bytes  # uint8: ON_DISK, IN_RAM, PINNED or IN_VRAM
    heat: bytes  # uint16: the share of tokens that choose it, of 65,535
    routing_counts: bytes  # uint32: routing counts since the daemon started
    atlas_saved_at: float  # 0 if there is none


class Atlas(Message):
    topics: list[Topic] = []
    saved_at: float = 0


class Tier(Struct):
    budget_bytes: int = 0
    used_bytes: int = 0


class Vram(Tier):
    dense_bytes: int = 0  # these two are part of `used_bytes`, and experts have the rest
    state_bytes: int = 0  # leased to clients
    gpus: list[str] = []
    problem: str | None = None  # why the tier is dropped, or `auto` chose none


class Drive(Struct):
    """A folder that a loaded model is read from."""

    path: str
    bytes_read: int = 0
    healthy: bool = True
    problem: str | None = None
    bytes_per_second: int = 0  # while it was last busy
    direct: bool = True


class ClientInfo(Struct):
    pid: int
    model: str
    prefill: Progress | None = None  # shown only to its own user and the daemon's
    uses_vram: bool = False


class KVUsage(Struct):
    """The bytes used are the caller's own. The budget is shared by all users."""

    ram_bytes: int
    disk_bytes: int
    disk_budget_bytes: int
    problem: str | None


class KVLimit(Message):
    """The most KV state that a client could hold if nothing else were running."""

    max_bytes: int
    budget_bytes: int
    share: float  # the fraction of any extra budget that this client could use


class Slots(Message):
    """Where KV blocks lie in the shared memory that `OpenKV` gave."""

    slots: list[int]
    warning: str | None = None


class Restored(Message):
    tokens: int  # that the sequence can go on from
    warning: str | None = None


class Prefix(Struct):
    id: str
    model: str | None  # None if its files have been replaced
    tokens: int
    blocks: int
    size_bytes: int  # including the blocks that it shares with other prefixes
    on_disk: bool
    used_at: float
    snapshots: list[int] = []  # for a recurrent model, the lengths at which it can be reused


class ConversationInfo(Struct):
    name: str
    model: str
    message_count: int
    tokens: int
    saved_at: float


class KVListing(Message):
    usage: KVUsage
    prefixes: list[Prefix]
    conversations: list[ConversationInfo]


class KVCopy(Message):
    token_ids: list[int]
    data: bytes


class Deleted(Message):
    nbytes: int


class Found(Message):
    conversation: Conversation | None


class Saved(Message):
    name: str


class Names(Message):
    models: list[str]
    conversations: list[str]  # the caller's own


class Documents(Message):
    documents: dict[str, str]


class StoredDefaults(Message):
    defaults: ModelDefaults


class Status(Message):
    pid: int
    ram: Tier
    vram: Vram
    models: list[ModelInfo]
    drives: list[Drive]
    clients: list[ClientInfo]
    kv: KVUsage


class Placed(Struct, array_like=True, gc=False):
    """A tensor, and where it lies in shared memory."""

    encoding: str
    shape: tuple[int, ...]
    offset: int  # in the arena for a dense tensor; in its slot for an expert's matrix
    nbytes: int


class PlacedExpert(Struct, array_like=True):
    layer: int
    index: int
    matrices: dict[str, Placed]


class Card(Struct):
    """The daemon's allocation on one GPU. An expert lies on the card that has its layer's dense weights."""

    number: int
    uuid: bytes
    handle: bytes  # of CUDA IPC
    nbytes: int
    slab_bytes: int
    dense: dict[str, int]  # the offset of each of this model's dense tensors that lies there


class Stage(Struct):
    """What a pipeline stage must know of the whole model."""

    layers: tuple[int, int]
    other_tensors: list[str]  # the dense ones that other stages have
    first_down_encoding: str  # of the first expert, or of a dense model's first MLP
    is_recurrent: bool


class Attached(Message):
    """The arena starts with RAM's version table and then VRAM's: one 64-bit word for each expert in each."""

    name: str
    documents: dict[str, str]  # config, tokenizer and template, by file name
    dense: dict[str, Placed]
    experts: list[PlacedExpert]
    warnings: list[str] = []
    cards: list[Card] = []  # those with a part of this model, if this client may use them
    tables: dict[str, tuple[str, tuple[int, int]]] = {}  # each one's encoding and shape
    defaults: ModelDefaults = ModelDefaults()
    stage: Stage | None = None
    tower: FoundTower | None = None  # if that was asked for


class MatrixCopy(Struct):
    encoding: str
    shape: tuple[int, ...]
    data: bytes


class ExpertCopy(Message):
    matrices: dict[str, MatrixCopy]


StateRequest = (
    OpenKV
    | MatchKV
    | GrowKV
    | RestoreWindow
    | CommitKV
    | AllocateState
    | FreeState
    | TakeSnapshot
    | RestoreSnapshot
    | CloseKV
    | ListKV
    | ReadKV
    | DeleteKV
    | ReadConversation
    | SaveConversation
    | ListNames
    | DeleteConversation
)
Request = (
    StateRequest
    | GetStatus
    | Stop
    | Add
    | SetMirrors
    | SetChecksums
    | SetDefaults
    | ReadDefaults
    | ReadDocuments
    | Inspect
    | FindTower
    | GetSnapshot
    | SaveTopic
    | ReadAtlas
    | Find
    | Remove
    | Unload
    | Attach
    | GetUsage
    | ReadRows
    | LeaseVram
    | ReleaseVram
    | ReadExpert
)
Notification = Fetch | Release | RoutingReport | Prefilling | UseVram
StateResponse = KVLimit | Slots | Restored | KVListing | KVCopy | Deleted | Found | Saved | Names
ModelResponse = ModelInfo | Details | Snapshot | Atlas | Attached | ExpertCopy | Rows | StoredDefaults | Documents
Response = StateResponse | ModelResponse | FoundTower | Done | LeaseExpired | Failure | Usage | Status | VramLease


class RequestEnvelope(Struct, array_like=True):
    id: Count
    body: Request | Notification


class ResponseEnvelope(Struct, array_like=True):
    id: int  # the request's, or 0 if it couldn't be read
    body: Response


def check_request_size(nbytes: int) -> None:
    if nbytes > MAX_REQUEST_BYTES:
        raise ColibriError(f"the request has {nbytes} bytes; the limit is {MAX_REQUEST_BYTES}")


def check_conversation_name(name: str) -> str:
    if not re.fullmatch(rf"\w[\w .:-]{{0,{MAX_CONVERSATION_NAME - 1}}}", name):
        raise ColibriError(
            f"{name!r:.100} can't be a conversation's name. Use up to {MAX_CONVERSATION_NAME} letters, digits, spaces "
            "and _ . : -"
        )
    return name


def plain(value: Any) -> Any:
    """A response as dictionaries and lists, without the tags that only the wire needs."""
    if isinstance(value, Struct):
        return {name: plain(getattr(value, name)) for name in value.__struct_fields__}
    return [plain(item) for item in value] if isinstance(value, list) else value
