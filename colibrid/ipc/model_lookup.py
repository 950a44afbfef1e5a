"""What MODEL means: a registered name, else a path, which is registered on the fly."""

import os
from pathlib import Path

from colibrid.common.errors import UnknownModelError
from colibrid.common.hub_ids import hub_id, is_hub_id
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection


def registered_name(connection: Connection, model: str | os.PathLike[str] | None) -> str:
    return find_or_add(connection, model)[0]


def find_or_add(connection: Connection, model: str | os.PathLike[str] | None, may_add: bool = True) -> tuple[str, bool]:
    """Returns the model's name, and whether it has just been registered. None means the model last used."""
    if model is None or isinstance(model, str):
        try:
            return connection.ask(protocol.Find(model and (hub_id(model) or model)), protocol.ModelInfo).name, False
        except UnknownModelError:
            if model and is_hub_id(model):
                raise UnknownModelError(f"{model} is not here yet. Run `colibrid pull {model}`") from None
            if not model or not may_add or not ("/" in model or Path(model).exists()):
                raise
    known = {each.name for each in connection.ask(protocol.GetStatus(), protocol.Status).models}
    name = connection.ask(protocol.Add(str(Path(model).absolute())), protocol.ModelInfo).name
    return name, name not in known
