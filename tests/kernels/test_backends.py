"""Each back end's core is compiled here, and those that this CPU can run are compared, each in its own process."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import colibri_kernels
from colibri_kernels.common.code_cache import read_cached, write_cached
from colibri_kernels.cpu.backends import BACKENDS, choose_backend, runnable_backends
from colibri_kernels.cpu.library import library_path
from tests.kernels import fingerprint
from tests.support.assembly import assembly_of, body_of, dot_products_in, own_dot_product


@pytest.fixture(scope="module")
def listings():
    return assembly_of(["core"])


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", ["int4_product", "int8_product"])
def test_a_back_end_emits_its_own_dot_product_and_no_other(listings, backend, function):
    assert dot_products_in(body_of(listings[backend], function)) == own_dot_product(backend, function)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("backend", [name for name in BACKENDS if name.startswith("avx")])
@pytest.mark.parametrize("function", ["f32_attend", "f32_append", "f32_product"])
def test_vectors_of_floats_are_not_loaded_lane_by_lane(listings, backend, function):
    # A float goes from memory into a lane. Packing scalars that were just computed is fine.
    loaded_then_inserted = r"\tvmovss\t.*\), (%xmm\d+)\n\tvinsertps\t\$\d+, \1,"
    inserted_from_memory = r"\tvinsertps\t.*\("
    assert not re.search(f"{loaded_then_inserted}|{inserted_from_memory}", body_of(listings[backend], function))


@pytest.mark.slow
@pytest.mark.timeout(1800)  # it may have to compile every library
def test_back_ends_agree_bit_for_bit(sandbox, tmp_path):
    models = fingerprint.add_models(sandbox, tmp_path)

    *native, portable = runnable_backends()
    if not native:
        pytest.skip("this CPU runs only the portable back end")
    expected = fingerprint.of(portable, models)
    assert len(set(expected.values())) == len(expected) > 40
    for backend in native:
        assert fingerprint.of(backend, models) == expected, backend.name


def test_a_back_end_that_the_cpu_lacks_is_refused(sandbox, small):
    absent = next(name for name, backend in BACKENDS.items() if backend not in runnable_backends())
    for arguments in (("colibri-client", "run", small, "Hi"), ("colibrid", "pull", small, "--name=x")):
        assert "this CPU runs only" in sandbox.run(*arguments, env={"COLIBRI_SIMD": absent}, code=1).stderr


def test_editing_any_source_changes_the_cache_key(tmp_path):
    package = shutil.copytree(Path(colibri_kernels.__file__).parent, tmp_path / "colibri_kernels")
    script = "from colibri_kernels.cpu import library; print(library.library_path(library.choose_backend()))"

    def key():
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip()

    keys = [key()]
    for file in ("cpu/native/simd.py", "common/layout.py"):
        (package / file).write_text((package / file).read_text() + "\n")
        keys.append(key())
    assert keys[0] == str(library_path(choose_backend()))
    assert len(set(keys)) == 3
    assert len({library_path(backend) for backend in BACKENDS.values()}) == len(BACKENDS)


def test_kernels_load_after_a_large_model_has_been_mapped():
    """The only gap before it is too small for the code, but would take its constants, 4 GiB away."""
    script = """
import mmap
from colibri_kernels.cpu.library import load_kernels
small = [mmap.mmap(-1, 1 << 16) for _ in range(500)]
large = mmap.mmap(-1, 1 << 32, prot=0, flags=mmap.MAP_PRIVATE)
small += [mmap.mmap(-1, 1 << 16) for _ in range(500)]
small[0].close()
print(load_kernels().addresses["linear"] > 0)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


def test_a_damaged_cache_file_is_never_loaded(tmp_path):
    path = tmp_path / "kernels.bin"
    write_cached(path, {"name": ["int"]}, b"object\ncode")
    assert read_cached(path) == ({"name": ["int"]}, b"object\ncode")
    whole = path.read_bytes()
    for damaged in (b"", whole[:-1], whole.replace(b"code", b"c0de")):
        path.write_bytes(damaged)
        assert read_cached(path) is None
