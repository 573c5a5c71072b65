import gc
import multiprocessing
import sys

import numpy as np
import pytest

from cupresso import search
from cupresso.errors import CupressoError
from cupresso.search import tuning
from cupresso.search.candidate.training import Training
from cupresso.search.tuner import annealing, ensemble

from support.series import NAMES, TINY, shorten_tuning, waves

X, Y = waves()
QUICK = {"model_types": ["CNN", "LITE"], "ensemble": 2, **TINY}


@pytest.fixture(autouse=True)
def short(monkeypatch, folder):
    shorten_tuning(monkeypatch)


def outline(tuned):
    return [(x["modeltype"], x["learning_rate"], x["score"], x["status"]) for x in tuned.results]


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_a_search_learns_and_a_resumed_one_ends_as_an_unbroken_one(sampler):
    settings = QUICK | {"sampler": sampler, "trials": 7}
    unbroken = search.tune(X, NAMES[Y], **settings)
    assert unbroken.model.evaluate(*(lambda x, y: (x, NAMES[y]))(*waves(seed=1)))[1] == 1
    search.tune(X, NAMES[Y], storage="study.log", **settings | {"trials": 3, "ensemble": 0})
    resumed = search.tune(X, NAMES[Y], storage="study.log", **settings)
    assert outline(resumed) == outline(unbroken)
    assert len({rate for _, rate, _, _ in outline(resumed)}) == 7
    np.testing.assert_array_equal(resumed.model.predict(X), unbroken.model.predict(X))


def test_tpe_prunes_and_random_does_not():
    settings = QUICK | {"model_types": "CNN", "trials": 12, "ensemble": 0, "high_lr": 5}
    for sampler, statuses in (("tpe", {"complete", "pruned"}), ("random", {"complete"})):
        assert {
            x["status"] for x in search.tune(X, Y, sampler=sampler, **settings).results
        } == statuses


def test_an_interrupted_trial_costs_no_other(monkeypatch):
    real, calls = Training.step, []

    def step(training):
        calls.append(None)
        if len(calls) == 70:
            raise KeyboardInterrupt
        return real(training)

    monkeypatch.setattr(Training, "step", step)
    settings = QUICK | {"trials": 3, "ensemble": 0, "storage": "sqlite:///study.db"}
    with pytest.raises(KeyboardInterrupt):
        search.tune(X, Y, **settings)
    assert [x["number"] for x in search.tune(X, Y, **settings).results] == [0, 1, 3]
    assert len(calls) == 100


def work(barrier):
    real = tuning._Tuner._try

    def in_step(*arguments):
        barrier.wait(60)
        real(*arguments)
        barrier.wait(60)

    tuning._Tuner._try = in_step
    search.tune(X, Y, **QUICK | {"trials": 4, "ensemble": 0, "storage": "study.log"})


def test_two_processes_share_a_study():
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)
    workers = [context.Process(target=work, args=(barrier,)) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0]
    tuned = search.tune(X, Y, **QUICK | {"trials": 4, "storage": "study.log"})
    assert [x["number"] for x in tuned.results] == [0, 1, 2, 3]
    assert len({x["learning_rate"] for x in tuned.results}) == 4


def test_one_candidate_is_in_memory_at_a_time(monkeypatch):
    real, counts = Training.__init__, []

    def counted(self, *arguments):
        counts.append(sum(type(each).__name__ == "Arena" for each in gc.get_objects()))
        real(self, *arguments)

    monkeypatch.setattr(Training, "__init__", counted)
    search.tune(X, Y, trials=3, **QUICK)
    assert counts == counts[:1] * 5


def test_a_divergence_is_recorded_and_the_search_goes_on(monkeypatch):
    real = search.models.LITE.create_model
    monkeypatch.setattr(
        search.models.LITE,
        "create_model",
        lambda self, **settings: real(self, **settings | {"learning_rate": 1e38}),
    )
    tuned = search.tune(X, Y, trials=4, **QUICK)
    assert {(x["modeltype"], x["status"]) for x in tuned.results} == {
        ("CNN", "complete"),
        ("LITE", "diverged"),
    }
    assert tuned.model.evaluate(X, Y)[1] == 1


def test_a_budget_ends_the_search_and_the_decay_in_time(monkeypatch):
    """On a clock that only training steps move, by a tenth of a second each."""
    real, clock, rates = Training.step, [0.0], []

    def step(training):
        clock[0] += 0.1
        result = real(training)
        rates.append(training._solver.optimiser.rate / training._solver.spec.base_lr)
        return result

    class Time:
        monotonic = time = staticmethod(lambda: clock[0])

    monkeypatch.setattr(Training, "step", step)
    for module in (tuning, annealing):
        monkeypatch.setattr(module, "time", Time)
    shorten_tuning(monkeypatch, 1000, 1000)
    tuned = search.tune(X, Y, budget=30, **QUICK)
    assert 27 < clock[0] < 30
    assert len(tuned.results) >= 8
    assert rates[-1] < 0.001 and max(rates[-150:]) > 0.5


@pytest.mark.parametrize(
    ("changes", "what"), [({"seed": 1}, "seed"), ({"X": X + 1}, "data"), ({"low_lr": 1}, "ranges")]
)
def test_another_search_in_the_same_storage_is_refused(changes, what):
    settings = QUICK | {"X": X, "y": Y, "trials": 1, "ensemble": 0, "storage": "study.log"}
    search.tune(**settings)
    with pytest.raises(CupressoError, match=f"study.log holds a search that differs in its {what}"):
        search.tune(**settings | changes)


def test_an_error_shows_no_password():
    with pytest.raises(CupressoError) as error:
        search.tune(X, Y, storage="nosuchdatabase://ann:secret@/db")
    assert "secret" not in str(error.value)


def test_without_optuna_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(CupressoError, match='extra "search"'):
        search.tune(X, Y)


@pytest.mark.parametrize(
    ("candidates", "expected"),
    [("a1.0 a1.1 a1.2 b1.3 c9.0", [0, 1, 3, 2]), ("a9.0 b1.0 b1.2", [1, 2, 1, 2])],
)
def test_an_ensemble_takes_close_candidates_and_prefers_other_families(candidates, expected):
    results = [
        {"number": n, "modeltype": word[0], "score": float(word[1:]), "status": "complete"}
        for n, word in enumerate(candidates.split())
    ]
    assert [x["number"] for x in ensemble.choose(results, 4, 0)] == expected
