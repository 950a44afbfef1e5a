"""What MODEL means to the commands that take something away, and so never add."""

from contextlib import suppress
from pathlib import Path

from colibrid.common.errors import ColibriError, UnknownModelError
from colibrid.common.hub_ids import hub_id
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection


def find_registered(connection: Connection, model: str) -> protocol.ModelInfo:
    try:
        return connection.ask(protocol.Find(hub_id(model) or model), protocol.ModelInfo)
    except UnknownModelError:
        if not model:  # As a path, an empty name would mean the current folder.
            raise
        from colibrid.formats.folders import model_path

        models = connection.ask(protocol.GetStatus(), protocol.Status).models
        path = Path(model)
        with suppress(ColibriError):  # its files may be gone
            path = model_path(path)
        path = path.resolve()
        match [info for info in models if Path(info.path).resolve() == path]:
            case []:
                raise
            case [only]:
                return only
            case several:
                names = ", ".join(info.name for info in several)
                raise ColibriError(f"{path} has more than one name. Give one of: {names}") from None
