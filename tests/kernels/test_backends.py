"""Each back end is compiled here, and those that this CPU can run are compared, each in a process of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import colibri_kernels
from colibri_kernels.common.code_cache import read_cached, write_cached
from colibri_kernels.cpu.backends import BACKENDS, choose_backend, runnable_backends
from colibri_kernels.cpu.library import LIBRARIES, library_path
from tests.support import tiny
from tests.support.sandbox import ROOT

DOT_PRODUCTS = {
    "avx512-vnni": r"\tvpdpbusd\t.*%zmm",
    "avx-vnni": r"\{vex\}\s+vpdpbusd\t.*%ymm",
    "avx2": r"\tvpmaddubsw\t.*%ymm",
    "arm-dotprod": r"\tsdot\tv\d+\.4s",
}


@pytest.fixture(scope="module")
def listings():
    """The assembly of the very code that is cached, for every back end."""

    def listing(backend):
        for library in LIBRARIES:
            path = library_path(backend, library)
            if not path.with_suffix(".s").exists():
                build = [sys.executable, "-m", "colibri_kernels.cpu.native.build"]
                subprocess.run([*build, backend.name, library, path, "--listing"], check=True)
        return backend.name, "".join(library_path(backend, each).with_suffix(".s").read_text() for each in LIBRARIES)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        return dict(threads.map(listing, BACKENDS.values()))


def body_of(listing, function):
    def code_of(symbol):
        return re.search(rf"^{symbol}:.*?^\.Lfunc_end", listing, re.MULTILINE | re.DOTALL)[0]

    return code_of(re.search(r"_ZN\w+", code_of(function))[0])  # an entry point only calls Numba's function


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", [f"{name}_product" for name in ("int4", "int8", "rows4", "rows8", "q4_k", "q6_k")])
def test_a_back_end_emits_its_own_dot_product_and_no_other(listings, backend, function):
    body = body_of(listings[backend], function)
    assert len(body.splitlines()) > 200
    found = {name for name, pattern in DOT_PRODUCTS.items() if re.search(pattern, body)}
    assert found == {backend.replace("vbmi", "vnni")} - {"portable"}


@pytest.mark.slow
@pytest.mark.parametrize("function", ["iq1_s_product", "iq2_xxs_product", "iq3_s_product"])
def test_codebooks_are_looked_up_by_vector_instructions(listings, function):
    assert "gather" not in body_of(listings["avx512-vbmi"], function)
    assert re.search(r"\tvperm[it]2b\t", body_of(listings["avx512-vbmi"], function))
    assert "vpgatherdd" in body_of(listings["avx2"], function)


@pytest.mark.slow
@pytest.mark.usefixtures("listings")
def test_back_ends_agree_bit_for_bit(sandbox, tmp_path):
    sandbox.colibrid("add", tiny.write_model(tmp_path / "odd", **tiny.REFERENCES["odd-f16"]))
    sandbox.colibrid("pull", tiny.write_model(tmp_path / "quantised"))
    sandbox.colibrid("add", tiny.write_model(tmp_path / "normed", **tiny.REFERENCES["olmoe"]))
    families = ("glm-odd", "gemma4", "qwen35", "gpt-oss")
    for name in families:
        sandbox.colibrid("pull", tiny.write_model(tmp_path / name, **tiny.REFERENCES[name]))

    def fingerprint(backend):
        command = [sys.executable, "-m", "tests.kernels.fingerprint", "odd", "quantised", "normed", *families]
        return json.loads(subprocess.check_output(command, env=os.environ | {"COLIBRI_SIMD": backend.name}, cwd=ROOT))

    *native, portable = runnable_backends()
    if not native:
        pytest.skip("this CPU runs only the portable back end")
    expected = fingerprint(portable)
    assert len(set(expected.values())) == len(expected) > 40
    for backend in native:
        assert fingerprint(backend) == expected, backend.name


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


def test_a_damaged_cache_file_is_never_loaded(tmp_path):
    path = tmp_path / "kernels.bin"
    write_cached(path, {"name": ["int"]}, b"object\ncode")
    assert read_cached(path) == ({"name": ["int"]}, b"object\ncode")
    whole = path.read_bytes()
    for damaged in (b"", whole[:-1], whole.replace(b"code", b"c0de")):
        path.write_bytes(damaged)
        assert read_cached(path) is None
