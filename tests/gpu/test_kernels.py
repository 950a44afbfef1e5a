import re
import subprocess
import sys
from contextlib import ExitStack
from importlib import metadata

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from colibri_client.experts.gpu import worker as workers
from colibri_kernels import ops
from colibri_kernels.cuda import abi
from colibri_kernels.quant.encodings import ENCODINGS, CudaKernel
from colibrid.gpu.driver import find_gpus
from colibrid.gpu.slots import obstacle
from colibrid.ipc.protocol import Placed
from tests.gpu.cases import fitting, make_case
from tests.kernels.helpers import same_bits
from tests.support.sandbox import ROOT

INT4, INT8, Q4_K, Q6_K, G64 = "int4-tile-v1", "int8-tile-v1", "gguf-q4_k-v1", "gguf-q6_k-v1", "int4-g64-v1"
INT4_ROWS = [name for name, encoding in ENCODINGS.items() if encoding.cuda_kernel is CudaKernel.INT4_ROWS]
FAMILIES = [[INT4, INT8], [Q4_K, Q6_K], INT4_ROWS]


@pytest.fixture(scope="module")
def compute():
    gpu = find_gpus()[0]
    with gpu, ExitStack() as resources:
        worker = workers.Worker(gpu, resources)

        def compute(case):
            slot = gpu.allocate(len(case.slot))
            gpu.upload(slot, case.slot.ctypes.data, len(case.slot))
            worker.start(case.at(slot))
            worker.finish(case.task)
            gpu.free(slot)
            return case.task.outputs

        yield compute


@given(
    encodings=st.sampled_from(FAMILIES).flatmap(lambda family: st.tuples(*[st.sampled_from(family)] * 3)),
    dims=st.tuples(st.integers(1, 1400), st.integers(1, 300)).flatmap(st.permutations),
    tokens=st.integers(1, 4),
    activation=st.sampled_from([ops.SILU, ops.GELU_TANH]),
    spread=st.sampled_from([1.0, 0.0, 1e-20, 1e-35, 30.0, 1e4]),  # as far as subnormals and the ends of exp
    seed=st.integers(0, 1000),
)
@example(encodings=(Q4_K, Q4_K, Q6_K), dims=(2304, 1280), tokens=2, activation=ops.SILU, spread=1.0, seed=0)
@example(encodings=(INT4, INT8, INT4), dims=(2100, 1100), tokens=2, activation=ops.SILU, spread=1.0, seed=0)
def test_an_expert_has_the_cpus_bits(pool, compute, encodings, dims, tokens, activation, spread, seed):
    model_dim = fitting(dims[0], *encodings[:2])
    hidden_dim = fitting(dims[1], encodings[2])
    case = make_case(pool, encodings, model_dim, hidden_dim, tokens, activation, seed, spread)
    assert same_bits(compute(case), case.expected)


@pytest.mark.parametrize("encoding", abi.ENCODING_IDS)
def test_every_encoding_has_them(pool, compute, encoding):
    case = make_case(pool, [encoding] * 3, fitting(400, encoding), fitting(150, encoding), 3)
    assert same_bits(compute(case), case.expected)
    assert case.expected.any()


def test_a_task_larger_than_the_buffers_goes_in_waves(pool, compute, monkeypatch):
    monkeypatch.setattr(workers, "BUFFER_BYTES", 8192)
    case = make_case(pool, [INT4] * 3, 96, 64, 20)
    assert same_bits(compute(case), case.expected)


@pytest.mark.parametrize("encoding", [INT4, INT8, Q4_K, Q6_K, G64])
def test_a_torn_expert_faults_nothing(pool, compute, encoding):
    case = make_case(pool, [encoding] * 3, 256, 256, 1)
    torn = case._replace(slot=np.random.default_rng(0).integers(256, size=len(case.slot), dtype=np.uint8))
    assert not same_bits(compute(torn), case.expected)
    assert same_bits(compute(case), case.expected)


def test_the_daemon_sends_to_vram_just_what_has_a_kernel():
    assert {
        name for name in ENCODINGS if not obstacle({"up": Placed(name, (256, 256), 0, 0)})
    } == abi.ENCODING_IDS.keys()
    assert "multiple of 32" in obstacle({"up": Placed(G64, (256, 40), 0, 0)})


@pytest.mark.parametrize(
    "case", [(42, 23, INT4, INT8, INT4), (160, 32, G64, "int4-g16-v1", "int4-row-v1"), (256, 32, Q4_K, Q6_K, INT8)]
)
def test_the_source_has_the_cpus_bits_in_numbas_simulator(case):
    command = [sys.executable, "-m", "tests.gpu.simulated", *map(str, case)]
    found, expected = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout.split()
    assert found == expected
    assert expected.strip(b"0")


def test_the_ptx_rounds_as_the_cpu_does():
    code = b"".join(abi.load_ptx().values()).decode()
    instructions = set(re.findall(r"^\s*(?:@\S+\s+)?([a-z]\w*\.[\w.]+)\s", code, re.MULTILINE))
    arithmetic = {each for each in instructions if "f32" in each and not each.startswith(("ld", "st", "mov", "selp"))}
    explicit = {f"{name}.rn.f32" for name in ("add", "sub", "mul", "div", "fma")}
    assert arithmetic == explicit | {"abs.f32", "cvt.rn.f32.s32", "cvt.rni.s32.f32"}
    assert "dp4a.s32.s32" in instructions
    assert not re.search(r"\.f64|\.ftz|\.approx|\.local|\bcall\b", code)
    # A fused product that the compiler made itself would stand outside our own assembly.
    assert "fma" not in re.sub(r"// begin inline asm.*?// end inline asm", "", code, flags=re.DOTALL)


@pytest.mark.parametrize("card", ["sm_61", "sm_75", "sm_86", "sm_90", "sm_120"])
def test_nvidias_assembler_takes_the_ptx_and_spills_nothing(card, tmp_path):
    [assembler] = [each.locate() for each in metadata.files("nvidia-cuda-nvcc-cu12") if each.name == "ptxas"]
    for ptx in abi.load_ptx().values():
        (tmp_path / "kernel.ptx").write_bytes(ptx)
        command = [assembler, "-v", f"-arch={card}", "kernel.ptx"]
        said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
        assert "0 bytes stack frame, 0 bytes spill stores" in said
