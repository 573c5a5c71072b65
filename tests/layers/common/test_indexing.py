import re

import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.cases import (
    Case,
    CaseChecks,
    check_error,
)
from support.nets import (
    layer,
    normal,
    run_layers,
)

X = normal(3, 4, 2, 5)
TIED = np.round(X)
WORDS = np.array([[0, 4, 4], [2.9, 0, 4]])
EMBED = "embed_param { input_dim: 5 num_output: 3 }"


def ranked(x, axis, count):
    """(indices, values), by sorting pairs of value and index."""

    def best(line):
        return [
            index for _, index in sorted(zip(line, range(len(line)), strict=True))[::-1][:count]
        ]

    indices = np.apply_along_axis(best, axis, x)
    return indices, np.take_along_axis(x, indices, axis)


def arg_max(x, axis=None, count=1, values=False):
    def formula(x):
        if axis is not None:
            return ranked(x, axis, count)[values]
        found = np.stack(ranked(x.reshape(len(x), -1), 1, count)[: 1 + values], 1)
        return found.reshape(*found.shape, *[1] * (x.ndim - 3))

    settings = f"top_k: {count} out_max_val: {int(values)}" + f" axis: {axis}" * (axis is not None)
    return Case("ArgMax", f"argmax_param {{ {settings} }}", [x], formula, constant=(0,))


def reindex(x, indices):
    return Case("BatchReindex", "", [x, indices], lambda x, i: x[i.astype(int)], constant=(1,))


ON_GPU = [
    arg_max(TIED, axis=1),
    Case("Embed", EMBED, [WORDS], lambda x, w, b: w[x.astype(int)] + b, constant=(0,)),
]
CASES = [
    *ON_GPU,
    Case("Embed", EMBED.replace("}", "bias_term: false }"), [3], lambda x, w: w[3], constant=(0,)),
    reindex(X, [2, 0, 2, 2]),
    reindex(normal(4), [1, 1]),
    arg_max(TIED),
    arg_max(TIED, values=True),
    arg_max(TIED, count=3, values=True),
    arg_max(normal(3)),
    arg_max(TIED, axis=0, values=True),
    arg_max(TIED, axis=-1, count=5),
    arg_max(TIED, axis=1, count=2, values=True),
    arg_max(normal(2, 3000), count=2000),
]


class TestEachCase(CaseChecks):
    cases = for_caffe = CASES
    on_gpu = ON_GPU


@pytest.mark.parametrize(("count", "expected"), [(1, [0]), (3, [0, 2, 1])])
def test_nan_ranks_lowest(count, expected):
    text = layer("ArgMax", f"argmax_param {{ axis: 0 top_k: {count} }}")
    assert run_layers(text, {"x": [2, np.nan, 1]}, "cpu").tops["y"].tolist() == expected


@pytest.mark.parametrize("index", [-1, 5, 1e10, np.nan])
@pytest.mark.parametrize(
    ("kind", "settings", "bottoms", "limit"),
    [("Embed", EMBED, "index", "input_dim: 5"), ("BatchReindex", "", "x index", "a batch of 5")],
)
def test_an_index_out_of_range_is_an_error(kind, settings, bottoms, limit, index):
    message = f'"layer": index {re.escape(f"{index:.10g}")} is out of range for {limit}'
    with pytest.raises(CupressoError, match=message):
        run_layers(layer(kind, settings, bottoms), {"x": normal(5, 2), "index": [0, index]}, "cpu")


@pytest.mark.parametrize(
    ("kind", "settings", "shapes", "message"),
    [
        ("ArgMax", "argmax_param { top_k: 0 }", [(2, 3)], "top_k is 0"),
        ("ArgMax", "argmax_param { top_k: 3 axis: 0 }", [(2, 3)], "between 1 and 2"),
        ("BatchReindex", "", [(2, 3), (2, 1)], "indices must have 1 axis"),
        ("BatchReindex", "", [(0, 3), (2,)], "no samples to choose from"),
        ("Embed", "embed_param { num_output: 2 }", [(2,)], "set input_dim and num_output"),
    ],
)
def test_mistakes_are_named(kind, settings, shapes, message):
    check_error(kind, settings, shapes, message)
