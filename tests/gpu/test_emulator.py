"""The emulator itself, on PTX written here from NVIDIA's manual, and not by our kernels' compiler."""

import numpy as np
import pytest

from colibrid.common.errors import GpuError
from colibrid.gpu.driver import KernelCall, find_gpus

# A thread finds 8 words of input at [%rd1], and leaves its results there.
KERNEL = """
.version 7.0
.target sm_80
.address_size 64
.visible .entry probe(
\t.param .u64 probe_param_0
)
{{
    .reg .b32 %r<16>; .reg .b64 %rd<4>; .reg .pred %p<2>;
    .shared .align 4 .b8 cells[256];
    ld.param.u64 %rd1, [probe_param_0];
    mov.u32 %r15, %tid.x;
    mul.wide.u32 %rd2, %r15, 32;
    add.s64 %rd1, %rd1, %rd2;
    ld.global.v4.u32 {{%r0, %r1, %r2, %r3}}, [%rd1];
    ld.global.v4.u32 {{%r4, %r5, %r6, %r7}}, [%rd1+16];
    {body}
    st.global.v4.u32 [%rd1], {{%r0, %r1, %r2, %r3}};
    ret;
}}
"""


def run(body, words):
    gpu = find_gpus()[0]
    words = np.ascontiguousarray(words, np.uint32)
    try:
        address = gpu.allocate(words.nbytes)
        gpu.upload(address, words.ctypes.data, words.nbytes)
        kernel = gpu.kernel(gpu.load(KERNEL.format(body=body).encode()), "probe")
        graph = gpu.capture([KernelCall(kernel, (1, 1, 1), len(words), [address])])
        gpu._call("cuGraphLaunch", graph, gpu.stream)
        gpu.download(words.ctypes.data, address, words.nbytes)
        gpu.wait()
        gpu.free(address)
    finally:
        gpu.close()
    return words[:, :4].view(np.int32)


@pytest.mark.parametrize("k", [16, 32])
def test_mma_has_the_manuals_fragments(k):
    """Its sections on the fragments of m16n8k16 and m16n8k32 give each element's row and column, by lane and index."""
    if find_gpus()[0].capability < (8, 0):
        pytest.skip("this card has no such instruction")
    random = np.random.default_rng(k)
    a, b = random.integers(-128, 128, (16, k), np.int8), random.integers(-128, 128, (k, 8), np.int8)
    fragments = np.zeros((32, 32), np.int8)
    expected = np.zeros((32, 4), np.int32)
    for lane in range(32):
        group_id, thread_id = lane >> 2, lane % 4
        for i in range(k // 2):
            row = group_id if 0 <= i < 4 or 8 <= i < 12 else group_id + 8
            fragments[lane, i] = a[row, thread_id * 4 + (i & 3) + (16 if i >= 8 else 0)]
        for i in range(k // 4):
            fragments[lane, 16 + i] = b[thread_id * 4 + (i & 3) + (16 if i >= 4 else 0), group_id]
        for i in range(4):
            row, column = group_id if i < 2 else group_id + 8, thread_id * 2 + (i & 1)
            expected[lane, i] = 1000 + a[row].astype(int) @ b[:, column]
    factors = "{%r0, %r1, %r2, %r3}, {%r4, %r5}" if k == 32 else "{%r0, %r1}, {%r4}"
    operands = f"{{%r0, %r1, %r2, %r3}}, {factors}, {{%r8, %r8, %r8, %r8}}"
    body = f"mov.u32 %r8, 1000; mma.sync.aligned.m16n8k{k}.row.col.s32.s8.s8.s32 {operands};"
    assert (run(body, fragments.view(np.uint32)) == expected).all()


def test_a_butterfly_shuffle_reads_the_lane_that_differs_by_the_mask():
    words = np.arange(64).repeat(8).reshape(64, 8)
    found = run("shfl.sync.bfly.b32 %r0, %r0, 16, 31, -1; shfl.sync.bfly.b32 %r1, %r0, 3, 31, -1;", words)
    assert (found[:, :2] == np.arange(64)[:, None] ^ [16, 19]).all()


def test_prmt_picks_bytes_and_spreads_signs():
    words = [[0x33221100, 0xF7665544, picks, 0, 0, 0, 0, 0] for picks in (0x3210, 0x0527, 0x8F10)]
    found = run("prmt.b32 %r0, %r0, %r1, %r2;", words)
    assert found[:, 0].view(np.uint32).tolist() == [0x33221100, 0x005522F7, 0x00FF1100]


@pytest.mark.usefixtures("emulator")
def test_a_kernel_that_lacks_a_barrier_goes_wrong():
    write = "mov.u32 %r9, cells; mad.lo.s32 %r10, %r15, 4, %r9; st.shared.u32 [%r10], %r15;"
    read = "xor.b32 %r11, %r15, 32; mad.lo.s32 %r10, %r11, 4, %r9; ld.shared.u32 %r0, [%r10];"
    words = np.zeros((64, 8))
    assert (run(f"{write} bar.sync 0; {read}", words)[:, 0] == np.arange(64) ^ 32).all()
    assert (run(f"{write} {read}", words)[:, 0] != np.arange(64) ^ 32).any()


@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("ld.global.u32 %r0, [%rd1+32];", "ILLEGAL_ADDRESS"),
        ("ld.global.u32 %r0, [%rd1+2];", "MISALIGNED_ADDRESS"),
        ("ld.shared.u32 %r0, [cells+256];", "ILLEGAL_ADDRESS"),
        ("setp.lt.u32 %p1, %r15, 5; @%p1 bra skip; shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; skip:", "LAUNCH_FAILED"),
    ],
)
def test_it_refuses_what_a_card_might_get_away_with(body, error):
    with pytest.raises(GpuError, match=error):
        run(body, np.zeros((32, 8)))
