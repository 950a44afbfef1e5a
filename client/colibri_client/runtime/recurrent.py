"""A sequence's recurrent state, in private slots of the daemon's memory.

A recurrence can't be run backwards. So a pass never overwrites the state that it starts from: it writes to another
slot, and to one more for each position that the sequence may return to or take a snapshot of.
"""

from contextlib import suppress

import numpy as np

from colibri_client.runtime.kv import KVSpace, SharedSlots, packed
from colibri_kernels.common.layout import Bytes1D, Ints1D
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.ipc.protocol import STATE_SLOTS


class RecurrentState:
    def __init__(self, space: KVSpace, memory: SharedSlots, sequence: int) -> None:
        self._space = space
        self._memory = memory
        self._sequence = sequence
        self._slots: list[int] = []  # addresses
        self._kept: dict[int, int] = {}  # by a number of tokens, the slot that has the state after them
        self._planned: dict[int, int] = {}  # the same, once the pass has succeeded

    def __contains__(self, position: int) -> bool:
        return position in self._kept

    def _allocate(self, count: int, are_spare: bool = False) -> None:
        response = self._space.ask(protocol.AllocateState(self._sequence, count, are_spare), protocol.Slots)
        addresses = self._memory.addresses(response.slots)
        self._memory.set_writable(addresses, True)
        self._slots += addresses

    def _disown(self, addresses: list[int]) -> list[int]:
        """Return their numbers."""
        self._memory.set_writable(addresses, False)
        self._slots = [slot for slot in self._slots if slot not in addresses]
        self._kept = {position: slot for position, slot in self._kept.items() if slot not in addresses}
        return [self._memory.number(address) for address in addresses]

    def reserve(self) -> None:
        """Get the slots that no pass can do without."""
        if not self._slots:
            self._allocate(STATE_SLOTS)
            self._kept = {0: self._slots[0]}

    def reserve_spares(self, count: int) -> int:
        """Return for how many more positions, up to `count`, a pass can keep the state. They buy only speed."""
        self.reserve()
        with suppress(ColibriError):
            while len(self._slots) < STATE_SLOTS + count:
                self._allocate(1, are_spare=True)
        return min(count, len(self._slots) - STATE_SLOTS)

    def free_spares(self, position: int) -> bool:
        """Return whether there were any."""
        unused = [slot for slot in self._slots if slot != self._kept[position]]
        spares = unused[STATE_SLOTS - 1 :]
        if spares:
            self._space.ask(protocol.FreeState(self._sequence, self._disown(spares)), protocol.Done)
        return bool(spares)

    def plan(self, start: int, stops: list[int]) -> Ints1D:
        """For a pass that keeps the state at each of `stops`: its first source, then each token's target."""
        current = self._kept[start]
        targets = [slot for slot in self._slots if slot != current][: len(stops)]
        self._kept = {start: current}
        self._planned = dict(zip(stops, targets, strict=True))
        return np.repeat([current, *targets], [1, *np.diff([start, *stops])])

    def advance(self) -> None:
        """Call this when the planned pass has succeeded."""
        self._kept = self._planned

    def restore(self, following: list[int]) -> int:
        """Load the latest snapshot along the matched blocks and the tokens that follow them. Return its position."""
        slot = self._kept[0]
        request = protocol.RestoreSnapshot(self._sequence, self._memory.number(slot), packed(following))
        position = self._space.ask(request, protocol.Restored).tokens
        self._kept = {position: slot}
        return position

    def last_block(self, position: int) -> Bytes1D:
        """The part of a slot where a snapshot has the KV block of its last token."""
        return self._memory.at(self._kept[position])[-self._space.blocks.slot_bytes :]

    def take_snapshot(self, position: int, blocks: int, tokens: list[int], is_needed_again: bool) -> None:
        """Hand the slot with this position's state to the prefix cache, or a copy if the sequence goes on from it."""
        slot = self._kept[position]
        if is_needed_again:
            if not self.reserve_spares(1):
                return
            spare = next(each for each in self._slots if each != slot)
            self._memory.at(spare)[:] = self._memory.at(slot)
            slot = spare
        [number] = self._disown([slot])
        with self._space.lock:  # It doesn't wait: the garbage collector may close a sequence during another request.
            self._space.connection.tell(protocol.TakeSnapshot(self._sequence, number, blocks, packed(tokens)))

    def close(self) -> None:
        self._disown(self._slots)
