import gc
import multiprocessing
import sys

import numpy as np
import pytest

from cupresso import search
from cupresso.errors import CupressoError
from cupresso.search import tuning
from cupresso.search.candidate.training import Training
from cupresso.search.tuner import annealing, ensemble, finals, neighbours, trials

from support.platforms import posix_only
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
    real = trials.Trials._try_net

    def in_step(*arguments, **keywords):
        barrier.wait(60)
        real(*arguments, **keywords)
        barrier.wait(60)

    trials.Trials._try_net = in_step
    search.tune(X, Y, **QUICK | {"trials": 4, "ensemble": 0, "storage": "study.log"})


@posix_only("fork")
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
    gc.collect()
    gc.disable()  # Nothing may wait for a collection of cycles.
    try:
        search.tune(X, Y, trials=3, **QUICK)
    finally:
        gc.enable()
    assert len(counts) > 4 and len(set(counts)) == 1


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
    for module in (tuning, trials, finals, annealing):
        monkeypatch.setattr(module, "time", Time)
    shorten_tuning(monkeypatch, 1000, 1000, held_out=15)
    tuned = search.tune(X, Y, budget=150, **QUICK)
    assert 135 < clock[0] < 150
    assert len(tuned.results) >= 8
    assert rates[-1] < 0.001 and max(rates[-450:]) > 0.5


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


def test_the_finalists_are_the_best_of_each_family_even_if_it_was_pruned():
    words = ["a1.0", "a1.1", "a1.2", "b1.3", "b0.5pruned", "c9.0pruned"]
    results = [
        {"number": n, "modeltype": x[0], "score": float(x[1:4]), "status": x[4:] or "complete"}
        for n, x in enumerate(words)
    ]
    results.append({"number": 6, "modeltype": "d", "score": None, "status": "diverged"})
    assert [x["number"] for x in finals.finalists(results, 5)] == [0, 3, 5, 4, 1]


def noise(*deviations, count):
    return [np.random.default_rng(n).normal(0, x, (count, 1)) for n, x in enumerate(deviations)]


def test_many_series_weigh_independent_errors_by_their_inverse_variances():
    weights = ensemble.weigh(noise(1, 2, 30, count=100_000), 8, is_regression=True)
    assert weights == pytest.approx([0.8, 0.2, 0], abs=0.01)
    assert ensemble.weigh(noise(1, 2, 1.5, count=1000), 1, True).tolist() == [1, 0, 0]


def test_a_few_series_do_not_choose_among_candidates_that_all_get_them_right():
    weights = ensemble.weigh(noise(0.001, 0.05, 0.1, 1, count=20), 8, is_regression=False)
    assert weights == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0], abs=0.04)


def test_the_model_is_the_weighted_mean_of_its_members_and_a_resume_fits_them_again(monkeypatch):
    shorten_tuning(monkeypatch, held_out=15)  # which takes two folds
    settings = QUICK | {"model_types": ["Rocket", "CNN"], "ensemble": 8, "trials": 4}
    x = X + np.random.default_rng(0).normal(0, (150, 0.0015), X.shape)
    tuned = search.tune(x, Y, storage="study.log", **settings)
    assert [x["modeltype"] for x in tuned.results] == ["Rocket", "Rocket", "CNN", "CNN"]
    weights = [x["weight"] for x in tuned.results if x["chosen"]]
    (mean,) = (layer for layer in tuned.model.design.layers if layer.name == "mean")
    assert sorted(mean.eltwise_param.coeff) == pytest.approx(sorted(weights))
    assert sum(weights) == pytest.approx(1)
    resumed = search.tune(x, Y, storage="study.log", **settings)
    np.testing.assert_array_equal(resumed.model.predict(X), tuned.model.predict(X))


def test_a_study_with_no_rocket_gains_it_when_it_is_resumed():
    settings = QUICK | {"storage": "study.log", "ensemble": 0}
    search.tune(X, Y, **settings | {"model_types": "CNN", "trials": 1})
    tuned = search.tune(X, Y, **settings | {"model_types": ["CNN", "Rocket"], "trials": 2})
    assert [x["modeltype"] for x in tuned.results] == ["CNN", "Rocket"]


def subjects():
    """Noise, in which each subject has a pattern of their own and a label that it does not tell."""
    generator, who = np.random.default_rng(0), np.repeat(np.arange(200), 4)
    x = generator.normal(size=(200, 16, 1))[who] + generator.normal(0, 0.05, (800, 16, 1))
    return x, who % 2, who


def test_whole_groups_are_held_out():
    x, y, who = subjects()
    settings = {"model_types": "Rocket", "trials": 1, "ensemble": 0}
    assert search.tune(x, y, **settings).best["accuracy"] > 0.9
    assert search.tune(x, y, groups=who, **settings).best["accuracy"] < 0.65


def test_given_validation_data_score_the_candidates_and_train_none():
    x, y, _ = subjects()
    held = x[160:], y[160:]
    tuned = search.tune(x[:160], y[:160], model_types="Rocket", trials=1, validation_data=held)
    assert tuned.best["accuracy"] == tuned.model.evaluate(*held)[1] < 0.75


def test_a_net_that_is_too_slow_for_its_share_is_skipped(monkeypatch):
    real, clock = Training.step, [0.0]

    def step(training):
        clock[0] += 5
        return real(training)

    class Time:
        monotonic = time = staticmethod(lambda: clock[0] + next(ticks))

    ticks = iter(np.arange(10**5) * 1e-4)
    monkeypatch.setattr(Training, "step", step)
    for module in (tuning, trials, finals, annealing):
        monkeypatch.setattr(module, "time", Time)
    tuned = search.tune(X, Y, budget=100, **QUICK | {"model_types": ["Rocket", "CNN"]})
    assert {x["status"] for x in tuned.results if x["modeltype"] == "CNN"} == {"too slow"}
    assert clock[0] < 40 and tuned.model.evaluate(X, Y)[1] == 1


def test_the_baseline_of_a_large_set_is_scored_on_a_sample(monkeypatch, messages):
    monkeypatch.setattr(neighbours, "_MAX_WORK", 100 * 75 * X[0].size)
    tuned = search.tune(*waves(count=300), model_types="Rocket", trials=1, ensemble=0)
    assert tuned.baseline == {"accuracy": 1}
    assert "1-NN is scored on a sample: 75 series against 100." in messages()
