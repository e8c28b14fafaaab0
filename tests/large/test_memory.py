import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from race.helpers import as_on_a_card, runs_last_path

import jaxrace
from jaxrace import Problem, log_grid, race, sweep
from jaxrace._options import as_bytes


def needs(*arguments, **options):
    """The most that a call of one of the race's loops takes, by XLA's count."""
    analyses = (x.memory_analysis() for x in jaxrace.plan(*arguments, **options).compile())
    return max(
        x.temp_size_in_bytes + x.argument_size_in_bytes + x.output_size_in_bytes for x in analyses
    )


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GB", 2e9),
        ("2 gb", 2e9),
        (" 1.5GiB", 1.5 * 2**30),
        ("512M", 512e6),
        ("1e6", 1e6),
        (2e9, 2e9),
        (np.int64(7), 7),
    ],
)
def test_sizes_as_people_write_them(text, size):
    assert as_bytes(text) == size


@pytest.mark.parametrize("path", [runs_last_path, as_on_a_card])
def test_tiles_shrink_to_what_the_compiled_program_really_needs(path):
    def f(p):  # a tiny state, and a megabyte on the way
        return jnp.sort(jnp.sin(p[0] * jnp.arange(2.0**16)) + p[1]).mean()

    problem, entry = (
        Problem.from_function(f, (1e-5, 0.0)),
        sweep(optax.sgd, learning_rate=log_grid(1e-14, 1e-12, 32)),
    )
    with path():
        free, bounded = (race(problem, entry, steps=1, memory=memory) for memory in (None, "8MB"))
        assert needs(problem, entry, steps=1, memory="8MB") <= 8e6 < needs(problem, entry, steps=1)
    np.testing.assert_allclose(bounded.data["loss"], free.data["loss"], rtol=1e-4)


def test_working_memory_does_not_grow_with_the_race(cpu):
    def working(rates, seeds, steps):
        entry = sweep(optax.sgd, learning_rate=log_grid(10, 100, rates))
        settings = {"steps": steps, "seeds": seeds, "record": 1}
        return needs(jaxrace.problems.rosenbrock(noise=1), entry, **settings)

    assert max(working(200_000, 1, 100), working(1, 200_000, 100), working(1, 1, 10**9)) < 64e6


def test_one_run_that_cannot_fit_is_refused_at_once_with_its_size(compiles):
    problem = Problem.from_function(jnp.sum, lambda key: jax.random.normal(key, (10**9,)))
    with pytest.raises(MemoryError, match=r"One run needs at least 24\.0 GB.*2\.0 GB"):
        race(problem, optax.adam(0.1), steps=1, memory="2GB")
    assert not compiles
