"""Every command's JSON has the fields that its page promises, and no other."""

import json
import re
import shutil
from collections import defaultdict

import pytest

import colibri_client
from tests.kv.helpers import chat
from tests.support import tiny
from tests.support.sandbox import ROOT


def documented():
    """By command and place."""
    fields = defaultdict(lambda: defaultdict(set))
    for command, section in re.findall(r"## `(.+?)`(.*?)(?=\n## |\Z)", (ROOT / "docs/json.md").read_text(), re.DOTALL):
        for place, names in re.findall(r"^\| (?:`(.+?)` )?\| (`.+?) \|", section, re.MULTILINE):
            fields[command][place] |= set(re.findall(r"\w+", names))
    return fields


def fields_at(value, place):
    objects = [value]
    for key in filter(None, place.split(".")):
        objects = [x for each in objects for x in (each[key] if isinstance(each[key], list) else [each[key]])]
    return {name for each in objects for name in each}


@pytest.mark.slow
def test_each_command_prints_the_documented_fields(sandbox, tmp_path):
    sandbox.colibrid("pull", tiny.write_model(tmp_path / "m"), "--name=m")
    sandbox.colibrid("mirror", "m", tmp_path / "mirror")
    chat(sandbox, ["Tell me about hummingbirds, please."], "m", "--session=notes")
    (text := tmp_path / "text.txt").write_text("a" * 64)
    arguments = {
        **{command: ("colibrid", *command.split()) for command in ("status", "list", "doctor", "kv list", "pull")},
        "pull SOURCE": ("colibrid", "pull", tmp_path / "m", "--name=m"),
        **{command: ("colibrid", command, "m") for command in ("inspect", "plan", "set")},
        "run": ("colibri-client", "run", "m", "Hi", "--max-tokens=2"),
        "eval": ("colibri-client", "eval", "m", text, "--against=m", "--context=16"),
        "atlas": ("colibri-client", "atlas", "m", text, "--tokens=64"),
    }
    with colibri_client.load("m"):
        printed = {command: sandbox.run(*each, "--json").stdout for command, each in arguments.items()}
    shutil.rmtree(tmp_path / "mirror")
    printed["verify"] = sandbox.colibrid("verify", "m", "--json", code=1).stdout
    promised = documented()
    found = {
        command: {place: fields_at(json.loads(line), place) for place in promised[command]}
        for command, line in printed.items()
    }
    assert found == promised
    assert all(found.values())
