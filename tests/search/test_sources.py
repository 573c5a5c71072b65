"""The order of an array's axes, and the columns of DataFrames."""

import numpy as np
import pandas as pd
import pytest

from cupresso import search
from cupresso.errors import CupressoError

from support.series import TINY, waves

X, Y = waves()
AEON = X.transpose(0, 2, 1)


def best_model(x, **keywords):
    settings = {"number_of_models": 1, "nr_epochs": 1, "model_types": ["CNN"], "seed": 0, **TINY}
    return search.find_best_architecture(x, Y, x, Y, False, **settings, **keywords)[0]


@pytest.mark.filterwarnings("ignore:1-NN beats")
def test_swapped_axes_draw_a_warning_and_a_model_remembers_their_order(caplog, tmp_path):
    caplog.set_level("WARNING", "cupresso")
    best_model(AEON)
    assert "2 step(s) of 16 channels. If its axes are swapped, give channels_first" in caplog.text
    caplog.clear()
    best_model(AEON, channels_first=True).save(tmp_path)
    expected = best_model(X).predict(X)
    np.testing.assert_allclose(search.load_model(tmp_path).predict(AEON), expected, atol=1e-5)
    assert not caplog.messages


@pytest.mark.parametrize(
    "x",
    [
        pd.DataFrame({"time": range(30), "ax": 0.5}),
        [pd.DataFrame({"subject": [1, 1], "ax": 0.5})] * 30,
        pd.concat([pd.DataFrame({"ax": [0.5] * 15})] * 2, keys=["a", "b"]),
    ],
)
def test_the_times_and_ids_in_a_data_frame_are_not_trained_on(x):
    with pytest.raises(CupressoError, match=r"search\.read_series"):
        search.tune(x, Y, trials=1)
