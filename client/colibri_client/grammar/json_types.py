"""A JSON Schema as it is decoded. It comes from a client, so any part may be malformed."""

from typing import Any

Schema = dict[str, Any]
