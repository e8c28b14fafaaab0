"""Every optimizer in optax races as it is, and equals a plain loop that calls it as optax says."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib
from race.helpers import losses, rosenbrock

import jaxrace
from jaxrace import Problem, Sweep, _random, race, sweep
from jaxrace._budgets import Budgets
from jaxrace._compiler.grouping import Brief, trace_entry, trace_problems
from jaxrace._compiler.trace import Afresh

STEPS = 6
START = {"w": np.array([[0.5, -1.0], [1.5, 0.3]]), "b": np.array([0.7, -0.4])}


def f(p):
    return jnp.sum((p["w"] @ np.array([1.0, 2.0]) + p["b"] - 1) ** 2) + 0.1 * jnp.sum(p["w"] ** 4)


def find_optimizers():
    """Factories that take a rate, wrap another optimizer, or are defined as whole optimizers."""
    for module in (optax, contrib):
        for name, factory in vars(module).items():
            if not inspect.isfunction(factory) or name.startswith(("_", "scale_by")):
                continue
            signature = inspect.signature(factory)
            is_transformation = "GradientTransformation" in str(signature.return_annotation)
            takes = {"learning_rate", "base_optimizer", "fast_optimizer", "optimizer"}
            is_alias = factory.__module__.endswith(".alias")
            if is_alias or (
                takes & set(signature.parameters)
                and (is_transformation or "learning_rate" in signature.parameters)
            ):
                yield name, factory


FACTORIES = dict(find_optimizers())
REFUSED = {"dpsgd"}
pytestmark = pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
REQUIRED = {
    "learning_rate": 0.02,
    "base_optimizer": optax.sgd(0.02),
    "fast_optimizer": optax.sgd(0.02),
    "optimizer": optax.sgd(0.02),
    "adv_optimizer": optax.chain(contrib.normalize(), optax.sgd(0.05)),
    "sync_period": 4,
    "slow_step_size": 0.5,
    "key": 0,
    "seed": 0,
    "freeze_mask": {"w": False, "b": True},
    "l2_norm_clip": 1.0,
    "noise_multiplier": 1.0,
    "max_learning_rate": 0.5,
}
EXTRAS = {
    "lbfgs": ("value", "grad", "value_fn"),
    "polyak_sgd": ("value",),
    "momo": ("value",),
    "momo_adam": ("value",),
    "sophia": ("obj_fn",),
    "opaque sam": ("grad_fn",),
    "backtracking": ("value", "grad", "value_fn"),
    "plateau": ("value",),
}
OTHERS = {
    "opaque sam": lambda: contrib.sam(optax.sgd(0.02), optax.sgd(0.05), opaque_mode=True),
    "backtracking": lambda: optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9)),
    "plateau": lambda: optax.chain(
        optax.adam(0.1), contrib.reduce_on_plateau(patience=1, rtol=0.9)
    ),
    "injected": lambda: optax.inject_hyperparams(optax.adam)(0.02),
    "if finite": lambda: optax.apply_if_finite(optax.adam(0.02), 3),
    "partition": lambda: optax.partition(
        {"a": optax.adam(0.1), "z": optax.set_to_zero()}, {"w": "a", "b": "z"}
    ),
    "flatten": lambda: optax.flatten(optax.adam(0.02)),
}


def arguments_of(factory):
    parameters = inspect.signature(factory).parameters.items()
    wanted = (
        name for name, p in parameters if p.default is p.empty or name in ("key", "learning_rate")
    )
    return {name: REQUIRED[name] for name in wanted if name in REQUIRED}


def build(name):
    return OTHERS[name]() if name in OTHERS else FACTORIES[name](**arguments_of(FACTORIES[name]))


def with_race_keys(state):
    """The state with its keys mixed with seed 0, through jax.random alone."""

    def mix(path, leaf):
        if "key" not in jax.tree_util.keystr(path[-1:]):
            return leaf
        first = jax.random.fold_in(jax.random.key(0), _random.Stream.OPTIMIZER)
        return functools.reduce(jax.random.fold_in, jax.random.key_data(leaf), first)

    return jax.tree.map_with_path(mix, state)


def by_hand(name, optimizer):
    params = jax.tree.map(jnp.asarray, START)
    is_lookahead = name == "lookahead"
    params = optax.LookaheadParams.init_synced(params) if is_lookahead else params

    def step(carry, _):
        params, state = carry
        value, grad = jax.value_and_grad(f)(params.fast if is_lookahead else params)
        offer = {
            "value": value,
            "grad": grad,
            "value_fn": f,
            "obj_fn": f,
            "grad_fn": lambda p, _: jax.grad(f)(p),
        }
        updates, state = optimizer.update(
            grad, state, params, **{k: offer[k] for k in EXTRAS.get(name, ())}
        )
        params = optax.apply_updates(params, updates)
        if name.startswith("schedule_free"):
            return (params, state), f(contrib.schedule_free_eval_params(state, params))
        if name == "sam":
            return (params, state), jnp.where(
                state.steps_since_sync == 0, f(params), f(state.cache)
            )
        return (params, state), f(params.slow if is_lookahead else params)

    carry, found = (params, with_race_keys(optimizer.init(params))), []
    step = jax.jit(step)
    for _ in range(STEPS):
        carry, loss = step(carry, None)
        found.append(loss)
    return found


NAMES = [*sorted(FACTORIES.keys() - REFUSED), *OTHERS]


def test_the_walk_finds_the_optimizers():
    assert {
        "adam",
        "lbfgs",
        "lookahead",
        "muon",
        "sam",
        "schedule_free",
        "dog",
        "mechanize",
    } <= set(FACTORIES)
    assert len(FACTORIES) > 40


@pytest.mark.parametrize("first", range(0, len(NAMES), 8))
def test_each_optimizer_equals_a_plain_loop_and_compiles_once(first, x64, compiles):
    names = NAMES[first : first + 8]
    result = race(
        Problem.from_function(f, START), {name: build(name) for name in names}, steps=STEPS
    )
    for name in names:
        expected = by_hand(name, build(name))
        assert np.isfinite(expected).all(), name
        np.testing.assert_allclose(
            losses(result, name)[0, 0, 1:], expected, rtol=1e-5, err_msg=name
        )
    entries = {name: build(name) for name in names}
    compiles.clear()
    race(Problem.from_function(f, START), entries, steps=STEPS)
    assert not compiles


# optax branches on these in Python, or uses them as shapes.
STATIC = {
    "adafactor": {"min_dim_size_to_factor"},
    "galore": {"rank"},
    "lbfgs": {"memory_size"},
    "lookahead": {"sync_period"},
    "mechanize": {"num_betas"},
    "muon": {"ns_steps"},
    "sam": {"sync_period"},
}


@pytest.mark.parametrize("name", sorted(FACTORIES.keys() - REFUSED))
def test_numeric_arguments_are_traced_and_mean_what_plain_ones_do(name):
    """Behind a function of our own, optax's factory is checked as any user's would be."""
    factory, static = FACTORIES[name], STATIC.get(name, set())
    defaults = {key: p.default for key, p in inspect.signature(factory).parameters.items()}
    arguments = {**defaults, **arguments_of(factory)}
    # optax leaves out a weight decay of exactly 0.
    numbers = {k: [0.25 if v == 0 else v] for k, v in arguments.items() if type(v) in (int, float)}

    def traced_by(function):
        entry = sweep(function, **{**arguments_of(factory), **numbers})
        brief = Brief({name: entry}, Budgets.of(1, [name]), None, False, Afresh())
        problem = Sweep(lambda: Problem.from_function(f, START))
        (problems,) = trace_problems(problem, 0, None, brief)
        (group,) = trace_entry(problems, name, 0, brief)
        return len(group.hypers)

    assert traced_by(factory) == len(numbers.keys() - static)
    # Its 1 / sqrt(1 + rate²) - 1 cancels, so in float32 the check cannot tell that it agrees.
    doubted = {"learning_rate"} if name == "fromage" else set()
    assert traced_by(lambda **given: factory(**given)) == len(numbers.keys() - static - doubted)


def test_swept_arguments_equal_constant_ones(x64):
    entries = {
        "lbfgs": sweep(optax.lbfgs, memory_size=[1, 3]),
        "adafactor": sweep(optax.adafactor, learning_rate=[0.1], decay_rate=[0.5, 0.8]),
        "schedule_free_adamw": sweep(contrib.schedule_free_adamw, b1=[0.5, 0.9], warmup_steps=[3]),
    }
    result = race(Problem.from_function(f, START), entries, steps=STEPS)
    last = [
        optax.lbfgs(memory_size=3),
        optax.adafactor(0.1),
        contrib.schedule_free_adamw(warmup_steps=3),
    ]
    for name, optimizer in zip(entries, last, strict=True):
        np.testing.assert_allclose(
            losses(result, name)[1, 0, 1:], by_hand(name, optimizer), rtol=1e-5
        )


@pytest.mark.parametrize(
    "name", ["polyak_sgd", "sophia", "sam", "opaque sam", "lookahead", "schedule_free_adamw"]
)
def test_a_chain_around_an_optimizer_with_special_needs(name):
    entries = {"alone": build(name), "chained": optax.chain(optax.clip(1e9), build(name))}
    result = race(Problem.from_function(f, START), entries, steps=STEPS)
    np.testing.assert_allclose(losses(result, "chained"), losses(result, "alone"), rtol=1e-4)


@pytest.mark.filterwarnings('ignore:"seed" is deprecated')  # optax 0.2.8 both needs it and warns
def test_per_example_gradients_are_refused_with_the_reason():
    with pytest.raises(ValueError, match=r"'DP'.*per-example gradients"):
        race(Problem.from_function(f, START), {"DP": build("dpsgd")}, steps=1)


def test_an_optimizers_own_randomness_follows_the_seed():
    entry = sweep(optax.noisy_sgd, learning_rate=[0.01, 0.01], key=0)
    found = losses(race(Problem.from_function(f, START), entry, steps=3, seeds=2))[..., -1]
    assert found[0, 0] == found[1, 0] != found[0, 1]


def own_loop(optimizer, steps, reuses):
    """The losses of optax's own loop, and the gradients that it has evaluated before each."""
    taken = []

    @jax.custom_vjp
    def counted(p):
        return rosenbrock(p)

    def backward(p, scale):
        jax.debug.callback(lambda: taken.append(1))
        return (scale * jax.grad(rosenbrock)(p),)

    counted.defvjp(lambda p: (rosenbrock(p), p), backward)

    @jax.jit
    def step(params, state):
        if reuses:
            value, grad = optax.value_and_grad_from_state(counted)(params, state=state)
        else:
            value, grad = jax.value_and_grad(counted)(params)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=counted
        )
        return params + updates, state

    params = jnp.array([-1.5, 2.0])
    state, found = optimizer.init(params), [(rosenbrock(params), 0)]
    for _ in range(steps):
        params, state = step(params, state)
        jax.effects_barrier()
        found.append((rosenbrock(params), len(taken)))
    return np.array(found).T


@pytest.mark.parametrize("reuses", [True, False])
def test_gradients_are_counted_as_in_optaxs_own_loop_and_not_after_arrival(reuses, x64):
    backtracking = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(30))
    optimizer = optax.lbfgs() if reuses else backtracking
    curve, counts = own_loop(optimizer, 40, reuses)
    target = float(curve[20] + curve[19]) / 2
    entries = {"Searching": optimizer, "Adam": optax.adam(0.5), "SAM": build("opaque sam")}
    result = race(Problem.from_function(rosenbrock, (-1.5, 2.0)), entries, steps=40, target=target)
    data = result.data.isel(seed=0)
    np.testing.assert_array_equal(data["gradient_evaluations"], [counts[-1], 40, np.nan])
    assert data["steps_to_target"][0] == 20
    expected = [counts[20], data["steps_to_target"][1], np.nan]
    np.testing.assert_array_equal(data["evaluations_to_target"], expected)


def test_a_stored_gradient_is_not_free_when_the_noise_changes():
    def count(noise):
        problem = Problem.from_function(lambda p: (p**2).sum(), (1.0, 2.0), noise=noise)
        search = optax.chain(
            optax.sgd(0.1), optax.scale_by_backtracking_linesearch(5, store_grad=True)
        )
        return race(problem, search, steps=7).data["gradient_evaluations"].item()

    assert (count(0.0), count(0.01)) == (1 + 7, 2 * 7)


def test_an_error_in_update_is_the_users_to_see():
    def misshapen(grads, state, params, *, value=None, **_):
        return (-0.1 * grads if value is None else value * jnp.ones(3) * grads), state

    def miscalling(grads, state, params, *, value=None, **_):
        return (-0.1 * grads if value is None else jnp.negative(grads, value=value)), state

    for update, message in ((misshapen, "shapes"), (miscalling, "keyword argument 'value'")):
        optimizer = optax.GradientTransformationExtraArgs(lambda _: (), update)
        with pytest.raises(TypeError, match=message):
            race(jaxrace.problems.bowl(), optimizer, steps=1)


def test_a_jitted_update_races():
    adam = optax.adam(0.1)
    plain = optax.sgd(0.01)
    entries = {
        "Adam": adam,
        "Jitted": optax.GradientTransformation(adam.init, jax.jit(adam.update)),
        "Strict": optax.GradientTransformation(plain.init, jax.jit(lambda g, s, p: (-0.01 * g, s))),
        "SGD": plain,
    }
    found = losses(race(jaxrace.problems.bowl(), entries, steps=3))
    np.testing.assert_allclose(found[[1, 2]], found[[0, 3]], rtol=1e-6)


def test_a_bare_key_as_the_state_follows_the_seed_and_a_counter_is_left_alone():
    def jitter(grads, key, params=None):
        key, now = jax.random.split(key)
        return jax.random.normal(now, grads.shape), key

    def counting(grads, counts, params=None):
        return counts.astype(float), counts + 1

    bowl = jaxrace.problems.bowl(start=(0, 0))
    random = optax.GradientTransformation(lambda _: jax.random.PRNGKey(0), jitter)
    assert len(set(losses(race(bowl, random, steps=2, seeds=3))[0, :, -1])) == 3
    counter = optax.GradientTransformation(lambda _: jnp.uint32([1, 5]), counting)
    result = race(bowl, counter, steps=2, seeds=3)
    assert (result.final_params().tolist(), result.data.attrs["deterministic"]) == ([3, 11], 1)


def spy(read):
    """An optimizer that moves to whatever `read(params, **extras)` gives."""

    def update(grads, state, params, **extras):
        return read(params, **extras) - params, state

    return optax.GradientTransformationExtraArgs(lambda _: (), update)


@pytest.mark.parametrize("gradient", [None, lambda p: 2 * p])
def test_a_line_search_gets_no_cleaner_a_gradient_than_its_rivals(gradient):
    noise = jaxrace.problems.replay([[0.5, -3.0]])
    problem = Problem.from_function(
        lambda p: (p**2).sum(), (1.0, 2.0), noise=noise, gradient=gradient
    )
    entries = {
        "grad": spy(lambda p, grad, **_: grad),
        "slope": spy(lambda p, value_fn, **_: jax.grad(value_fn)(p + 1)),
        "grad_fn": spy(lambda p, grad_fn, **_: grad_fn(p + 1, 0)),
        "values": spy(lambda p, value, value_fn, **_: jnp.stack([value, value_fn(p + 1)])),
    }
    found = race(problem, entries, steps=1).data["params"][:, 0, 1]
    np.testing.assert_allclose(found, [[2.5, 1], [4.5, 3], [4.5, 3], [5, 13 - 2.5]])


def test_an_optimizer_of_your_own_can_name_its_arguments_and_its_scored_point():
    def update(grads, state, params, *, curvature):
        return -grads / curvature, params

    newton = jaxrace.adapt(
        optax.GradientTransformationExtraArgs(lambda params: params, update),
        extra_args=lambda params, value_fn, **_: {
            "curvature": jnp.diag(jax.hessian(value_fn)(params))
        },
        eval_params=lambda previous, params: (previous + params) / 2,
    )
    entries = {"alone": newton, "chained": optax.chain(optax.clip(1e9), newton)}
    result = race(jaxrace.problems.bowl(start=(2, 2)), entries, steps=2)
    np.testing.assert_allclose(losses(result)[:, 0], [[44, 11, 0]] * 2, atol=1e-6)


def test_any_choice_of_the_offered_arguments_is_met_and_others_point_to_adapt():
    def optimizer(update):
        return optax.GradientTransformationExtraArgs(lambda _: (), update)

    bowl = jaxrace.problems.bowl(start=(2, 0))
    picky = optimizer(lambda g, s, p, *, value, value_fn: (value_fn(p * 2) / value - p, s))
    assert race(bowl, picky, steps=1).final_params().tolist() == [4, 4]
    with pytest.raises(TypeError, match=r"(?s)'loss'.*value_fn.*jaxrace\.adapt"):
        race(bowl, optimizer(lambda g, s, p, *, loss: (g, s)), steps=1)


def test_a_state_that_grows_from_a_plain_zero():
    def update(grads, total, params=None):
        return -0.25 * (total + grads), total + grads

    square = Problem.from_function(lambda p: (p**2).sum(), (1.0, 2.0))
    optimizer = optax.GradientTransformation(lambda _: 0, update)
    assert race(square, optimizer, steps=2).final_params().tolist() == [-0.25, -0.5]
    assert jaxrace.run(square, optimizer, jax.random.key(0), steps=2).params.tolist() == [
        -0.25,
        -0.5,
    ]
