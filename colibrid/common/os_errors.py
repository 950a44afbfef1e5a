"""Wording the operating system's errors."""

import errno
import os
from pathlib import Path


def _denial(path: Path) -> str:
    """Name the user and the folder that blocks them. A service's user is not its admin, so neither is obvious."""
    import pwd

    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = str(os.getuid())
    blocking = next((folder for folder in reversed(path.absolute().parents) if not os.access(folder, os.X_OK)), None)
    return f": the user {user} can't enter {blocking}" if blocking else f" for the user {user}"


def describe(error: OSError) -> str:
    reason = error.strerror or str(error)
    if error.errno == errno.EACCES and isinstance(error.filename, str | Path):
        reason += _denial(Path(error.filename))
    return f"{error.filename}: {reason}" if error.filename else reason


def explain(error: BaseException) -> str:
    return describe(error) if isinstance(error, OSError) else str(error)
