"""What can be known of the compiled kernels with no card."""

import re
import subprocess
from importlib import metadata

import pytest

from colibri_kernels.cuda.library import load_library
from tests.gpu.helpers import LIBRARIES

CARDS = (61, 75, 86, 90, 120)
EXPLICIT = {f"{name}.rn.f32" for name in ("add", "sub", "mul", "div", "fma", "sqrt")}
CONVERSIONS = {"cvt.rn.f32.s32", "cvt.f32.f16", "cvt.rn.f16.f32"}


def all_ptx(library):
    return {name: kernel.ptx.decode() for name, kernel in load_library(library).items()}


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_ptx_rounds_as_the_cpu_does(library):
    for code in all_ptx(library).values():
        instructions = set(re.findall(r"^\s*(?:@\S+\s+)?([a-z]\w*\.[\w.]+)\s", code, re.MULTILINE))
        arithmetic = {
            each for each in instructions if "f32" in each and not each.startswith(("ld", "st", "mov", "selp"))
        }
        assert arithmetic <= EXPLICIT | CONVERSIONS
        assert not re.search(r"\.f64|\.ftz|\.approx|\.local|\bcall\b", code)
        # A fused product that the compiler made itself would stand outside our own assembly.
        assert "fma" not in re.sub(r"// begin inline asm.*?// end inline asm", "", code, flags=re.DOTALL)


@pytest.mark.parametrize(("library", "shape"), [("int4", "k32"), ("q4_k", "k32"), ("q6_k", "k16")])
def test_prefill_uses_tensor_cores_or_else_dp4a(library, shape):
    code = all_ptx(library)
    assert f"mma.sync.aligned.m16n8{shape}" in code["tensor_core_product"]
    assert ".target sm_61" in code["matrix_product"]
    assert "dp4a" in code["matrix_product"]


@pytest.mark.parametrize("library", LIBRARIES)
def test_nvidias_assembler_takes_the_ptx_and_spills_nothing(library, tmp_path):
    [assembler] = [each.locate() for each in metadata.files("nvidia-cuda-nvcc-cu12") if each.name == "ptxas"]
    for name, code in all_ptx(library).items():
        (tmp_path / "kernel.ptx").write_text(code)
        oldest = int(re.search(r"\.target sm_(\d+)", code)[1])
        for card in [card for card in CARDS if card >= oldest]:
            command = [assembler, "-v", f"-arch=sm_{card}", "kernel.ptx"]
            said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
            assert "0 bytes stack frame, 0 bytes spill stores" in said, (name, card)
