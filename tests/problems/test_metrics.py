"""Which way a metric is better, and what a loss for each example is told."""

import jax.numpy as jnp
import optax
import pytest

import jaxrace
from jaxrace import Problem, sweep

DATA = {"x": [1.0, 2.0], "y": [2.0, 4.0]}
DIRECTIONS = {
    "higher": "accuracy,Accuracy,acc,top1,top-5 accuracy,Top_1_Acc,roc_auc,AUROC,f1_score,mIoU,r2",
    "lower": "error,error_rate,MSE,cross_entropy,log_loss,perplexity,negative_log_likelihood",
    None: "1-accuracy,1 - acc,-accuracy,accuracy_drop,loss_reduction,neg_mse,1/error,one_minus_auc,"
    "error_margin,inaccuracy,steps_to_accuracy,precision_matrix_norm,accuracy^-1,",
}


def squared_errors(slope, batch):
    return (slope * batch["x"] - batch["y"]) ** 2


def loss(slope, batch):
    return squared_errors(slope, batch).mean()


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_only_a_whole_usual_name_has_a_direction(direction):
    names = DIRECTIONS[direction].split(",")
    problem = Problem.from_data(loss, 0.0, DATA, metrics=dict.fromkeys(names, loss))
    assert {m.name: m.better for m in problem.metrics} == dict.fromkeys(names, direction)


def test_another_name_ranks_only_once_its_direction_is_given():
    def race(metric):
        problem = Problem.from_data(loss, 0.0, DATA, metrics={"1-accuracy": metric})
        return jaxrace.race(problem, sweep(optax.sgd, learning_rate=[1e-4, 0.1]), steps=20)

    with pytest.raises(ValueError, match="1-accuracy"):
        race(loss).leaderboard("1-accuracy")
    assert race((loss, "lower")).leaderboard("1-accuracy")["1-accuracy"].iloc[0] < 1e-6


@pytest.mark.parametrize(
    ("loss", "metrics"), [(squared_errors, None), (loss, {"errors": squared_errors})]
)
def test_a_value_for_each_example_is_told_to_take_the_mean(loss, metrics):
    with pytest.raises(ValueError, match=r"shape \(2,\).*\.mean\(\)") as raised:
        Problem.from_data(loss, 0.0, DATA, metrics=metrics).evaluate(jnp.zeros(()))
    assert "sum" not in str(raised.value)
