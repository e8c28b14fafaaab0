"""Models as users write them. The planner was tuned on `FITTED`, and never on `UNSEEN`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrace import Problem, problems

RNG = np.random.default_rng
SPLIT = (0.9, 0.1)


def layers(*sizes):
    def init(key):
        pairs = zip(jax.random.split(key, len(sizes)), itertools.pairwise(sizes), strict=False)
        return [(jax.random.normal(k, (a, b)) / a**0.5, jnp.zeros(b)) for k, (a, b) in pairs]

    return init


def forward(params, x, activation=jnp.tanh):
    for w, b in params[:-1]:
        x = activation(x @ w + b)
    return x @ params[-1][0] + params[-1][1]


def classifier(sizes, batch_size, activation=jnp.tanh):
    def loss(params, batch):
        logits = forward(params, batch[0], activation)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    x = RNG(0).normal(size=(1000, sizes[0]))
    y = np.sin(2 * x @ RNG(1).normal(size=(sizes[0], sizes[-1])) / sizes[0] ** 0.5).argmax(axis=1)
    return Problem.from_data(loss, layers(*sizes), (x, y), batch_size=batch_size, split=SPLIT)


def physics(sizes, points):
    """The Laplacian of the network should be a sine."""

    def loss(params, x):
        def laplacian(point):
            return jnp.trace(jax.hessian(lambda at: forward(params, at)[0])(point))

        return jnp.mean((jax.vmap(laplacian)(x) + jnp.sin(3 * x.sum(axis=1))) ** 2)

    x = RNG(0).uniform(-1, 1, (480, sizes[0]))
    return Problem.from_data(loss, layers(*sizes), x, batch_size=points, split=SPLIT, eval_size=48)


def embeddings(count, size, batch_size):
    def loss(table, batch):
        return jnp.mean((jnp.sum(table[batch[0]] * table[batch[1]], axis=1) - batch[2]) ** 2)

    pairs = RNG(0).integers(count, size=(2, 4000))
    data = *pairs, np.cos(pairs[0] - pairs[1])
    init = lambda key: jax.random.normal(key, (count, size)) / size  # noqa: E731
    return Problem.from_data(loss, init, data, batch_size=batch_size, split=SPLIT)


def ratings():
    def loss(params, batch):
        users, items, biases = params
        guess = jnp.sum(users[batch[0]] * items[batch[1]], axis=1) + biases[batch[1]]
        return jnp.mean((guess - batch[2]) ** 2)

    def init(key):
        table = jax.random.normal(key, (550, 12)) / 12
        return table[:150], table[150:], jnp.zeros(400)

    users, items = RNG(0).integers(150, size=5000), RNG(1).integers(400, size=5000)
    data = users, items, np.sin(users * items)
    return Problem.from_data(loss, init, data, batch_size=80, split=SPLIT)


def bag_of_words():
    def loss(params, batch):
        logits = forward(params[1], params[0][batch[0]].mean(axis=1))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    def init(key):
        return jax.random.normal(key, (900, 10)) / 10, layers(10, 4)(key)

    words = RNG(0).integers(900, size=(3000, 7))
    data = words, words.max(axis=1) % 4
    return Problem.from_data(loss, init, data, batch_size=36, split=SPLIT)


def autoencoder():
    def loss(params, x):
        return jnp.mean((forward(params, x, jax.nn.gelu) - x) ** 2)

    x = RNG(0).normal(size=(1000, 3)) @ RNG(1).normal(size=(3, 12)) / 2
    return Problem.from_data(loss, layers(12, 10, 3, 10, 12), x, batch_size=24, split=SPLIT)


def poisson_regression():
    def loss(w, batch):
        rate = batch[0] @ w
        return jnp.mean(jnp.exp(rate) - batch[1] * rate)

    x = RNG(0).normal(size=(2000, 45)) / 7
    data = x, RNG(1).poisson(np.exp(x.sum(axis=1) / 2)).astype(float)
    return Problem.from_data(loss, lambda _: jnp.zeros(45), data, batch_size=50, split=SPLIT)


def recurrent():
    def loss(params, x):
        (w, b), (v, c) = params[::2]

        def step(state, now):
            return jnp.tanh(jnp.concatenate([state, now[:, None]], axis=1) @ w + b), None

        state = jax.lax.scan(step, jnp.zeros((len(x), 12)), x.T)[0]
        return jnp.mean((state @ v + c - x.mean(axis=1, keepdims=True)) ** 2)

    init = lambda key: [layers(13, 12)(key)[0], (), layers(12, 1)(key)[0]]  # noqa: E731
    return Problem.from_data(loss, init, RNG(0).normal(size=(1000, 10)), batch_size=20, split=SPLIT)


# name: the factory, rates, seeds, steps and target
FITTED = {
    "Logistic regression, 30 features": (problems.logistic_regression, 60, 10, 2000, "4×"),
    "Network 2-16-16-3": (lambda: classifier((2, 16, 16, 3), 32), 30, 6, 500, "5×"),
    "Physics-informed 1-24-24-1": (lambda: physics((1, 24, 24, 1), 48), 10, 4, 200, "4×"),
    "Transformer, width 32": (
        lambda: problems.tiny_transformer(length=8, width=32, batch_size=16, eval_size=64),
        *(5, 2, 60, "3×"),
    ),
    "Embeddings, 500 × 8": (lambda: embeddings(500, 8, 64), 12, 4, 500, "3×"),
    "Network 784-128-10": (lambda: classifier((784, 128, 10), 64, jax.nn.relu), 5, 2, 100, "1.4×"),
    "Poisson regression, 45 features": (poisson_regression, 35, 7, 2000, "3×"),
    "Embeddings, 1,200 × 5": (lambda: embeddings(1200, 5, 100), 9, 3, 500, "3×"),
    "Ratings, 150 and 400 × 12": (ratings, 13, 3, 500, "3×"),
}
UNSEEN = {
    "Softmax regression 28-6": (lambda: classifier((28, 6), 40), 25, 5, 1500, "3×"),
    "Autoencoder 12-10-3-10-12": (autoencoder, 21, 5, 500, "3×"),
    "Physics-informed 2-14-14-1": (lambda: physics((2, 14, 14, 1), 30), 14, 3, 200, "3×"),
    "Recurrent network, 12 units": (recurrent, 11, 5, 300, "3×"),
    "Bag of words, 900 × 10": (bag_of_words, 11, 3, 500, "3×"),
    "Network 300-200-50-7": (
        lambda: classifier((300, 200, 50, 7), 40, jax.nn.silu),
        6,
        3,
        100,
        "3×",
    ),
}
