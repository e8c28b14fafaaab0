import pytest
from study import scripted

import jaxrace


@pytest.fixture
def race(monkeypatch):
    fake = scripted.Race()
    monkeypatch.setattr("jaxrace._tuning.races.race", fake)
    return fake


@pytest.fixture(scope="session")
def classic():
    return jaxrace.compare(
        jaxrace.problems.rosenbrock(start=(-1.5, 2.0), noise=0.5),
        jaxrace.presets.classic_entries(jaxrace.log_grid(1e-4, 100, 61)),
        steps=400,
    )
