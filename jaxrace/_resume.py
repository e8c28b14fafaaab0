"""`resume=`: finding, for each run of a race, the earlier run from which it goes on."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxrace._arguments import suggestion
from jaxrace._compiler.digest import digest
from jaxrace._compiler.groups import Group
from jaxrace._forms import plain_likes
from jaxrace._result import comparable, schema
from jaxrace._result.names import (
    BUDGET,
    PATH,
    REACHED,
    STATE,
    STATE_FORM,
    Output,
)
from jaxrace._result.result import Result
from jaxrace._runtime import outputs, saved
from jaxrace._sweep import Sweep
from jaxrace._values import identities, is_opaque, label, listing

if TYPE_CHECKING:
    from jaxrace._setup import Field


class OtherFormError(ValueError):
    """A run's state has another form than the one that it would go on from."""


class Trunk:
    """An earlier result, matched with the runs that go on from it.

    Attributes:
        step: Where its longest runs ended.
        record: Its recorded steps.
        earlier: Each new run's state, and the step at which it ended there.
    """

    def __init__(self, result: object, field: "Field", needs_path: bool) -> None:
        if not isinstance(result, Result):
            raise TypeError(
                f"resume takes a Result, not {type(result).__name__}. Open a file with "
                "jaxrace.load first; to finish a checkpoint, pass checkpoint= and no resume=."
            )
        data = self._data = result.data
        self.record = np.atleast_1d(data["step"].values)
        self.step, self.has_path = int(self.record[-1]), PATH.name in data
        self.is_random = not data.attrs.get("deterministic")
        self._refuse_unlike_race(field, needs_path)
        self._seeds = pd.Index(data["seed"].values).get_indexer(pd.Index(field.seeds))
        if (self._seeds < 0).any():
            raise ValueError(
                f"Cannot resume: the earlier race did not run these seeds: "
                f"{listing(field.seeds[self._seeds < 0])}. It has {listing(data['seed'].values)}."
            )
        matches = (self._match(result, name, sweep) for name, sweep in field.entries.items())
        self._configs = np.concatenate(list(matches))
        self._refuse_other_forms(field)

        table = self._variable(STATE.name)
        rows = self._chosen(np.arange(np.prod(table.shape[:3])).reshape(table.shape[:3]))
        self._rows, self._table = rows, table.reshape(-1, table.shape[3])
        ends = self._chosen(self._variable(BUDGET.name)) if BUDGET.name in data else self.step
        self.earlier = saved.Earlier(field.runs, ends)
        for name, groups in field.traced.items():
            for group in (x for x in groups if x.steps <= self.steps_of(x).max()):
                raise ValueError(
                    f"Cannot resume {name!r}: the earlier race took {self.steps_of(group).max():,} "
                    f"steps already, and steps={group.steps:,} is the total. Ask for more."
                )
        self.earlier.saved.append(saved.Saved(np.arange(rows.size), rows.ravel(), self._table))

    @property
    def contents(self) -> tuple[np.ndarray, ...]:
        """What tells this trunk from another."""
        return self.record, self._rows, self._table

    def steps_of(self, group: Group) -> np.ndarray:
        """Where each row of a group goes on from."""
        return self.earlier.steps[group.problems.positions[:, None], group.configs, 0]

    def continued(self, group: Group) -> Group:
        """The group, told of the leaves that only the earlier race made differ between runs."""
        rows = np.unique(self._rows[np.ix_(group.problems.positions, group.configs)])
        status, _ = saved.split(self._table[rows, : outputs.STATUS_BYTES], [])
        rows, end, differing = rows[group.rules.going(status)], outputs.STATUS_BYTES, set()
        for leaf, like in enumerate(plain_likes(group.state)):
            start, end = end, end + like.size * like.dtype.itemsize
            if group.same[leaf] and ((own := self._table[rows, start:end]) != own[:1]).any():
                differing.add(leaf)
        return replace(group, differing=frozenset(differing))

    def copy_curves(
        self, arrays: outputs.Arrays, record: np.ndarray, declared: Sequence[Output]
    ) -> None:
        """What the earlier race did not record, or did not watch, is NaN."""
        points = record[record <= self.step]
        nearest = self.record.searchsorted(points)
        is_known = self.record[nearest] == points
        if self._data.attrs.get("stop"):  # A run that has stopped has its last values.
            is_known = is_known | (self._chosen(self._variable(REACHED.name))[..., None] <= points)
        for name in (output.name for output in declared if "step" in output.dims):
            early = arrays[name][:, :, :, : len(points)]
            if name in self._data and self._variable(name).shape[4:] == early.shape[4:]:
                early[...] = self._chosen(self._variable(name))[:, :, :, nearest]
                early[~np.broadcast_to(is_known, early.shape[:4])] = np.nan
            else:
                early[...] = np.nan

    def marking_branches(
        self, digests: Mapping[str, list[str | None]], fingerprints: Mapping[str, Any]
    ) -> tuple[dict[str, list[str | None]], dict[str, Any]]:
        """Hashes by which `merge` tells an entry that changed on the way from one that did not."""
        before, marked, prints = (
            json.loads(self._data.attrs["entry_digests"]),
            dict(digests),
            dict(fingerprints),
        )
        for name, own in digests.items():
            if not (all(own) and set(own) <= set(before.get(name, ()))):
                past = self.step, sorted(set(map(str, before.get(name, ()))))
                marked[name] = [each and digest(each, past) for each in own]
                if name in prints and (factory := prints[name]["factory"]):
                    prints[name] = {**prints[name], "factory": digest(factory, past)}
        return marked, prints

    def _variable(self, name: str) -> np.ndarray:
        values = self._data[name].values
        return values if "problem" in self._data[name].dims else values[None]

    def _chosen(self, array: np.ndarray) -> np.ndarray:
        return array[:, self._configs[:, None], self._seeds]

    def _refuse_unlike_race(self, field: "Field", needs_path: bool) -> None:
        data, own = self._data, field.problem_labels
        aim = schema.storable_attrs(field.target_labels)
        hashes = [name for name in ("problem_digest", "problem_fingerprint") if own[name]]
        is_same = all(data.attrs.get(name) == own[name] for name in hashes or ["problem"])
        if STATE.name not in data:
            reason = 'kept no state. Run it with keep="state"'
        elif "unfinished" in data:
            reason = "is unfinished. Finish it with the call that began its checkpoint"
        elif not is_same or data.sizes.get("problem", 1) != field.runs[0]:
            reason = (
                "had another problem: its function, start, noise, data, metrics or precision "
                "differ, or this version of JAX traces it differently"
            )
        elif "problem" in data.dims and list(data["problem"].values) != schema.problem_labels(
            {name: sweep.shape for name, sweep in (field.problems or {"": Sweep(dict)}).items()}
        ):
            reason = "has other names for its problems, or another order"
        elif aim and schema.aim_of(aim) != schema.aim_of(data.attrs):
            old, new = map(schema.aim_of, (data.attrs, aim))
            reason = f"had target={old}, so it did not look for {new}"
        elif field.stops != bool(data.attrs.get("stop")):
            reason = f"had stop={not field.stops}, and this one must have too"
        elif needs_path and not self.has_path:
            reason = 'kept no paths to extend. Run it with keep=("path", "state")'
        else:
            return
        raise ValueError(f"Cannot resume: the earlier race {reason}.")

    def _match(self, result: Result, name: str, sweep: Sweep) -> np.ndarray:
        """For each of an entry's configurations, the position of the one that it continues."""
        data = self._data
        if not len(held := np.flatnonzero(data["entry"].values == name)):
            hint = suggestion(name, list(pd.unique(data["entry"].values)))
            raise ValueError(f"Cannot resume: the earlier race has no entry {name!r}. {hint}")
        entry = comparable.entry_of(data, name, old := result.sweep_of(name), held)
        theirs = _columns(old, entry.objects).iloc[entry.members]
        ours = _columns(sweep, comparable.entry_fingerprints(sweep.factory, sweep)["objects"])
        theirs = theirs.drop_duplicates()
        common = [each for each in ours if each in theirs]
        found = ours[common].merge(theirs.assign(config=theirs.index), "left", on=common)
        if len(found) > len(ours):
            dropped = [each for each in old.swept if each not in common]
            raise ValueError(
                f"Cannot resume {name!r}: the earlier race swept {listing(dropped)}, and this one "
                "does not say from which value to go on. Give that argument here too."
            )
        if len(missing := np.flatnonzero(found["config"].isna())):
            given = sweep.arguments(missing[0])
            settings = ", ".join(f"{key}={label(given[key])}" for key in given if key in common)
            raise ValueError(
                f"Cannot resume {name!r} with {settings}: the earlier race has no such run. The "
                "arguments that both races have must agree; to branch, add a new argument."
            )
        return held[pd.Index(entry.members).get_indexer(pd.Index(found["config"].astype(int)))]

    def _refuse_other_forms(self, field: "Field") -> None:
        forms, numbers = (
            json.loads(self._data.attrs["state_forms"]),
            self._variable(STATE_FORM.name),
        )
        for name, groups in field.traced.items():
            for group in groups:
                own = outputs.state_form(group)
                used = np.unique(
                    numbers[
                        np.ix_(group.problems.positions, self._configs[group.configs], self._seeds)
                    ]
                )
                for other in {forms[name][number] for number in used} - {own}:
                    raise OtherFormError(
                        f"Cannot resume {name!r}: its state has another form than the earlier "
                        f"one. {_difference(other, own)} A schedule keeps a count and a plain "
                        "number does not: optax.constant_schedule makes one into the other."
                    )


def _columns(sweep: Sweep, objects: Mapping[str, str | None]) -> pd.DataFrame:
    """A row for each configuration, of values that are equal where the arguments are."""
    along = np.unravel_index(np.arange(sweep.size), sweep.shape) if sweep.axes else ()
    positions = {name: at for axis, at in zip(sweep.axes, along, strict=True) for name in axis}
    columns = {"": np.zeros(sweep.size, int)}  # so that two sweeps always have one in common
    for name in sweep.names:
        values = sweep.values(name)
        keys = [
            (objects.get(f"{name} {key}") or f"object {id(value)}") if is_opaque(key) else repr(key)
            for key, value in zip(identities(values), values, strict=True)
        ]
        columns[name] = np.array(keys, object)[positions.get(name, columns[""])]
    return pd.DataFrame(columns)


def _difference(old: str, new: str) -> str:
    def leaves(form: str) -> list[str]:
        return [
            f"{'/'.join(map(str, path))} ({dtype}{shape})"
            for path, shape, dtype in json.loads(form)
        ]

    before, now = leaves(old), leaves(new)
    gone, added = [x for x in before if x not in now], [x for x in now if x not in before]
    return " ".join(
        f"It {verb} {listing(x)}." for verb, x in (("lacks", gone), ("adds", added)) if x
    )
