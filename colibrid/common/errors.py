"""Errors whose message is meant for the user: the cause, and the fix where there is one."""


class ColibriError(Exception):
    """Anything that colibrid refuses or fails to do."""

    def __reduce__(self) -> tuple[type["ColibriError"], tuple[str]]:
        """For the way from another machine. A subclass may not be made from a message alone."""
        return ColibriError, (str(self),)


class NoDaemonError(ColibriError):
    """No daemon is listening."""


class UnknownModelError(ColibriError):
    """No registered model has this name."""


class DownloadError(ColibriError):
    """The hub can't be reached, or won't give a file."""


class GpuError(ColibriError):
    """A GPU is missing, or has failed."""


class ContextFullError(ColibriError):
    """A prompt has more tokens than the context holds."""


class TowerError(ColibriError):
    """A model's vision tower can't be loaded or run."""


class StageFullError(ColibriError):
    """A pipeline stage has had no room for the KV state of a pass. Fewer sequences at once may fit."""

    def __reduce__(self) -> tuple[type[ColibriError], tuple[str]]:
        return StageFullError, (str(self),)


class NodeLostError(Exception):
    """A machine of the cluster has died or hangs. It is no `ColibriError`, since the work goes on without it."""


class NameTakenError(ColibriError):
    def __init__(self, name: str, path: str) -> None:
        super().__init__(f"{name} already names {path}. Choose another with --name, or `colibrid rm {name}`")
