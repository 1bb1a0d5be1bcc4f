"""Settings shared by all tests."""

import os

import torch
from hypothesis import HealthCheck, settings

# Triton reads this when a kernel is defined, so it is set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "sanitizer: a small set that reaches every kernel, for compute-sanitizer")
    config.addinivalue_line("markers", "pretrained: downloads pretrained weights")
    # NumPy warns of the infinities and NaN that kernels handle on purpose.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")
