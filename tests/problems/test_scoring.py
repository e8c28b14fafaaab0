"""Scores of a whole set: equal to one plain call of the loss, in the memory of a few rows."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from scipy import special
from sklearn import metrics

import jaxrace
from jaxrace import Problem, problems, sweep
from jaxrace._compiler.compat import SAFE_SUMS

# The number of rows is a prime, so the last chunk is never full.
ROWS, TIME, WIDTH, WORDS = 1009, 6, 16, 50
RANDOM = np.random.default_rng(0)
TEXT = {
    "x": RANDOM.integers(WORDS, size=(ROWS, TIME), dtype=np.int32),
    "y": RANDOM.integers(WORDS, size=(ROWS, TIME), dtype=np.int32),
    # Later rows hold more tokens, so a mean of the chunks' means is far off.
    "mask": RANDOM.random((ROWS, TIME)) < np.linspace(0.05, 1, ROWS)[:, None],
}
WEIGHTS = {
    "embed": RANDOM.normal(size=(WORDS, WIDTH)),
    "layers": RANDOM.normal(size=(2, WIDTH, WIDTH)) / 4,
    "out": RANDOM.normal(size=(WIDTH, WORDS)) / 4,
}
LOGITS_BYTES = ROWS * TIME * WORDS * 4
xent = optax.softmax_cross_entropy_with_integer_labels


def compiled(function, *arguments):
    """The function's value, and the bytes of temporary memory that it took."""
    program = jax.jit(function).lower(*arguments).compile()
    return jax.device_get(program(*arguments)), program.memory_analysis().temp_size_in_bytes


def score(loss, params=WEIGHTS, data=TEXT):
    """Checks the score against one plain call, and gives its memory."""
    problem = Problem.from_data(loss, params, data, batch_size=8)
    value, memory = compiled(Problem.loss, problem, problem.start)
    expected = float(jax.jit(loss, compiler_options=SAFE_SUMS)(problem.start, problem.data))
    assert value == pytest.approx(expected, rel=2e-5, abs=1e-6)
    return memory


def logits(p, batch, body=lambda p, h: jnp.tanh(h @ p["layers"][0])):
    return body(p, p["embed"][batch["x"]]) @ p["out"]


def token_loss(p, batch, **body):
    losses = xent(logits(p, batch, **body), batch["y"])
    return jnp.sum(losses * batch["mask"]) / jnp.sum(batch["mask"])


def attention(p, h):
    mask = jnp.broadcast_to(jnp.tri(TIME, dtype=bool), (len(h), 2, TIME, TIME))

    def layer(h, w):
        q = (h @ w).reshape(len(h), TIME, 2, -1)
        return h + jax.nn.dot_product_attention(q, q, q, mask=mask).reshape(h.shape), None

    return lax.scan(jax.checkpoint(layer), h, p["layers"])[0]


def recurrent(p, h):
    def cell(carry, x):
        count, state = carry
        state = jnp.tanh(x + state @ p["layers"][0]) / (1 + count)
        return (count + 1, state), state

    start = 0, jnp.zeros((len(h), WIDTH), h.dtype)
    (count, _), states = lax.scan(cell, start, h.swapaxes(0, 1), reverse=True)
    return states.swapaxes(0, 1) * count


def convolution(p, h):
    h = lax.conv_general_dilated(h, p["layers"], [1], "SAME", None, None, ("NWC", "WIO", "NWC"))
    return lax.reduce_window(h, -jnp.inf, lax.max, (1, 2, 1), (1, 1, 1), "SAME")


def time_major(p, h):
    flat = jnp.tanh(h.swapaxes(0, 1).reshape(-1, WIDTH) @ p["layers"][0])
    return (flat + jnp.arange(len(flat))[:, None] / ROWS).reshape(TIME, -1, WIDTH).swapaxes(0, 1)


@jax.custom_vjp
def halved_gradient(x):
    return x


halved_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))

ROW_WISE = {
    "attention": attention,
    "recurrent": recurrent,
    "convolution": convolution,
    "time_major": time_major,
    "merged": lambda p, h: jax.nn.gelu(h.reshape(-1, WIDTH) @ p["layers"][1]).reshape(h.shape),
    "custom": lambda p, h: jax.jit(halved_gradient)(jax.nn.relu(h)),
    "layer_norm": lambda p, h: jax.nn.standardize(h),
    "along_time": lambda p, h: jnp.roll(jnp.sort(h.cumsum(1), 1)[:, ::-1], 1, 1) / TIME,
    "pieces": lambda p, h: jnp.stack(jnp.split(h, 2, -1)[::-1], -1).reshape(h.shape),
    "padded": lambda p, h: jnp.pad(h, ((0, 0), (1, 0), (0, 0)))[:, :-1].at[:, 2].add(h[:, 0]),
    "each_alone": lambda p, h: jax.vmap(lambda x: x.at[x[:, 0].argmax()].set(x[x[0].argmin() % 2]))(
        h
    ),
    "inner_gradient": lambda p, h: jax.vmap(jax.grad(lambda x: jnp.sin(x @ p["out"]).sum()))(h),
    "counted_loop": lambda p, h: lax.fori_loop(0, 2, lambda i, x: jnp.sin(x @ p["layers"][i]), h),
    "length": lambda p, h: h * (len(h) / ROWS) + (len(h) > 500),
    "position": lambda p, h: h * jnp.linspace(0, 1, len(h))[:, None, None],
    "spectrum": lambda p, h: jnp.fft.fft(h).real / 4 + lax.top_k(h, 1)[0],
}
MIXING = {
    "batch_norm": lambda p, h: jax.nn.standardize(h, axis=0),
    "sorted": lambda p, h: jnp.sort(h, axis=0),
    "running": lambda p, h: h.cumsum(0) / ROWS,
    "reversed": lambda p, h: h + h[::-1],
    "rolled": lambda p, h: jnp.roll(h, 1, 0),
    "shifted": lambda p, h: lax.pad(h, 0.0, [(1, -1, 0), (0, 0, 0), (0, 0, 0)]),
    "first_row": lambda p, h: h - h[0],
    "permuted": lambda p, h: h[jnp.arange(len(h)) * 7 % len(h)],
    "scrambled": lambda p, h: h.reshape(TIME, -1, WIDTH).swapaxes(0, 1),
    "pairwise": lambda p, h: jnp.einsum("ab,btw->atw", h[:, 0] @ h[:, 1].T, h) / ROWS,
    "pooled": lambda p, h: lax.reduce_window(h, 0.0, lax.add, (3, 1, 1), (1, 1, 1), "SAME"),
    "scan_of_rows": lambda p, h: lax.scan(lambda c, x: (c / 2 + x, c), h[0], h)[1],
    "mean_in_scan": lambda p, h: lax.scan(lambda c, _: (c - c.mean(0) / 2, None), h, length=2)[0],
    "noise": lambda p, h: h + jax.random.normal(jax.random.key(0), h.shape),
    "branch": lambda p, h: lax.cond(h.sum() > 0, jnp.sin, jnp.cos, h),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_a_model_that_treats_rows_alone_runs_in_chunks(name):
    assert score(lambda p, batch: token_loss(p, batch, body=ROW_WISE[name])) < LOGITS_BYTES / 3


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_rows_is_still_exact(name):
    score(lambda p, batch: token_loss(p, batch, body=MIXING[name]))


def picked(z, y, arange):
    z = jax.nn.log_softmax(z).reshape(-1, WORDS)
    return -z[arange(len(z)), y.ravel()].mean()


def auc(z, batch):
    is_positive = batch["mask"][:, 0][jnp.argsort(z.mean((1, 2)))]
    return jnp.cumsum(~is_positive) @ is_positive / (is_positive.sum() * (~is_positive).sum())


def f1(z, batch):
    said = z[..., 0] > z[..., 1]
    return 2 * jnp.sum(said & batch["mask"]) / (said.sum() + batch["mask"].sum())


def confusion(z, batch):
    said, truth = jax.nn.one_hot(z.argmax(-1) % 3, 3), jax.nn.one_hot(batch["y"] % 3, 3)
    table = jnp.einsum("nta,ntb->ab", said, truth)
    return jnp.mean(jnp.diag(table) / table.sum(0))


REDUCTIONS = {
    "perplexity": lambda z, b: jnp.exp(xent(z, b["y"]).mean(where=b["mask"])),
    "weights_first": lambda z, b: jnp.sum(b["mask"] / b["mask"].sum() * xent(z, b["y"])),
    "divided_first": lambda z, b: jnp.sum(xent(z, b["y"]) / len(z)),
    "one_hot": lambda z, b: optax.softmax_cross_entropy(z, jax.nn.one_hot(b["y"], WORDS)).mean(),
    "arange": lambda z, b: picked(z, b["y"], jnp.arange),
    "numpy_arange": lambda z, b: picked(z, b["y"], np.arange),
    "rmse": lambda z, b: jnp.sqrt(optax.squared_error(z, jnp.ones_like(z)).mean()),
    "deviation": lambda z, b: z.std(),
    "soft_maximum": lambda z, b: jax.nn.logsumexp(z),
    "extremes": lambda z, b: (-1 - z**2).max() + (1 + z**2).min(),
    "all_and_any": lambda z, b: 2.0 * (z > -99).all() + (z > 99).any() + 4 * (z > 0).any(),
    "median": lambda z, b: jnp.median(xent(z, b["y"]).mean(1)),
    "hinge": lambda z, b: optax.losses.multiclass_hinge_loss(z[:, 0], b["y"][:, 0]).mean(),
    "auc": auc,
    "f1": f1,
    "confusion": confusion,
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_any_reduction_is_exact_in_chunks(name):
    assert score(lambda p, batch: REDUCTIONS[name](logits(p, batch), batch)) < LOGITS_BYTES / 3


def test_indices_that_only_look_like_a_count_are_followed():
    score(lambda p, b: picked(logits(p, b), b["y"], lambda n: np.arange(n)[::-1]))
    score(lambda p, b: picked(logits(p, b), b["y"], lambda n: jnp.arange(n) - 1))


@pytest.mark.parametrize("seed", range(12))
def test_generated_models_and_reductions_equal_one_plain_call(seed):
    random = np.random.default_rng(seed)
    layers = ROW_WISE if seed % 2 else ROW_WISE | MIXING
    chosen = random.choice(list(layers), 3)
    # A count can change by one where two logits differ by rounding.
    reductions = random.choice([r for r in REDUCTIONS if r not in ("auc", "f1", "confusion")], 2)
    rows = random.integers(500, ROWS)

    def body(p, h):
        for name in chosen:
            h = layers[name](p, h)
        return h

    def loss(p, batch):
        terms = [REDUCTIONS[name](logits(p, batch, body), batch) for name in reductions]
        return abs(terms[0]) + abs(terms[1]) + 1e-3 * optax.tree.norm(p, squared=True)

    score(loss, data={name: column[:rows] for name, column in TEXT.items()})


def test_scores_equal_scikit_learns():
    named = {name: lambda p, b, f=REDUCTIONS[name]: f(logits(p, b), b) for name in ("auc", "f1")}
    scores = Problem.from_data(token_loss, WEIGHTS, TEXT, batch_size=8, metrics=named).evaluate(
        WEIGHTS
    )
    z = np.tanh(WEIGHTS["embed"][TEXT["x"]] @ WEIGHTS["layers"][0]) @ WEIGHTS["out"]
    mask = TEXT["mask"]
    expected = {
        "loss": metrics.log_loss(TEXT["y"][mask], special.softmax(z[mask], axis=-1)),
        "auc": metrics.roc_auc_score(mask[:, 0], z.mean((1, 2))),
        "f1": metrics.f1_score(mask.ravel(), (z[..., 0] > z[..., 1]).ravel()),
    }
    assert scores == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "body", [attention, recurrent, lambda p, h: h], ids=["attention", "rnn", "bigram"]
)
def test_scoring_a_language_model_takes_less_memory_than_a_training_step(body):
    def loss(p, batch):
        return token_loss(p, batch, body=body)

    def accuracy(p, batch):
        return jnp.mean(logits(p, batch, body).argmax(-1) == batch["y"], where=batch["mask"])

    data = {name: np.tile(column, (20, 1)) for name, column in TEXT.items()}
    problem = Problem.from_data(
        loss, WEIGHTS, data, batch_size=128, split=(0.2, 0.4, 0.4), metrics={"accuracy": accuracy}
    )
    batch = jax.tree.map(lambda column: column[:128], problem.data)
    training = compiled(jax.grad(loss), problem.start, batch)[1]
    assert compiled(Problem.evaluate, problem, problem.start)[1] <= training


def test_an_equinox_model_runs_in_chunks():
    keys = jax.random.split(jax.random.key(0), 5)
    model = (
        eqx.nn.Embedding(WORDS, WIDTH, key=keys[0]),
        eqx.nn.Conv1d(WIDTH, WIDTH, 3, padding=1, key=keys[1]),
        eqx.nn.GRUCell(WIDTH, WIDTH, key=keys[2]),
        eqx.nn.MultiheadAttention(2, WIDTH, key=keys[3]),
        eqx.nn.MLP(WIDTH, WORDS, WIDTH, 1, key=keys[4]),
    )
    params, rest = eqx.partition(model, eqx.is_inexact_array)

    def loss(params, batch):
        embed, convolve, cell, attend, mlp = eqx.combine(params, rest)

        def one(tokens):
            h = convolve(jax.vmap(embed)(tokens).T).T
            h = lax.scan(lambda state, x: (cell(x, state),) * 2, jnp.zeros(WIDTH), h)[1]
            return jax.vmap(mlp)(attend(h, h, h))

        return xent(jax.vmap(one)(batch["x"]), batch["y"]).mean()

    assert score(loss, params) < LOGITS_BYTES / 3


def test_flax_models_run_in_chunks():
    try:
        from flax import linen, nnx
    except (ImportError, AttributeError):
        pytest.skip("Flax lags behind the newest JAX.")

    class Linen(linen.Module):
        @linen.compact
        def __call__(self, x):
            h = linen.Conv(WIDTH, (3,))(linen.Embed(WORDS, WIDTH)(x))
            h = linen.RNN(linen.LSTMCell(WIDTH))(linen.max_pool(h, (2,), padding="SAME"))
            h = linen.MultiHeadAttention(2)(linen.LayerNorm()(h), mask=linen.make_causal_mask(x))
            return linen.Dense(WORDS)(linen.GroupNorm(2)(h))

    variables = jax.jit(Linen().init)(jax.random.key(0), TEXT["x"][:1])
    memory = score(lambda p, b: xent(Linen().apply(p, b["x"]), b["y"]).mean(), variables)
    assert memory < LOGITS_BYTES / 3

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Embed(WORDS, WIDTH, rngs=rngs),
        nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs),
        nnx.RMSNorm(WIDTH, rngs=rngs),
        nnx.Linear(WIDTH, WORDS, rngs=rngs),
    )
    assert score(lambda m, b: xent(m(b["x"]), b["y"]).mean(), model) < LOGITS_BYTES / 3


def test_derivatives_keep_their_custom_rules_under_vmap_with_traced_data():
    def loss(scale, p, batch):
        return token_loss(p, batch, body=lambda p, h: scale * halved_gradient(h))

    def chunked(scale, p, mask):
        data = TEXT | {"mask": mask}
        return Problem.from_data(lambda *a: loss(scale, *a), p, data, batch_size=8).loss(p)

    def plain(scale, p, mask):
        return loss(scale, p, TEXT | {"mask": mask})

    masks = np.float32([TEXT["mask"], ~TEXT["mask"]])
    got, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(f, (0, 1, 2)), (None, None, 0)))(0.5, WEIGHTS, masks)
        for f in (chunked, plain)
    )
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-7)


def test_a_run_is_differentiable_in_both_modes(x64):
    problem = Problem.from_data(token_loss, WEIGHTS, TEXT, batch_size=8)

    @jax.jit
    def last(rate):
        return jaxrace.run(problem, jaxrace.sgd(rate), jax.random.key(0), steps=2).loss[-1]

    slope = float(last(0.5 + 1e-6) - last(0.5 - 1e-6)) / 2e-6
    assert jax.grad(last)(0.5) == pytest.approx(slope, rel=1e-6)
    assert jax.jacfwd(last)(0.5) == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize(
    ("dtype", "total", "tolerance"),
    [
        (np.float64, jnp.sum, 1e-14),
        (np.float32, jnp.sum, 1e-6),
        (jnp.bfloat16, lambda x: lax.reduce_sum(x, (0, 1)), 2**-8),
        (jnp.bfloat16, lambda x: jnp.vdot(x, jnp.ones_like(x)), 2**-8),
    ],
)
def test_thousands_of_chunks_lose_no_digits(dtype, total, tolerance):
    def loss(p, x):
        return total(jnp.tile(x[:, None] * p, (1, 8192)))

    with jax.enable_x64(dtype is np.float64):
        tenth = np.array(0.1, dtype)
        problem = Problem.from_data(loss, tenth, np.ones(10007, dtype), batch_size=2)
        assert problem.loss(tenth) == pytest.approx(float(tenth) * 8192 * 10007, rel=tolerance)


@pytest.mark.parametrize("row", [0, 995, ROWS - 1])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_one_bad_row_shows_in_the_score(row, value):
    def loss(p, x):
        return jnp.where(x[:, None] == row, p, jnp.ones(1000)).mean()

    problem = Problem.from_data(loss, 1.0, np.arange(ROWS), batch_size=8)
    np.testing.assert_equal(float(problem.loss(value)), value)


def test_a_loss_that_prints_does_so_once():
    seen = []

    def loss(p, batch):
        jax.debug.callback(seen.append, batch["mask"].sum(), ordered=True)
        return token_loss(p, batch)

    Problem.from_data(loss, WEIGHTS, TEXT, batch_size=8).loss(WEIGHTS)
    jax.effects_barrier()
    assert seen == [TEXT["mask"].sum()]


def test_small_problems_get_no_loop_and_large_ones_share_one_forward_pass():
    small = problems.digits_mlp()
    params = jax.eval_shape(small.initial, jax.random.key(0))[0]
    assert "scan" not in str(jax.make_jaxpr(small.evaluate)(params))

    named = {"f1": lambda p, batch: f1(logits(p, batch), batch)}
    large = Problem.from_data(token_loss, WEIGHTS, TEXT, batch_size=8, metrics=named)
    assert jax.jit(Problem.evaluate).lower(large, WEIGHTS).as_text().count("stablehlo.tanh") == 1


def test_a_race_compiles_once_yet_sees_an_edit_inside_a_jitted_metric(compiles):
    settings = {"scale": 1.0}
    scaled = jax.jit(lambda p, batch: settings["scale"] * token_loss(p, batch))

    def final():
        problem = Problem.from_data(token_loss, WEIGHTS, TEXT, batch_size=8, metrics={"m": scaled})
        data = jaxrace.race(problem, jaxrace.sgd(0.1), steps=2, record=1).data
        return (data["m"] / data["loss"]).values.ravel()[-1]

    assert final() == pytest.approx(1)
    compiles.clear()
    final()
    assert not compiles
    settings["scale"] = 3.0
    assert final() == pytest.approx(3)


def test_fewer_sets_and_metrics_can_be_scored():
    problem = problems.tiny_transformer()
    params, _ = jax.jit(problem.initial)(jax.random.key(0))
    fewer = dataclasses.replace(problem, scored={"val_": problem.scored["val_"]}, metrics=())
    expected = float(jax.jit(problem.evaluate)(params)["val_loss"])
    assert jax.jit(fewer.evaluate)(params) == pytest.approx({"val_loss": expected}, rel=1e-6)


def test_rare_positives_decide_the_ranking_at_any_batch_size():
    labels = np.zeros(10_000, np.float32)
    labels[RANDOM.choice(10_000, 34, replace=False)] = 1
    rates = [0.3, 1.0, 3.0, 10.0, 30.0]

    def loss(bias, y):
        return optax.sigmoid_binary_cross_entropy(bias, y).mean()

    # Training sees no positive, so one step moves the bias from 0 to -rate / 2.
    expected = [np.mean(np.logaddexp(0, -rate / 2) + labels * rate / 2) for rate in rates]
    for batch_size in 64, 512:
        problem = Problem.from_data(
            loss, 0.0, np.zeros(1000, np.float32), split={"val": labels}, batch_size=batch_size
        )
        result = jaxrace.race(problem, sweep(jaxrace.sgd, learning_rate=rates), steps=1)
        np.testing.assert_allclose(result.data["val_loss"].sel(step=1).squeeze(), expected, 1e-5)
        assert result.best() == {"learning_rate": 10.0}
