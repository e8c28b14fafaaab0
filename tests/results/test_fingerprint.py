import os
import subprocess
import sys
import threading
import types

import numpy as np
import pytest

from jaxrace._fingerprint import fingerprint

HEADER = "import dataclasses, functools, math, jax, jax.numpy as jnp, numpy as np, optax, jaxrace\n"
# Ways in which a factory `f` can hide the number X.
HIDING = [
    "f = lambda rate: optax.adam(rate, eps=X)",
    "f = lambda rate, eps=X: optax.adam(rate, eps=eps)",
    "f = lambda rate, *, eps=X: jaxrace.adam(rate, eps=math.sqrt(eps))",
    "f = functools.partial(optax.adam, eps=X)",
    "f = functools.update_wrapper(functools.partial(optax.adam, eps=X), optax.adam)",
    "@functools.cache\ndef f(rate): return optax.adam(rate, eps=X)",
    "eps = X; f = lambda rate: optax.adam(rate, eps=eps)",
    "f = (lambda eps: lambda rate: optax.adam(rate, eps=eps))(X)",
    "c = {'eps': [X]}; g = lambda: c['eps'][0]; f = lambda rate: optax.adam(rate, eps=g())",
    "c = np.full(2, X); f = lambda rate: optax.scale(c)",
    "c = jnp.full(2, X); f = lambda rate: optax.scale(c.astype(jnp.float32))",
    "settings.eps = X; f = lambda rate: optax.adam(rate, eps=settings.eps)",
    "c = X; g = jax.jit(lambda x: jnp.sqrt(c * x)); f = lambda rate: optax.sgd(g(rate))",
    "made = optax.adam(optax.cosine_decay_schedule(X, 9)); f = lambda: made",
    "made = optax.lbfgs(X); f = lambda: made",
    "made = jaxrace.adam(X); f = lambda: made",
    "f = optax.inject_hyperparams(lambda rate: optax.adam(rate, eps=X))",
    "def f(rate): return f(rate - 1) if rate in {'a', 'b', 'c'} else optax.sgd(X)",
    "class C:\n eps = X\n def make(s, rate): return optax.adam(rate, eps=s.eps)\nf = C().make",
    "@dataclasses.dataclass\nclass C:\n eps: float\n def __call__(s): return s.eps\nf = C(X)",
]


def defined(source, number):
    names = {"__name__": "__main__", "settings": types.ModuleType("settings")}
    exec(HEADER + source.replace("X", number), names)
    return fingerprint(names["f"])


@pytest.mark.parametrize("source", HIDING)
def test_a_hidden_number_changes_the_fingerprint_and_defining_it_again_does_not(source):
    first = defined(source, "0.5")
    assert first is not None
    assert first == defined("\n\n" + source, "0.5")
    assert first != defined(source, "0.25")


def test_another_process_gives_the_same_fingerprints():
    script = f"from runpy import run_path; globals().update(run_path({__file__!r}))\n"
    script += "print(*(defined(source, '0.5') for source in HIDING))"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "1"}, text=True
    )
    assert printed.split() == [defined(source, "0.5") for source in HIDING]


def test_what_cannot_all_be_seen_has_none():
    def imports():
        import sys

        return sys.argv

    loop = []
    loop.append(loop)
    for value in (threading.Lock(), imports, loop, np.broadcast_to(0.0, 10**9), [0] * 10**6):
        assert fingerprint(lambda value=value: value) is None
