"""The Rocket family's MiniRocket beside aeon's: the time to fit and to predict, and the accuracy.

Each file NAME_TRAIN.* has a NAME_TEST.* beside it. aeon must be installed. It takes series of one
length, so shorter ones are padded with zeros for it. Both compile their kernels before they are
timed, and aeon's time is the better of one thread and all.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from aeon.classification.convolution_based import MiniRocketClassifier
from search_accuracy import paired_test_file

from cupresso import search

Pair = tuple[Any, Any]
_ROUNDS = 2


def ours(train: Pair, test: Any) -> Any:
    x, y = train
    lengths = {len(each) for each in (*x, *test)}
    shape = (len(x), lengths.pop() if len(lengths) == 1 else None, x[0].shape[1])
    model = search.models.Rocket(shape, len(set(y))).create_model("MiniRocket")
    model.seed = 0
    model.fit(x, y, verbose=False)
    return model.predict_labels(test)


def aeons(threads: int, train: Pair, test: Any) -> Any:
    x, y = train
    steps = max(len(each) for each in (*x, *test))
    x, test = (
        np.array([np.pad(s, ((0, steps - len(s)), (0, 0))).T for s in each]) for each in (x, test)
    )
    return MiniRocketClassifier(n_jobs=threads, random_state=0).fit(x, y).predict(test)


def timed(run: Callable[[Pair, Any], Any], train: Pair, test: Pair) -> tuple[float, float]:
    """Return the least seconds of a few rounds, and the accuracy."""
    laps = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        labels = run(train, test[0])
        laps.append(time.perf_counter() - start)
    return min(laps), float(np.mean(labels == test[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="the training file of each data set")
    rows = []
    print(f"{'':20}{'seconds':>9}{'aeon':>9}{'ratio':>9}{'accuracy':>9}{'aeon':>9}")
    for file in parser.parse_args().files:
        read = map(search.read_series, (file, paired_test_file(file)))
        train, test = ((each.X.each(), np.asarray(each.y).astype(str)) for each in read)
        seconds, accuracy = timed(ours, train, test)
        counts = {1, len(os.sched_getaffinity(0))}
        theirs = min(timed(partial(aeons, count), train, test) for count in counts)
        rows.append([seconds, theirs[0], theirs[0] / seconds, accuracy, theirs[1]])
        print(
            f"{file.name.partition('_TRAIN')[0]:19}", *(f"{x:8.4f}" for x in rows[-1]), flush=True
        )
    means = np.mean(rows, 0)
    means[2] = statistics.geometric_mean(row[2] for row in rows)
    print(f"{'mean':19}", *(f"{x:8.4f}" for x in means))


if __name__ == "__main__":
    main()
