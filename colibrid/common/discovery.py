"""Finding a package's modules by their file names, so that nobody keeps a list of them."""

import importlib
import pkgutil
from types import ModuleType


def modules_in(package: str) -> dict[str, ModuleType]:
    """Import each module of a package, but no subpackage. An error inside one is raised as it is."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return {each.name: importlib.import_module(f"{package}.{each.name}") for each in found if not each.ispkg}
