"""Quantised checkpoints whose scales lie apart, through a real daemon, against the CPU's bits."""

from tests.gpu.test_families import daemon, has_the_cpus_bits
from tests.support.gpt_oss import write_stacks
from tests.support.small_floats import write_quantised

__all__ = ["daemon"]  # a fixture


def test_interleaved_stacks_of_nvfp4_and_mxfp8_in_place_and_pulled(daemon, tmp_path):
    folder = write_stacks(tmp_path / "stacks")
    has_the_cpus_bits(daemon, folder)
    daemon.colibrid("pull", folder, "--name=pulled-stacks")
    has_the_cpus_bits(daemon, "pulled-stacks")


def test_pack_quantized_int4(daemon, tmp_path):
    write_quantised(tmp_path / "packed", "int4")
    has_the_cpus_bits(daemon, tmp_path / "packed")
