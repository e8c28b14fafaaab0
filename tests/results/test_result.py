import html.parser

import jax.numpy as jnp
import numpy as np
import pytest
from results.made_up import Source, ending_in, result, swept

from jaxrace._result.result import Result
from jaxrace._sweep import Sweep

INF = np.inf


def test_best_gives_python_values_and_the_users_own_objects():
    def schedule(step):
        return step

    constants = {"decay": np.float32(0.5), "eps": jnp.asarray(0.25), "schedule": schedule}
    sweep = swept(constants, rate=[0.1, 0.2], width=[3, 4], flag=(np.True_, False), m=(1, None))
    final = np.ones((2, 2, 2, 2))
    final[1, 0, 0, 1] = 0
    best = ending_in({"a": sweep}, final.reshape(16, 1)).best()
    expected = {"rate": 0.2, "width": 3, "flag": True, "m": None, "decay": 0.5, "eps": 0.25}
    assert best == {**expected, "schedule": schedule}
    assert [type(best[name]) for name in expected] == [type(v) for v in expected.values()]


def test_grid_selects_by_the_values_given():
    sweep = swept({"eps": 1e-8}, rate=[0.3, 0.1], momentum=(None, 0.9), flag=(False, True))
    loss = np.random.default_rng(0).random((2, 9, 3, 4))
    race = result({"other": swept(), "a": sweep}, loss, problems={"p": swept(), "q": swept()})
    grid = race.grid("a")
    assert grid.loss.dims == ("problem", "rate", "momentum", "flag", "seed", "step")
    chosen = grid.sel(rate=0.1, momentum=None, flag=True)
    np.testing.assert_array_equal(chosen.loss, loss[:, 1 + 4 + 1])
    assert (chosen.config, chosen.eps) == (6, 1e-8)
    np.testing.assert_array_equal(race.grid("other").loss, loss[:, 0])


def test_sampled_arguments_share_a_dimension():
    sample = {"rate": np.array([0.3, 0.1, 0.2]), "b1": np.array([0.5, 0.6, 0.7])}
    sweep = Sweep(dict, (sample, {"betas": ((0.9, 0.99), (0.8, 0.9))}))
    grid = ending_in({"a": sweep}, np.arange(6.0)[:, None]).grid()
    assert grid.b1.dims == grid.rate.dims == ("sample",)
    assert grid.loss.sel(betas="(0.8, 0.9)", seed=0, step=1).values.tolist() == [1, 3, 5]


def test_a_result_of_some_configurations_still_knows_their_arguments():
    race = ending_in({"a": swept(), "b": swept(k=[1, 2], r=[0.1, 0.2])}, np.arange(5.0)[:, None])
    part = Result(race.data.sel(config=[3, 4]))
    assert part.best() == {"k": 2, "r": 0.1}
    with pytest.raises(ValueError, match="fill no grid"):
        part.grid()


def test_to_dataframe():
    loss = np.random.default_rng(0).random((2, 3, 2, 4))
    race = result(
        {"a": swept(rate=[0.1, 0.2]), "b": swept()},
        loss,
        problems={"": swept(start=[[1.0, 2.0], [3.0, 4.0]])},
        params=np.ones((*loss.shape, 2)),
        steps=[0, 10, 20, 30],
    )
    frame = race.to_dataframe()
    assert len(frame) == loss.size
    (row,) = frame.query("problem == 1 and rate == 0.2 and seed == 0 and step == 20").to_dict(
        "records"
    )
    assert (row["entry"], row["loss"], row["start[1]"]) == ("a", loss[1, 1, 0, 2], 4)
    assert "params" not in row
    np.testing.assert_array_equal(race.to_dataframe(30).loss, loss[..., -1].ravel())


def two_entries(**arguments):
    final = [[2, 2, 2, 2], [1, 1, 1, INF], [3, 3, 3, 3]]
    entries = {"Adam": swept(rate=[0.1, 0.2]), "SGD": swept()}
    return ending_in(entries, final, seeds=np.array([7, 5, 9, 11]), **arguments)


def test_final_params_runs_the_right_run_again():
    race = two_entries(source=Source())
    assert race.final_params("Adam") == ("run again", 0, 1, 0)
    assert race.final_params("SGD", seed=9) == ("run again", 0, 2, 2)
    assert race.final_params("Adam", config={"rate": np.float32(0.1)}) == ("run again", 0, 0, 0)
    assert race.final_params(config=2) == ("run again", 0, 2, 0)


@pytest.mark.parametrize("kept", ["params", "final_params"])
def test_final_params_prefers_kept_ones(kept):
    paths = np.random.default_rng(0).random((3, 4, 2, 5))
    race = two_entries(source=Source(), **{kept: paths if kept == "params" else paths[:, :, -1]})
    np.testing.assert_array_equal(race.final_params("Adam", seed=5)["kept"], paths[1, 1, -1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.best("adam"), "no entry 'adam'. Did you mean 'Adam'"),
        (lambda r: r.grid(), "which entry: 'Adam', 'SGD'"),
        (lambda r: r.leaderboard("los"), "Did you mean 'loss'"),
        (lambda r: r.leaderboard("steps_to_target"), "target="),
        (lambda r: r.leaderboard(problem=0), "single problem"),
        (lambda r: r.table([0, 7]), "Step 7 was not recorded; the nearest is 1.*record="),
        (lambda r: r.table("all"), "list of steps"),
        (lambda r: r.final_params("Adam", seed=0), "no seed 0. Choose from 7, 5, 9, 11"),
        (lambda r: r.final_params("Adam", seed=11), "diverged at step 1 on seed 11.*7, 5, 9"),
        (lambda r: r.final_params("Adam", config=2), "does not belong to 'Adam'"),
        (lambda r: r.final_params("Adam", config={"rate": 3}), "values are 0.1, 0.2"),
        (lambda r: r.final_params("Adam", config={"rat": 3}), "Did you mean 'rate'"),
        (lambda r: r.final_params("Adam"), 'keep="final"'),
    ],
)
def test_errors_say_what_would_work(call, message):
    with pytest.raises(ValueError, match=message):
        call(two_entries())


def test_text_repr():
    headline, columns, _, first, second = repr(two_entries()).splitlines()
    assert headline == "Race on made up: 2 entries, 3 configurations, 4 seeds, 1 step"
    assert columns.split() == ["loss", "configurations", "rate", "diverged", "note"]
    assert first.split()[:5] == ["Adam", "2", "2", "0.2", "25%"]
    assert second.split() == ["SGD", "3", "1", "0%"]


def test_the_repr_of_many_problems_is_short():
    problems = {"": swept(noise=np.arange(1000.0))}
    lines = repr(ending_in({"a": swept()}, np.ones((1000, 1, 1)), problems=problems)).splitlines()
    assert len(lines) < 10
    assert "996 more problems" in lines[-1]


def test_html_keeps_users_text_as_text():
    texts = ["<script>entry</script>", "<i>value</i>", "<u>problem</u> & co"]
    entries = {texts[0]: swept(mode=(texts[1], "other"))}
    page = ending_in(entries, [[1], [2]], attrs={"problem": texts[2]})._repr_html_()

    tags, shown = set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), shown.append
    parser.feed(page)
    assert not tags & {"script", "i", "u"}
    assert all(text in "".join(shown) for text in texts)


@pytest.mark.parametrize(
    ("attrs", "said"),
    [
        ({"examples": [{"": [640, 9000]}]}, "sample: 640 of the 9,000 training examples."),
        (
            {"examples": [{"": [64, 900], "val_": [20, 50], "test_": [30, 50]}]},
            "sample: 20 of the 50 validation examples and 30 of the 50 test examples.",
        ),
        ({"examples": [{"": [64, 900], "val_": [50, 50]}]}, None),
        ({"half_precision": [{"params": "bfloat16"}]}, "updated a float32 master copy"),
        ({"half_precision": [{"loss": "float16"}]}, "(float16), so its values lie on a coarse"),
    ],
)
def test_a_sample_or_half_precision_is_mentioned(attrs, said):
    race = ending_in({"a": swept()}, [[1]], attrs=attrs)
    assert len(repr(race).splitlines()) == 4 + bool(said)
    assert not said or (said in repr(race) and said in race._repr_html_())
