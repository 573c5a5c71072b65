"""Candidates as the trials of an Optuna study, which several runs and processes can share."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import CupressoError
from ...extras import import_optional
from ...files import StrPath
from ...formats.outputs import has_in_head, refuse_foreign_file
from ..data.arguments import new_seed
from .results import Result
from .space import SearchSpace

if TYPE_CHECKING:
    from optuna import Trial

SAMPLERS = ("tpe", "random")
_NAME, _FIXED = "cupresso", "fixed"
_VERSION = 1
# Every family is tried this many times before TPE chooses among them.
_ROUND_ROBIN_ROUNDS = 2


class Study:
    def __init__(
        self, storage: StrPath | None, sampler: str, seed: int, identity: Mapping[str, Any]
    ):
        """`identity` holds the settings that must match for trials' scores to be comparable."""
        self._optuna = optuna = import_optional("optuna", "search", "This search")
        if sampler not in SAMPLERS:
            raise CupressoError(f'The sampler is "{sampler}", but must be tpe or random.')
        self._is_random, self._seed = sampler == "random", seed
        pruner = optuna.pruners.MedianPruner(n_startup_trials=5, n_warmup_steps=5)
        if storage is not None:
            refuse_foreign_file(storage, "the log of a study", has_in_head(b'{"op_code"'))
        with self._guarded(storage):
            self._study = optuna.create_study(
                storage=self._open(storage),
                study_name=_NAME,
                load_if_exists=True,
                pruner=optuna.pruners.NopPruner() if self._is_random else pruner,
            )
            identity = {"version": _VERSION, **identity}
            if "identity" not in self._study.user_attrs:
                self._study.set_user_attr("identity", identity)
        stored = self._study.user_attrs["identity"]
        if changed := [name for name in identity if stored.get(name) != identity[name]]:
            raise CupressoError(
                f"{_shown(storage)} holds a search that differs in its {' and '.join(changed)}. "
                "Repeat that search's settings to resume it, or give another place."
            )

    def results(self) -> list[Result]:
        """Return the results of the finished trials, in the order in which they started."""
        trials = self._study.get_trials(deepcopy=False)
        return [x.user_attrs["result"] for x in trials if "result" in x.user_attrs]

    def seconds(self) -> float:
        """Return the wall-clock time that finished trials took, counting overlaps once."""
        total = reached = 0.0
        for start, length in sorted((x["started"], x["seconds"]) for x in self.results()):
            total += max(start + length - max(start, reached), 0)
            reached = max(reached, start + length)
        return total

    def ask(self, space: SearchSpace) -> tuple["Trial", str]:
        """Return a new trial and its family. They depend on the seed and the earlier trials."""
        samplers, trial = self._optuna.samplers, self._study.ask()
        seed, names = new_seed(self._seed, trial.number, 1), list(space.families)
        earlier = self._study.get_trials(deepcopy=False)[: trial.number]
        turn = sum(_FIXED not in each.user_attrs for each in earlier)
        if self._is_random or turn < _ROUND_ROBIN_ROUNDS * len(names):
            family = {"family": space.family_for(turn, self._seed)}
            with warnings.catch_warnings(action="ignore"):  # It calls itself experimental.
                sampler = samplers.PartialFixedSampler(family, samplers.RandomSampler(seed))
        else:
            sampler = samplers.TPESampler(seed=seed, n_startup_trials=0, multivariate=False)
        self._study.sampler = sampler
        return trial, trial.suggest_categorical("family", names)

    def ask_fixed(self) -> "Trial":
        """Return a new trial whose settings are not sampled."""
        trial: Trial = self._study.ask()
        trial.set_user_attr(_FIXED, True)
        return trial

    def tell(self, trial: "Trial", result: Result) -> None:
        states = self._optuna.trial.TrialState
        trial.set_user_attr("result", result)
        if (
            _FIXED in trial.user_attrs
        ):  # Only in this state do the sampler and the pruner ignore it.
            self._study.tell(trial, state=states.FAIL)
        elif result["status"] == "pruned":
            self._study.tell(trial, state=states.PRUNED)
        else:  # TPE learns from a divergence only if that counts as a bad score.
            self._study.tell(trial, float("inf") if result["score"] is None else result["score"])

    def _open(self, storage: StrPath | None) -> Any:
        if storage is None or "://" in str(storage):
            return storage
        journal, path = self._optuna.storages.journal, os.path.abspath(storage)
        # Optuna's default lock is a symbolic link, which Windows lets few users make. One that a
        # killed search has left may point nowhere, and Optuna would wait for it for ever.
        if os.path.islink(f"{path}.lock") and not os.path.exists(f"{path}.lock"):
            Path(f"{path}.lock").unlink(missing_ok=True)
        lock = journal.JournalFileOpenLock(path)
        return journal.JournalStorage(journal.JournalFileBackend(path, lock))

    @contextmanager
    def _guarded(self, storage: StrPath | None) -> Iterator[None]:
        verbosity = self._optuna.logging.get_verbosity()
        self._optuna.logging.set_verbosity(self._optuna.logging.WARNING)
        try:
            yield
        except Exception as error:  # Each database's driver has errors of its own.
            raise CupressoError(f"{_shown(storage)}: cannot hold a search: {error}") from error
        finally:
            self._optuna.logging.set_verbosity(verbosity)


def _shown(storage: StrPath | None) -> str:
    """Return the storage's name for messages, without a URL's user and password."""
    return str(storage).rpartition("@")[2] if "://" in str(storage) else str(storage)
