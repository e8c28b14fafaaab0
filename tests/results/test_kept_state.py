"""Results that hold their runs' states as bytes."""

import json

import numpy as np
import pytest
import xarray as xr
from results.made_up import ending_in, swept

import jaxrace
from jaxrace import Result


def kept(seeds, width, forms, numbers):
    """Entry "a" with two configurations, whose states are `width` bytes of that value."""
    runs, dims = (2, len(seeds)), ("config", "seed")
    attrs = {"problem_digest": "1", "entry_digests": {"a": ["1"]}, "steps": 1, "keep": "state"}
    race = ending_in(
        {"a": swept(rate=[1.0, 2.0])},
        np.ones(runs),
        seeds=np.array(seeds),
        final_params=np.ones((*runs, 2)),
        attrs=attrs,
    )
    data = race.data.assign(
        state=((*dims, "state_byte"), np.full((*runs, width), width, np.uint8)),
        state_form=(dims, np.broadcast_to(np.int16(numbers)[:, None], runs)),
    )
    return Result(data.assign_attrs(state_forms=json.dumps({"a": forms})))


def test_files_keep_the_state_and_tables_do_not(tmp_path):
    race = kept([0, 1], 255, ["x", "y"], [0, 1])
    race.save(tmp_path / "race.nc")
    loaded = jaxrace.load(tmp_path / "race.nc").data
    xr.testing.assert_identical(loaded, race.data)
    assert (loaded.state.dtype, loaded.state_form.dtype) == (np.uint8, np.int16)
    assert [name for name in race.to_dataframe() if "state" in name] == []


def test_merging_pads_states_and_renumbers_their_forms():
    second = kept([1], 3, ["z", "x"], [1, 0])
    data = jaxrace.merge(kept([0], 2, ["x", "y"], [0, 1]), second).data
    assert data.state.values.tolist() == [[[2, 2, 0], [3, 3, 3]]] * 2
    forms = np.array(json.loads(data.attrs["state_forms"])["a"])
    assert forms[data.state_form].tolist() == [["x", "x"], ["y", "z"]]
    assert (data.state.dtype, data.state_form.dtype, data.keep) == (np.uint8, np.int16, "state")
    assert second.data.state_form.values.tolist() == [[1], [0]]


def test_the_state_goes_if_a_result_lacks_it_or_the_last_step_is_dropped():
    race = kept([0], 2, ["x"], [0, 0])
    bare = Result(kept([1], 2, ["x"], [0, 0]).data.drop_vars(["state", "state_form"]))
    for data in (jaxrace.merge(race, bare).data, Result(race.data.isel(step=[0])).data):
        assert not {"state", "state_form", "state_forms"} & {*data.variables, *data.attrs}
        assert data.keep == "final"
    assert "state_forms" in race.data.attrs


@pytest.mark.parametrize("name", ["state", "state_byte", "state_form", "unfinished"])
def test_the_names_are_reserved(name):
    entry = jaxrace.sweep(lambda **_: jaxrace.sgd(0.1), **{name: 1})
    with pytest.raises(ValueError, match=f"'{name}' of entry .* has the same name"):
        jaxrace.race(jaxrace.problems.bowl(), entry, steps=1)
