import jax
import matplotlib
import pytest
from hypothesis import HealthCheck, settings
from race.helpers import plans

matplotlib.use("Agg")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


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


@pytest.fixture
def executions():
    """The Execution of each race in the test, in order."""
    with plans() as found:
        yield found
