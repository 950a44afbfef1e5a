"""Every message between a client and the daemon, as MessagePack.

A client first opens the daemon's plain Unix socket, and receives a `Welcome` there. It then speaks ZeroMQ on the socket
beside it, with the welcome's token as its routing id. The plain socket carries only descriptors after that, and
its end-of-file tells each side that the other is gone.

Experts are numbered across a model in the order of `Attached.experts`.
"""

import re
from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Struct

from colibrid.common.errors import ColibriError

VERSION = 2
REQUESTS_SUFFIX = ".zmq"
MAX_REQUEST_BYTES = 1 << 20
MAX_TOKENS_PER_REPORT = 1 << 20
MAX_MIRRORS = 16
KV_BLOCK_TOKENS = 32
KV_ENCODING = "kv-v1"  # of a block's state. Another layout needs another name, or old blocks would be misread
SHORT_ID_DIGITS = 12  # of a cached prompt's id, which stand for the whole
MAX_TOPICS, MAX_TOPIC_NAME, MAX_TOPIC_TOKENS = 48, 60, 16384
MAX_CONVERSATION_BYTES, MAX_CONVERSATION_NAME = 64 << 20, 60

# An expert's word in the version table is 0, or a version above the number of its slot's first page.
PAGE_BYTES = 4096
VERSION_SHIFT = 32

# Where an encoding keeps its scales apart, they are a float32 tensor with the matrix's name and this.
SCALES = ".scales"

ON_DISK, IN_RAM, PINNED, IN_VRAM = range(4)

Count = Annotated[int, Meta(ge=0, le=1 << 40)]
Name = Annotated[str, Meta(max_length=4096)]


class Welcome(Struct):
    version: int
    pid: int = 0
    token: bytes = b""
    refusal: str = ""


class Message(Struct, tag=True):
    pass


# Requests that get one reply, or a Failure.


class GetStatus(Message):
    """-> Status"""


class Stop(Message):
    """-> Done"""


class Add(Message):
    """-> ModelInfo. Without a name, the model keeps the one it has, or gets a free one."""

    path: Name
    name: Name | None = None
    chat_template: str | None = None  # None keeps the one it has; "" goes back to the folder's
    pulled_from: Name | None = None  # set by `pull`, whose files `Remove` may delete
    indexer: Name | None = None  # the file that `add --indexer` wrote. None keeps the one it has
    must_be_sound: bool = False  # else a model that fails its checksums is registered, so that `verify` can reach it


class SetMirrors(Message):
    """-> ModelInfo. Other folders to read the model from."""

    model: Name
    mirrors: Annotated[list[Name], Meta(max_length=MAX_MIRRORS)]


class SetChecksums(Message):
    """-> Done. Of all the blocks. They come in order, in as many parts as it takes, and count once all have."""

    model: Name
    identity: Name  # of the files that were read
    start: Count
    data: bytes
    accept: bool = False  # the files have been changed on purpose, so these replace the recorded ones


class Inspect(Message):
    """-> Details"""

    model: Name


class Watch(Message):
    """-> Glance"""

    model: Name


class Topic(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=MAX_TOPIC_NAME)]
    tokens: Annotated[int, Meta(ge=1, le=MAX_TOPIC_TOKENS)]
    counts: bytes  # for each expert, the tokens that chose it, as a little-endian uint16


class SaveTopic(Message):
    """-> Done. The topics come in order, and replace this user's atlas of the model once all have."""

    model: Name
    topic: Topic
    number: Annotated[int, Meta(ge=0, lt=MAX_TOPICS)]
    is_last: bool


class ReadAtlas(Message):
    """-> Atlas. This user's, or else that of the daemon's user."""

    model: Name


class Find(Message):
    """-> ModelInfo. By name or by where it was pulled from; without either, the one last used."""

    model: Name | None


class Remove(Message):
    """-> Done"""

    model: Name


class Unload(Message):
    """-> Done"""

    model: Name


class Attach(Message):
    """-> Attached, after the arena's descriptor. The model's dense weights stay until the connection ends."""

    model: Name


class GetUsage(Message):
    """-> Usage"""


class ReadExpert(Message):
    """-> ExpertCopy"""

    model: Name
    layer: int
    expert: int


# Requests about state. A client numbers its own sequences, and tokens are little-endian 32-bit numbers.


class OpenKV(Message):
    """-> KVLimit, after the descriptor of the memory that this user's blocks of the attached model lie in."""

    fingerprint: Name  # of all that decides a block's bytes, beside the weights and the tokens
    block_bytes: Annotated[int, Meta(ge=1, le=1 << 30)]
    lookahead: Annotated[int, Meta(ge=0, le=1)]  # tokens after a block that it depends on too


class MatchKV(Message):
    """-> Slots. Add to a sequence the blocks that are known for these, its next tokens, short of the last token."""

    sequence: Count
    tokens: bytes
    salt: Annotated[bytes, Meta(max_length=64)] = b""  # sequences share blocks only if they have the same one


class GrowKV(Message):
    """-> Slots. Add blocks to a sequence's tail, for the client to write."""

    sequence: Count
    blocks: Count


class CommitKV(Message):
    """-> Slots. The first blocks of the tail hold these tokens, and won't be written again. They may move."""

    sequence: Count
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
    """-> Deleted. One prefix, or else one model's, or else all."""

    prefix: Name | None = None
    model: Name | None = None


class Turn(Struct):
    role: str
    content: str


class Conversation(Struct):
    """Stored as it is, so its fields are part of a format."""

    name: str
    model: str
    started_at: datetime  # what its chat template is told is now, for ever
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


class DeleteConversation(Message):
    """-> Done"""

    name: Name


# Requests of an attached client that get no reply of their own.


class Routed(Message):
    """Of `tokens` tokens, `counts[i]` chose `experts[i]`. It covers the layers from the first of those to the last."""

    tokens: Annotated[int, Meta(ge=1, le=MAX_TOKENS_PER_REPORT)]
    experts: list[Count]
    counts: list[Count]
    hits: Count
    misses: Count
    is_survey: bool = False  # of texts that say nothing of what users will ask, so no heat is learned


class Fetch(Message):
    """Bring these experts in and hold them, as many at a time as there is room for. Replaces the last Fetch.

    `Landed` follows whenever some are ready, and `Expired` if the client sits on them. A later attempt gets longer.
    """

    experts: list[Count]
    attempt: Count = 0
    ahead: list[Count] = []  # guesses for the next layer, likeliest first. They are read when the drives are free
    routed: Routed | None = None  # taken in first, so that it informs the evictions


class Release(Message):
    """These experts are no longer wanted. None stands for all, and for the guesses."""

    experts: list[Count] | None = None


class LeaveVram(Message):
    """The client can't use the GPUs, and needs every expert in RAM."""


class Progress(Struct):
    done_tokens: Count
    total_tokens: Count


class Prefilling(Message):
    """How far the client is with its prompts. None when it has none."""

    progress: Progress | None


# Replies


class Done(Message):
    pass


class Landed(Message):
    """Only a signal to look: the version table says what is there."""

    # Whether anyone may be waiting for the client's slots. If not, it can keep them until its next Fetch.
    is_crowded: bool = True


class Expired(Message):
    pass


class Failure(Message):
    message: str
    unknown_model: bool = False


class Usage(Message):
    bytes_read: int  # from disk, for this connection
    problems: list[str] = []  # of the model's copies that are dropped


class ExpertCounts(Struct):
    """Each counts in the fastest tier that has it."""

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
    hits: int = 0
    misses: int = 0
    same_as: str | None = None  # an earlier name for the same weights, whose cache and figures these are too
    warnings: list[str] = []  # about its files


class Fault(Struct, frozen=True):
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


class Glance(Message):
    """Arrays with a little-endian number for each expert, cheap enough to ask for several times a second."""

    layers: list[int]  # those with experts
    places: bytes  # uint8: ON_DISK, IN_RAM, PINNED or IN_VRAM
    heat: bytes  # uint16: the share of tokens that choose it, of 65,535
    routings: bytes  # uint32: the tokens that have chosen it since the daemon started
    atlas_saved_at: float  # 0 if there is none


class Atlas(Message):
    topics: list[Topic] = []
    saved_at: float = 0


class Tier(Struct):
    budget_bytes: int = 0
    used_bytes: int = 0


class Vram(Tier):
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
    """Of the user who asks. The budget is for all users."""

    ram_bytes: int
    disk_bytes: int
    disk_budget_bytes: int
    problem: str | None


class KVLimit(Message):
    """The most KV state that a client could hold if nothing else were running."""

    max_bytes: int
    budget_bytes: int
    share: float  # of any further budget that would go to it


class Slots(Message):
    slots: list[int]
    warning: str | None = None


class Prefix(Struct):
    id: str
    model: str | None  # None if its files have been replaced
    tokens: int
    blocks: int
    size_bytes: int  # with what it shares
    on_disk: bool
    used_at: float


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


class Status(Message):
    pid: int
    ram: Tier
    vram: Vram
    models: list[ModelInfo]
    drives: list[Drive]
    clients: list[ClientInfo]
    kv: KVUsage


class Placed(Struct, array_like=True, gc=False):
    encoding: str
    shape: tuple[int, ...]
    offset: int  # in the arena for a dense tensor; in its slot for an expert's matrix
    nbytes: int


class PlacedExpert(Struct, array_like=True):
    layer: int
    index: int
    matrices: dict[str, Placed]


class Card(Struct):
    """The daemon's allocation on one GPU. The pages of VRAM are numbered along all cards, in their order."""

    uuid: bytes
    handle: bytes  # of CUDA IPC
    nbytes: int


class Attached(Message):
    """The arena starts with RAM's version table and then VRAM's: one 64-bit word for each expert in each."""

    name: str
    documents: dict[str, str]  # config, tokenizer and template, by file name
    dense: dict[str, Placed]
    experts: list[PlacedExpert]
    warnings: list[str] = []
    cards: list[Card] = []  # none unless this client may use VRAM, and this model can


class MatrixCopy(Struct):
    encoding: str
    shape: tuple[int, ...]
    data: bytes


class ExpertCopy(Message):
    matrices: dict[str, MatrixCopy]


StateQuestion = (
    OpenKV
    | MatchKV
    | GrowKV
    | CommitKV
    | CloseKV
    | ListKV
    | ReadKV
    | DeleteKV
    | ReadConversation
    | SaveConversation
    | DeleteConversation
)
Question = (
    StateQuestion
    | GetStatus
    | Stop
    | Add
    | SetMirrors
    | SetChecksums
    | Inspect
    | Watch
    | SaveTopic
    | ReadAtlas
    | Find
    | Remove
    | Unload
    | Attach
    | GetUsage
    | ReadExpert
)
Notification = Fetch | Release | Routed | Prefilling | LeaveVram
StateResponse = KVLimit | Slots | KVListing | KVCopy | Deleted | Found | Saved
ModelResponse = ModelInfo | Details | Glance | Atlas | Attached | ExpertCopy
Response = StateResponse | ModelResponse | Done | Landed | Expired | Failure | Usage | Status


class RequestEnvelope(Struct, array_like=True):
    id: Count
    body: Question | Notification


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
    """A reply as dictionaries and lists, without the tags that only the wire needs."""
    if isinstance(value, Struct):
        return {name: plain(getattr(value, name)) for name in value.__struct_fields__}
    return [plain(item) for item in value] if isinstance(value, list) else value
