"""Runs the Python expressions on its input as another user: `guest UID GID...`. It prints each one's value or error."""

import importlib
import json
import os
import pkgutil
import sys
from pathlib import Path

import colibri_client
import colibrid
from colibri_kernels.cpu.library import load_kernels
from colibrid.ipc import protocol
from colibrid.ipc.connection import connect
from tests.kv import helpers

# The interpreter's own files may be closed to that user, so everything is loaded first.
for package in (colibri_client, colibrid):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith(("__main__", ".ray_node")):  # Ray is optional.
            importlib.import_module(module.name)
for name in ("pwd", "encodings.utf_8_sig", "numpy.random", "numpy.ma"):
    importlib.import_module(name)
load_kernels()
uid, *groups = map(int, sys.argv[1:])
os.setgroups(groups)
os.setgid(uid)
os.setuid(uid)
scope = vars(helpers) | {
    "protocol": protocol,
    "connect": connect,
    "os": os,
    "colibrid": colibrid,
    "Path": Path,
    "conversations": colibri_client.library.conversations,
}
for line in sys.stdin:
    try:
        print(json.dumps(eval(line, scope), default=repr), flush=True)
    except (OSError, colibri_client.ColibriError) as error:
        print(json.dumps(f"error: {error}"), flush=True)
