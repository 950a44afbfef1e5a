"""`colibrid service`, into temporary folders. The only systemctl on the PATH records its arguments."""

import os
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from colibrid.cli import service
from colibrid.cli.main import main
from colibrid.common.home import find_home


class Machine:
    def __init__(self, root):
        self.root = root
        self.user_units = root / "home/.config/systemd/user"

    def mock(self, program, then=""):
        path = self.root / "bin" / program
        path.write_text(f'#!/bin/sh\necho {program} "$@" >> {self.root}/calls\n{then}\n')
        path.chmod(0o755)

    def service(self, *arguments, code=0):
        """What it says, and what it calls."""
        (self.root / "calls").write_text("")
        result = CliRunner().invoke(main, ["service", *arguments], catch_exceptions=False)
        assert result.exit_code == code, result.stderr
        return result.stderr, [line for line in (self.root / "calls").read_text().splitlines() if " show " not in line]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in ("COLIBRI_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "RUNTIME_DIRECTORY"):
        monkeypatch.delenv(name, raising=False)
    for name, folder in {"HOME": "home", "PATH": "bin", "XDG_RUNTIME_DIR": "run"}.items():
        (tmp_path / folder).mkdir()
        monkeypatch.setenv(name, str(tmp_path / folder))
    monkeypatch.setattr(service, "SYSTEM_UNITS", tmp_path / "etc/system")
    monkeypatch.setattr(service, "SYSTEM_USERS", tmp_path / "etc/colibri.conf")
    machine = Machine(tmp_path)
    machine.mock("systemctl")
    return machine


def test_the_user_units_are_installed_for_this_installation_and_removed(machine):
    assert machine.service("install")[1] == [
        "systemctl --user daemon-reload",
        "systemctl --user enable --now colibrid.socket colibrid.service",
    ]
    for name in ("colibrid.service", "colibri-api.service"):
        assert f'"PATH={Path(sys.executable).parent}:%h/' in (machine.user_units / name).read_text()
    (machine.user_units / "other.service").touch()
    assert machine.service("uninstall")[1] == [
        "systemctl --user disable --now colibri-api.service colibrid.service colibrid.socket",
        "systemctl --user daemon-reload",
    ]
    assert [path.name for path in machine.user_units.iterdir()] == ["other.service"]
    assert machine.service("uninstall") == (f"No unit of ours is in {machine.user_units}.\n", [])


def test_the_system_units_need_root_and_come_with_their_users(machine, monkeypatch):
    monkeypatch.setattr(service, "SYSTEM_PATH", str(machine.root / "bin"))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert "needs root" in machine.service("install", "--system", code=1)[0]
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert "the units look for colibrid in" in machine.service("install", "--system", code=1)[0]
    machine.mock("colibrid")
    machine.mock("systemd-sysusers")
    calls = machine.service("install", "--system")[1]
    assert calls[:2] == ["systemd-sysusers colibri.conf", "systemctl --system daemon-reload"]
    assert "User=colibri\n" in (service.SYSTEM_UNITS / "colibrid.service").read_text()
    assert "u colibri " in service.SYSTEM_USERS.read_text()
    machine.service("uninstall", "--system")
    assert not any(path.is_file() for path in (machine.root / "etc").rglob("*"))


def test_nothing_is_written_where_the_service_could_not_work(machine, monkeypatch):
    machine.mock("systemctl", "echo Failed to connect to bus >&2; exit 1")
    assert "Failed to connect to bus" in machine.service("install", code=1)[0]
    (machine.root / "bin/systemctl").unlink()
    assert "needs systemd" in machine.service("install", code=1)[0]
    monkeypatch.setenv("COLIBRI_HOME", str(machine.root))
    assert "Unset it" in machine.service("install", code=1)[0]
    assert not machine.user_units.exists()


def test_a_running_daemon_is_in_the_way_unless_it_is_the_service(sandbox, machine, monkeypatch):
    monkeypatch.setenv("COLIBRI_SOCKET", str(find_home().socket))
    sandbox.serve()
    assert "`colibrid stop` ends it" in machine.service("install", code=1)[0]
    machine.mock("systemctl", "echo active")
    assert "goes on as it was" in machine.service("install")[0]
    sandbox.colibrid("stop")
