"""Settings for the tests and for the examples in docstrings."""

import importlib.util
import os
import zlib

import jax
import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, Phase, settings

import jops

os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 4)
# Accelerators would otherwise multiply float32 at a lower precision.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")

# Each new shape compiles, so examples are few and failures are not shrunk.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=20,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# Without Flax, the examples in these two cannot run.
collect_ignore = [] if importlib.util.find_spec("flax") else ["jops/nnx.py", "jops/linen.py"]


def pytest_addoption(parser):
    parser.addoption(
        "--one-in",
        type=int,
        default=1,
        help="Run the first case of each test, and a fixed sample of one in so many others.",
    )


def pytest_collection_modifyitems(config, items):
    firsts = {item.nodeid.partition("[")[0]: item for item in reversed(items)}.values()
    kept, step = set(firsts), config.getoption("one_in")
    kept.update(item for item in items if zlib.crc32(item.nodeid.encode()) % step == 0)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture(autouse=True)
def _names_for_doctests(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jops=jops)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    yield
    jax.clear_caches()
