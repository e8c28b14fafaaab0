"""Users' metrics, and which way each is better."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxrace.problems._calls import (
    Adapted,
    real_scalar,
    require_function,
    require_function_of_params,
)

# Only whole names count: a word within a name says nothing, as "1-accuracy" shows.
_USUAL_NAMES = {
    "higher": re.compile(
        r"""
        (balanced|binary|categorical|token|top\d+|topk)?(acc|accuracy) | top\d+ | acc[15]
        | auc | auroc | rocauc | aucroc | auprc | prauc | aucpr | averageprecision
        | (macro|micro|weighted)?(f1|precision|recall)(score)? | f1(macro|micro|weighted)
        | specificity | mcc | exactmatch | (m|mean)?iou | jaccard | dice | ndcg | mrr | bleu
        | r2(score)? | explainedvariance | psnr | ssim | loglikelihood | (mean)?reward
        """,
        re.VERBOSE,
    ),
    "lower": re.compile(
        r"""
        (classification|relative|l1|l2|top\d+)?(err|error)(rate)? | misclassificationrate
        | mse | rmse | mae | mape | smape | msle | rmsle | (root)?meansquared?error
        | meanabsolute(percentage)?error | (log|hinge|huber|l1|l2|mse)?loss
        | (binary|categorical)?crossentropy | xent | bce | nll | neg(ative)?loglikelihood
        | perplexity | ppl | bpb | bpc | bpd | bitsper(byte|char|character|dim)
        | kl | kldivergence | brier(score)? | ece | wer | cer | fid | regret | grad(ient)?norm
        """,
        re.VERBOSE,
    ),
}


Scored = list[tuple[tuple[str, str | None], Any]]  # each name with its direction, and the value


class Metric(NamedTuple):
    name: str
    # (params, state, batch) -> a scalar or a dict of them. A function's takes only `params`.
    function: Callable[..., Any]
    better: str | None  # "higher" or "lower"; None if it is only recorded, never ranked by

    def named(self, value: Any) -> Scored:
        """What the function returned. The keys of a dict stand in place of the metric's name."""
        if not isinstance(value, Mapping):
            return [((self.name, self.better), real_scalar(f"The metric {self.name!r}", value))]
        stated = None if self.better == _usual_direction(self.name) else self.better
        parts = (Metric(_as_name(x), self.function, stated or _usual_direction(x)) for x in value)
        return [pair for part in parts for pair in part.named(value[part.name])]


def from_aux(aux: Any) -> Scored:
    """The real scalars in a dict of auxiliary values. Anything else is the user's own affair."""
    return [
        ((name, _usual_direction(name)), real_scalar(name, value))
        for name, value in (aux.items() if isinstance(aux, Mapping) else ())
        if _is_name(name) and getattr(value, "shape", None) == () and jnp.isrealobj(value)
    ]


def as_metrics(metrics: Mapping[str, Any] | None, *arguments: str) -> tuple[Metric, ...]:
    """Metrics that take these arguments after `params`."""
    if metrics is None:
        return ()
    if not isinstance(metrics, Mapping):
        raise TypeError("metrics must be a dict of names to functions.")
    return tuple(_as_metric(_as_name(name), given, arguments) for name, given in metrics.items())


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name != "loss" and not name.startswith(("val_", "test_"))


def _as_name(name: Any) -> str:
    if not _is_name(name):
        raise ValueError(
            f"{name!r} cannot name a metric. Use a string other than 'loss', without 'val_' or "
            "'test_': each metric is recorded on every set, under those prefixes."
        )
    return name


def _as_metric(name: str, given: Any, arguments: tuple[str, ...]) -> Metric:
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    function, better = given if is_pair else (given, _usual_direction(name))
    if not callable(function) or (is_pair and better not in ("higher", "lower")):
        raise TypeError(
            f"The metric {name!r} must be a function, (function, 'higher') or (function, 'lower')."
        )
    if arguments:
        require_function(f"The metric {name!r}", function, "params", *arguments)
    else:
        require_function_of_params(f"The metric {name!r}", function)
    lacks_state = arguments == ("batch",)
    return Metric(name, Adapted(_without_state, function) if lacks_state else function, better)


def _without_state(metric: Any, params: Any, state: Any, batch: Any) -> Any:
    return metric(params, batch)


def _usual_direction(name: str) -> str | None:
    joined = re.sub(r"(?<=[a-z0-9])[-_ ](?=[a-z0-9])", "", name.lower())
    return next((way for way, names in _USUAL_NAMES.items() if names.fullmatch(joined)), None)
