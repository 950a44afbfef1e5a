"""An Arm Python for qemu-user: the distribution's own, unpacked beside the Arm wheels of what is installed here."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

import xxhash

from colibri_kernels.cpu.backends import BACKENDS
from colibri_kernels.cpu.library import library_path
from tests.support.sandbox import ROOT

PACKAGES = ("python3", "libstdc++6")
# Those with compiled code that a client or its tests import. Pure Python comes from this environment.
WHEELS = ("hypothesis", "llvmlite", "ml_dtypes", "msgspec", "numpy", "pyzmq", "safetensors", "tokenizers", "xxhash")
CPUS = {"arm-dotprod": "neoverse-n1", "arm-i8mm": "max,sve=off,pauth=off"}


def _unpack_python(root):
    """With package lists of its own, so it needs no privilege and changes nothing on this machine."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("lists/partial", "archives/partial"):
            Path(folder, name).mkdir(parents=True)
        options = {
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "Dir::State": folder,
            "Dir::State::status": os.devnull,
            "Dir::Cache": folder,
            "Debug::NoLocking": "1",
        }
        apt = ["apt-get", "-qq", *(f"-o={key}={value}" for key, value in options.items())]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *PACKAGES], check=True)
        for package in Path(folder, "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, root], check=True)


def install():
    """Return its folder, which is kept in the virtual environment."""
    wheels = [f"{name}=={version(name)}" for name in WHEELS]
    root = Path(sys.prefix, f"aarch64-{xxhash.xxh3_64_hexdigest(str([PACKAGES, wheels]).encode())}")
    if not (root / "complete").exists():
        root.mkdir(exist_ok=True)
        _unpack_python(root)
        if not (root / "lib").exists():  # where packages take /lib to be /usr/lib
            (root / "lib").symlink_to("usr/lib")
        python = (root / "usr/bin/python3").resolve().name.removeprefix("python")
        platforms = [f"--platform=manylinux{each}_aarch64" for each in ("2014", "_2_24", "_2_27", "_2_28")]
        options = ["--quiet", "--no-deps", "--upgrade", f"--target={root}/wheels", f"--python-version={python}"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *platforms, *wheels], check=True)
        (root / "complete").touch()
    return root


def compile_for(backend, library):
    path = library_path(BACKENDS[backend], library)
    if not path.exists():
        subprocess.run([sys.executable, "-m", "colibri_kernels.cpu.native.build", backend, library, path], check=True)


def run_python(root, backend, *arguments):
    """On a CPU whose best back end is this one. It is not told so, and has to find out."""
    path = [root / "wheels", ROOT, ROOT / "client", ROOT / "kernels", sysconfig.get_path("purelib")]
    environment = {name: value for name, value in os.environ.items() if name != "COLIBRI_SIMD"}
    environment |= {"PYTHONPATH": ":".join(map(str, path)), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = ["qemu-aarch64", "-cpu", CPUS[backend], "-L", root, root / "usr/bin/python3", *arguments]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    return result.stdout
