"""`caffe search` and `caffe predict` on recordings and on tables with named channels."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cupresso import search
from cupresso.errors import CupressoError
from cupresso.tools.actions import search as action
from cupresso.tools.caffe import main

from support.commands import run_main
from support.series import shorten_tuning

QUICK = "--trials=1", "--families=cnn", "--ensemble=1"
CLASSES = np.array(["007", "1.10"])


def recording(subjects, seed=0):
    """Each subject has 32 rows of one class and then 32 of the other. The higher channel tells."""
    steps = np.tile(np.arange(64), len(subjects))
    noise = np.random.default_rng(seed).normal(size=(2, len(steps)))
    return pd.DataFrame(
        {
            "time": steps,
            "who": np.repeat(subjects, 64),
            "AX": noise[0] + 9 * (steps < 32),
            "ay": noise[1] + 9 * (steps >= 32),
            "notes": "none",
            "state": CLASSES[steps // 32],
        }
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of a search, and the keywords that it gave to `tune`."""
    folder, calls = tmp_path_factory.mktemp("recordings"), []

    def tune(*data, **keywords):
        calls.append(keywords)
        return search.tune(*data, **keywords)

    recording(["a", "b", "c"]).to_csv(folder / "train.csv", index=False)
    recording(["d"], 1).drop(columns="notes").to_csv(folder / "held.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        shorten_tuning(patch)
        patch.setattr(action, "tune", tune)
        patch.chdir(folder)
        files = "--train=train.csv", "--validation=held.csv", "--output=model"
        flags = "--window=8", "--stride=4", "--group=who", "--ignore=notes", "--label_column=state"
        assert run_main(main, "search", *files, *flags, *QUICK) == 0
    return folder / "model", calls[0]


@pytest.fixture
def predict(trained, folder, capsys):
    def run(frame, *flags, model=trained[0]):
        frame.to_csv("new.csv", index=False)
        return run_main(
            main, "predict", f"--model={model}", *flags, "new.csv"
        ), *capsys.readouterr()

    return run


NEW = recording(["e"], 2)


def test_the_search_gets_the_groups_and_the_validation_file(trained):
    folder, keywords = trained
    assert keywords["groups"].tolist() == np.repeat(["a", "b", "c"], 14).tolist()
    assert keywords["validation_data"][1].tolist() == np.repeat(CLASSES, 7).tolist()
    report = (folder / "report.html").read_text("utf-8")
    for note in 'Channels: "AX", "ay"', 'Groups: 3, from "who"', 'Columns left out: "notes"':
        assert json.dumps(note) in report


def test_a_raw_recording_is_predicted_with_ids_and_times(predict):
    expected = [f"e\t{t}\t{t + 7}\t{CLASSES[t // 32]}" for t in range(0, 64, 8)]
    for frame in NEW, NEW[["ay", "time", "AX", "who"]].rename(columns=str.lower):
        assert predict(frame, "--stride=8")[1].splitlines() == expected
    assert predict(NEW, "--stride=32", "--noids")[1] == "007\n1.10\n"
    second = json.loads(predict(NEW, "--json")[1].splitlines()[1])
    del second["probabilities"]
    assert second == {"ids": {"who": "e"}, "start": 4, "end": 11, "label": "007"}


def test_other_names_are_an_error_that_a_flag_settles(predict):
    renamed = NEW[["time", "ay", "AX"]].add_suffix(" (g)")
    status, _, err = predict(renamed)
    assert status == 1
    assert '"ay (g)", "AX (g)", but the model was trained on "AX", "ay"' in err
    assert predict(renamed, "--channels=AX (g),ay (g)")[1].startswith("0\t7\t007\n")


def test_another_rate_of_sampling_draws_a_warning(predict):
    assert "2 apart in time, but those in training were 1" in predict(NEW[::2])[2]


def test_python_reads_and_matches_columns_as_the_command_line_does(trained):
    model = search.load_model(trained[0])
    data = search.read_series(NEW, model=model, labelled=True)
    assert model.evaluate(data.X, data.y)[1] == 1
    frames = [NEW[["ay", "AX"]][start : start + 8] for start in (0, 40)]
    assert model.predict_labels(frames).tolist() == CLASSES.tolist()
    with pytest.raises(CupressoError, match='columns "heat", "AX", but needs "AX", "ay"'):
        model.predict([frames[0].rename(columns={"ay": "heat"})])


def test_the_first_release_refuses_such_a_model(trained):
    assert json.loads((trained[0] / "model.json").read_text())["version"] == 2


def test_a_model_of_the_first_release_reads_its_old_files(predict, trained):
    """That release had numbers for such labels, and took a subject for a channel."""
    old = Path(shutil.copytree(trained[0], "old"), "model.json")
    facts = json.loads(old.read_text())
    del facts["table"], facts["channels_first"]
    facts |= {"version": 1, "labels": [7, 1.1], "columns": ["subject", "ay"]}
    old.write_text(json.dumps(facts))
    names = {"AX": "Subject", "state": "label"}
    frame = NEW[["AX", "ay", "state"]].rename(columns=names).assign(id=np.arange(64) // 8)
    assert predict(frame, model="old")[1].split() == ["7"] * 4 + ["1.1"] * 4
    model = search.load_model("old")
    data = search.read_series("new.csv", model=model, labelled=True)
    assert model.evaluate(data.X, data.y)[1] == 1
