"""The checksum of stored bytes."""

import xxhash

checksum = xxhash.xxh3_64_intdigest
