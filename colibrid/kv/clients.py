"""What the daemon knows of a client's sequences, and the keys that their blocks have."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from colibrid.common.errors import ColibriError
from colibrid.ipc.protocol import KV_BLOCK_TOKENS
from colibrid.kv.arena import KVArena
from colibrid.policy.prefixes import TOKEN_BYTES, KVBlock, child_key

MAX_SEQUENCES = 1024  # for one client
BLOCK_TOKEN_BYTES = KV_BLOCK_TOKENS * TOKEN_BYTES


@dataclass
class Sequence:
    blocks: list[KVBlock] = field(default_factory=list)  # shared, from the prefix cache
    tail: list[int] = field(default_factory=list)  # private slots for the blocks that follow
    state_slots: list[int] = field(default_factory=list)  # private slots for recurrent state
    in_window: set[KVBlock] = field(default_factory=set)  # those of `blocks` that it keeps from being trimmed
    salt: bytes = b""


@dataclass(eq=False)
class KVClient:
    arena: KVArena
    state_arena: KVArena | None  # if the model has recurrent state
    pid: int
    is_owner: bool
    lookahead: int
    sequences: dict[int, Sequence] = field(default_factory=dict)
    reported_problem: str | None = None  # the last problem with saving that it was warned of

    @property
    def arenas(self) -> list[KVArena]:
        return [self.arena, self.state_arena] if self.state_arena else [self.arena]

    def sequence(self, number: int) -> Sequence:
        if number not in self.sequences and len(self.sequences) >= MAX_SEQUENCES:
            raise ColibriError(f"a client may have {MAX_SEQUENCES} sequences at a time")
        return self.sequences.setdefault(number, Sequence())

    def key_after(self, sequence: Sequence, blocks: int) -> bytes:
        """The key that stands for so many of the sequence's first blocks. Each salt has a tree of its own."""
        if blocks:
            return sequence.blocks[blocks - 1].key
        if not sequence.salt:
            return self.arena.root
        # With this prefix the length is odd, so a salt can never hash to the same key as a block's tokens.
        return child_key(self.arena.root, b"salt " + sequence.salt.hex().encode())

    def last_key(self, sequence: Sequence) -> bytes:
        """The parent of the sequence's next block."""
        return self.key_after(sequence, len(sequence.blocks))

    def keys(self, sequence: Sequence, tokens: bytes, count: int) -> Iterator[tuple[bytes, bytes, bytes]]:
        """For each of the sequence's next blocks: its key, its parent's, and the tokens that it depends on."""
        parent = self.last_key(sequence)
        for start in range(0, count * BLOCK_TOKEN_BYTES, BLOCK_TOKEN_BYTES):
            own = tokens[start : start + BLOCK_TOKEN_BYTES + self.lookahead * TOKEN_BYTES]
            key = child_key(parent, own)
            yield key, parent, own
            parent = key
