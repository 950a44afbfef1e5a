"""Stands in for conftest.py under the emulator, which is slow and can't start other Arm programs."""

import pytest
from hypothesis import HealthCheck, settings

from colibri_kernels.cpu.pool import Pool

settings.register_profile(
    "emulated", derandomize=True, deadline=None, database=None, max_examples=6, suppress_health_check=list(HealthCheck)
)
settings.load_profile("emulated")


@pytest.fixture(scope="session")
def pool():
    with Pool(2) as pool:
        yield pool
