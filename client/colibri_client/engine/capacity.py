"""What an engine has room for. On a cluster each stage has its own, and sends it to the caller."""

from typing import NamedTuple

from colibri_client.runtime.kv import KVRoom


class Capacity(NamedTuple):
    kv: KVRoom
    expert_bytes: int  # of all its experts
    vram_kv_blocks: int | None  # the most in a pass on its GPUs, if it has any
    token_scratch_bytes: int  # for one token of a prompt
    vram_scratch_bytes: int | None  # that a prompt may take of each card

    def scratch_tokens(self, ram_bytes: int, more_per_token: int = 0) -> int:
        """How many tokens a pass may have, if its scratch may take so much RAM."""
        room = ram_bytes if self.vram_scratch_bytes is None else min(ram_bytes, self.vram_scratch_bytes)
        return room // (self.token_scratch_bytes + more_per_token)
