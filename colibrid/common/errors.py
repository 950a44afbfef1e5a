"""Errors whose message is meant for the user: the cause, and the fix where there is one."""


class ColibriError(Exception):
    """Anything that colibrid refuses or fails to do."""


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


class NodeLostError(Exception):
    """A machine of the cluster has died or hangs. It is no `ColibriError`, since the work goes on without it."""


class NameTakenError(ColibriError):
    def __init__(self, name: str, path: str) -> None:
        super().__init__(f"{name} already names {path}. Choose another with --name, or `colibrid rm {name}`")
