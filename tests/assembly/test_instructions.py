"""Every library compiles for every back end, into the instructions that make it fast."""

import re

import pytest

from colibri_kernels.cpu.backends import BACKENDS
from colibri_kernels.cpu.library import LIBRARIES
from tests.support.assembly import assembly_of, body_of, dot_products_in, own_dot_product

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def listings():
    return assembly_of(LIBRARIES)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", ["rows4_product", "rows8_product", "q4_k_product", "q6_k_product"])
def test_a_back_end_emits_its_own_dot_product_and_no_other(listings, backend, function):
    assert dot_products_in(body_of(listings[backend], function)) == own_dot_product(backend, function)


@pytest.mark.parametrize("function", ["iq1_s_product", "iq2_xxs_product", "iq3_s_product"])
def test_codebooks_are_looked_up_by_vector_instructions(listings, function):
    assert "gather" not in body_of(listings["avx512-vbmi"], function)
    assert re.search(r"\tvperm[it]2b\t", body_of(listings["avx512-vbmi"], function))
    assert "vpgatherdd" in body_of(listings["avx2"], function)
