"""The notebooks run, their outputs show what their prose says, and they are stored clean."""

import re
import sys
from pathlib import Path

import pytest

pytest.importorskip("nbclient")

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))

# What the prose says of the outputs. Each is run in its notebook's kernel, after the last cell.
CLAIMS = {
    "1-classic-race": """
        assert ends.loss.idxmin() == "Momentum" and ends.loss.idxmax() == "SGD"
        assert list(ends.index[ends.x > 0]) == ["Momentum", "Adam"]
        ranked = spread.sort_values("median")
        assert (ranked["95%"].values[:-1] < ranked["5%"].values[1:]).all()
        late = loss.sel(step=600).median("seed")
        assert late.sel(entry="Adam") > 10 * late.sel(entry="Momentum")
        tuned = swept.leaderboard().loss
        assert tuned.index[0] == "Momentum" and tuned[["SGD", "Adam"]].max() < 0.01
        assert tuned["SGD"] < ends.loss["SGD"] / 500 and tuned["Adam"] < ends.loss["Adam"] / 50
        below, best, above = sgd.median("seed").values
        assert best < 0.01 and below > 1 and above == np.inf
        adam = swept.grid("Adam").loss.sel(step=400, learning_rate=slice(0.12, 1.6))
        assert (adam.median("seed") < 0.1).all()
        moved = widget.result.data.diverged_at.swap_dims(config="entry").squeeze().to_series()
        assert list(moved.index[moved >= 0]) == ["SGD"]
    """,
    "2-bowl": """
        assert result.table([50]).iloc[0].idxmin() == "SGD"
        assert set(result.leaderboard().index[:2]) == {"SGD", "RMSProp"}
        np.testing.assert_allclose(measured, predicted, atol=0.002)
        slope = np.log10(lengths.AdaGrad[1000] / lengths.AdaGrad[10]) / 2
        assert abs(slope + 0.5) < 0.05
        assert abs(np.linalg.norm(slow.final_params("AdaGrad")) / 5 - 2 / 3) < 0.03
        assert np.linalg.norm(slow.final_params("RMSProp")) < 0.05
        assert lengths.RMSProp[1000] > 0.01
    """,
    "3-composing": """
        assert (clipping.grid("Clipped").diverged_at == -1).all()
        assert (clipping.grid("Momentum").diverged_at.sel(learning_rate=slice(0.003, 1)) > 0).all()
        assert clipping.leaderboard().index[0] == "Momentum"
        assert result.leaderboard().index[0] == "Cosine"
        assert jnp.allclose(*check.data.loss.values, rtol=1e-4)
        scores = mine.grid().loss.isel(step=-1).median("seed")
        assert scores.min() < 0.2 and scores.sel(decay=0).min() > 2
        assert abs(learned - 2 / 22) < 0.005
    """,
    "4-large-sweep": """
        assert (counts["diverged below"] == 0).all() and (counts["diverged"] > 5000).all()
        assert all(float(share[:-1]) < 1 for share in counts["by at most"])
        too_sharp = (minima["largest stable rate"] < 0.017).values
        ends = basins.grid("SGD, large steps").final_params.values.reshape(-1, 1, 2)
        reached = (np.linalg.norm(ends - minima[["x", "y"]].values, axis=-1) < 0.01).mean(axis=0)
        assert too_sharp.sum() == 1 and list(reached < 0.001) == list(too_sharp)
    """,
    "5-is-it-better": """
        final = first.data.val_loss.isel(step=-1).values
        assert final[0].max() < final[1].min()
        assert study.verdict("Signum", "AdamW").winner == "AdamW"
        assert study.verdict("AdamW", "Control").winner is None
        assert study.best("AdamW")["learning_rate"] > 5e-3 and not study.warnings
    """,
}


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(notebook):
    shown = [output.get("data", {}) for output in outputs(notebook)]
    return sum("image/png" in x or "image/gif" in x.get("text/html", "") for x in shown)


@pytest.mark.notebook
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_its_claims_hold(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    stored, notebook = (nbformat.read(path, as_version=4) for _ in range(2))
    claims = f"import sys\nassert sys.prefix == {sys.prefix!r}\nif True:{CLAIMS[path.stem]}"
    notebook.cells.append(nbformat.v4.new_code_cell(claims))

    # With no folders to search, "python3" is this interpreter, whatever kernels the user has.
    kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, kernel, timeout=600)
    client.execute(cwd=tmp_path, cleanup_kc=True)

    # A slow machine may show a progress bar, so only warnings count against this run.
    assert [o.text for o in outputs(notebook) if "Warning:" in o.get("text", "")] == []
    assert pictures(notebook) == pictures(stored) > 0


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_small_and_as_run_from_top_to_bottom(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert "widgets" not in notebook.metadata
    assert path.stat().st_size < 400_000
    for output in outputs(notebook):  # no warning, progress bar, widget, path or address
        assert output.output_type != "error"
        assert output.get("name") != "stderr", output.text
        data = output.get("data", {"text/plain": output.get("text")})
        assert set(data) <= {"text/plain", "text/html", "image/png"}
        assert not re.search(r"(?<!\w)/\w+/\w| at 0x", data["text/plain"])


def test_every_notebook_has_its_claims():
    assert [path.stem for path in NOTEBOOKS] == list(CLAIMS)
