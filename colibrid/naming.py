"""What MODEL means: a registered name, else a path, which is registered on the fly."""

import os
from contextlib import suppress
from pathlib import Path

from colibrid import protocol
from colibrid.connection import Connection
from colibrid.errors import ColibriError, UnknownModelError
from colibrid.hub_ids import hub_id, is_hub_id


def registered_name(connection: Connection, model: str | os.PathLike[str] | None, may_add: bool = True) -> str:
    """None is the model last used."""
    if model is None or isinstance(model, str):
        try:
            return connection.ask(protocol.Find(model and (hub_id(model) or model)), protocol.ModelInfo).name
        except UnknownModelError:
            if model and is_hub_id(model):
                raise UnknownModelError(f"{model} is not here yet. Run `colibrid pull {model}`") from None
            if not model or not may_add or not ("/" in model or Path(model).exists()):
                raise
    return connection.ask(protocol.Add(str(Path(model).absolute())), protocol.ModelInfo).name


def find_registered(connection: Connection, model: str) -> protocol.ModelInfo:
    """For the commands that take something away, and so never add."""
    try:
        return connection.ask(protocol.Find(hub_id(model) or model), protocol.ModelInfo)
    except UnknownModelError:
        if not model:  # which as a path would be the current folder
            raise
        from colibrid.formats.folders import model_path

        models, path = connection.ask(protocol.GetStatus(), protocol.Status).models, Path(model)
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
