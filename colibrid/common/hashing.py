"""The checksum of stored bytes."""

import xxhash


def checksum(data: bytes | memoryview) -> int:
    # Older releases of xxhash keep the GIL in their one-call functions, and release it here.
    return xxhash.xxh3_64(data).intdigest()
