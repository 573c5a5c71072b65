"""What release 0.1.0 wrote opens whole.

That release's own code wrote tests/recorded/release_0.1.0, which is therefore never recorded again.
The external data hold a larger set of the same form.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cupresso.tools.caffe import main

from support.commands import run_main
from support.nets import assert_close
from support.peers import external_data
from support.series import shorten_tuning
from support.training import ROOT, weights_in


@pytest.fixture(params=["recorded", pytest.param("external", marks=pytest.mark.external)])
def release(request, folder):
    """Copies the files into the working directory, and returns the settings of their search."""
    if request.param == "recorded":
        source = ROOT / "tests/recorded/release_0.1.0"
        search = SimpleNamespace(series="waves.ts", seed=8, ensemble=1)
    else:
        source = external_data() / "released/912c8ec"
        series = external_data() / "data/timeseries/ItalyPowerDemand/ItalyPowerDemand_TRAIN.ts"
        search = SimpleNamespace(series=series, seed=1, ensemble=2)
    shutil.copytree(source, folder, dirs_exist_ok=True)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o700)  # The originals may be read-only.
    return search


@pytest.mark.parametrize(("kind", "ending"), [("binaryproto", ""), ("hdf5", ".h5")])
def test_a_solver_state_resumes_to_the_weights_of_an_unbroken_run(release, kind, ending):
    flags = f"--solver={kind}_solver.prototxt", f"--snapshot={kind}_iter_10.solverstate{ending}"
    assert run_main(main, "train", *flags) == 0
    resumed = weights_in(f"{kind}_iter_20.caffemodel{ending}")
    assert_close(resumed, weights_in("unbroken_iter_20.caffemodel.h5"), 1e-4)


def test_a_search_model_predicts_as_it_did(release, capsys):
    assert run_main(main, "predict", "--model=search", "--json", release.series) == 0
    texts = capsys.readouterr().out, Path("predictions.jsonl").read_text()
    actual, expected = ([json.loads(line) for line in text.splitlines()] for text in texts)
    assert [row["label"] for row in actual] == [row["label"] for row in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours["probabilities"] == pytest.approx(theirs["probabilities"], abs=1e-4)


def test_a_study_keeps_its_candidates_and_goes_on(release, monkeypatch):
    shorten_tuning(monkeypatch, 5, 5)
    before = json.loads(Path("search/results.json").read_text())
    flags = f"--train={release.series}", f"--seed={release.seed}", f"--ensemble={release.ensemble}"
    assert run_main(main, "search", "--output=search", "--trials=4", "--families=CNN", *flags) == 0
    after = json.loads(Path("search/results.json").read_text())
    assert (len(before), len(after)) == (3, 4)
    for old, new in zip(before, after[:3], strict=True):
        del old["chosen"]  # The new candidate may win.
        assert {name: new[name] for name in old} == old
    assert np.isfinite(after[3]["score"])
