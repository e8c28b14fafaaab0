"""Users' metrics, and which way each is better."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxrace.problems._calls import Adapted, require_function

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
        | kl | kldivergence | brier(score)? | ece | wer | cer | fid | regret
        """,
        re.VERBOSE,
    ),
}


class Metric(NamedTuple):
    name: str
    function: Callable[[Any, Any, Any], Any]  # (params, state, batch) -> scalar
    better: str | None  # "higher" or "lower"; None if it is only recorded, never ranked by


def as_metrics(metrics: Mapping[str, Any] | None, takes_state: bool) -> tuple[Metric, ...]:
    if metrics is None:
        return ()
    if not isinstance(metrics, Mapping):
        raise TypeError("metrics must be a dict of names to functions.")
    return tuple(_as_metric(name, given, takes_state) for name, given in metrics.items())


def _as_metric(name: str, given: Any, takes_state: bool) -> Metric:
    if not isinstance(name, str) or name == "loss" or name.startswith(("val_", "test_")):
        raise ValueError(
            f"{name!r} cannot name a metric. Use a string other than 'loss', without 'val_' or "
            "'test_': each metric is recorded on every set, under those prefixes."
        )
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    function, better = given if is_pair else (given, _usual_direction(name))
    if not callable(function) or (is_pair and better not in ("higher", "lower")):
        raise TypeError(
            f"The metric {name!r} must be a function, (function, 'higher') or (function, 'lower')."
        )
    arguments = ("params", "state", "batch") if takes_state else ("params", "batch")
    require_function(f"The metric {name!r}", function, *arguments)
    return Metric(name, function if takes_state else Adapted(_without_state, function), better)


def _without_state(metric: Any, params: Any, state: Any, batch: Any) -> Any:
    return metric(params, batch)


def _usual_direction(name: str) -> str | None:
    joined = re.sub(r"(?<=[a-z0-9])[-_ ](?=[a-z0-9])", "", name.lower())
    return next((way for way, names in _USUAL_NAMES.items() if names.fullmatch(joined)), None)
