import importlib.util
import os
import sys
from pathlib import Path

# Tests run in several processes, which must share a card, and find the package uninstalled too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(Path(__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]
)

import jax
import matplotlib
import pytest
from hypothesis import HealthCheck, settings

matplotlib.use("Agg")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The tests' own loops must be exact enough to judge by, as a card's products by default are not.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")

# These tests need the CUDA plugin, and have a target of their own.
collect_ignore = [] if os.getenv("JAXRACE_GPU_COMPILE") else ["gpu_compile"]

# A borrowed machine with a card may lack these, and have no way to install them.
MISSING = {
    x
    for x in ("h5netcdf", "ipywidgets", "optuna", "tensorboardX")
    if not importlib.util.find_spec(x)
}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ImportError as error:
        if names := [name for name in MISSING if name in str(error)]:
            pytest.skip(f"needs {names[0]}")
        raise


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")


@pytest.fixture
def cpu():
    """For tests of the CPU's own plans, and those that compare bits with a process on the CPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def _compile_log():
    log = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            log.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return log


@pytest.fixture
def compiles(_compile_log):
    """A list that grows by one whenever XLA compiles. Clear it before the part that counts."""
    _compile_log.clear()
    return _compile_log
