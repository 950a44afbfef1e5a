"""The Arm back ends under qemu-user. That shows their results, and nothing of their speed or of Arm's memory order."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from colibri_kernels.cpu.backends import choose_backend
from colibri_kernels.cpu.library import LIBRARIES
from tests.arm import emulation
from tests.kernels import fingerprint

pytestmark = pytest.mark.timeout(1800)


def on_each_backend(function):
    with ThreadPoolExecutor() as threads:
        return dict(zip(emulation.CPUS, threads.map(function, emulation.CPUS), strict=True))


@pytest.fixture(scope="module")
def root():
    if not (shutil.which("qemu-aarch64") and shutil.which("apt-get")):
        pytest.skip("this needs Debian's packages, and qemu-user of them")
    on_each_backend(lambda backend: [emulation.compile_for(backend, library) for library in LIBRARIES])
    return emulation.install()


def test_each_cpu_gets_its_own_back_end(root):
    script = "from colibri_kernels.cpu.backends import choose_backend; print(choose_backend().name, end='')"
    assert on_each_backend(lambda backend: emulation.run_python(root, backend, "-c", script)) == {
        backend: backend for backend in emulation.CPUS
    }


def test_the_kernels_tests_pass(root):
    arguments = ["-m", "pytest", "-q", "--noconftest", "-p", "tests.arm.plugin", "-p", "no:cacheprovider"]
    arguments += ["tests/kernels", "--ignore=tests/kernels/test_backends.py"]
    for output in on_each_backend(lambda backend: emulation.run_python(root, backend, *arguments)).values():
        assert " passed" in output


def test_products_and_whole_models_have_the_bits_of_this_cpu(root, sandbox, tmp_path):
    """The emulated clients use this machine's daemon."""
    sandbox.serve("256M")  # Clients map twice the budget, and qemu refuses tens of GB.
    models = fingerprint.add_models(sandbox, tmp_path)
    expected = fingerprint.of(choose_backend(), models)
    found = on_each_backend(lambda backend: emulation.run_python(root, backend, "-m", fingerprint.__name__, *models))
    for backend, output in found.items():
        assert json.loads(output) == expected, backend
