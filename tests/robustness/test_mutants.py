"""Damaged files run, or raise our own error, within seconds and inside their buffers.

FUZZ_SECONDS makes each kind go on for so long, and FUZZ_SEED is the first seed.
"""

import itertools
import os
import signal
import subprocess
import sys
import time
import traceback

import pytest

from cupresso.backends.backend import Backend

from support import guards
from support.mutants import KINDS, try_mutant
from support.platforms import posix_only
from support.training import ROOT

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore")]

SECONDS, FIRST = (int(os.environ.get(name, 0)) for name in ("FUZZ_SECONDS", "FUZZ_SEED"))
PATIENCE = 10  # seconds of processor time


def too_slow(*_):
    raise TimeoutError


@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@posix_only("a timer signal")
def test_a_mutant_runs_or_is_refused(kind, count, monkeypatch, request):
    # A large net may rightly take long. On a small machine it is refused instead.
    monkeypatch.setattr(Backend, "capacity", property(lambda _: 20e6))
    if count > 12:
        guards.install(("start", "end")[(KINDS.index(kind) + FIRST) % 2], monkeypatch.setattr)
    previous = signal.signal(signal.SIGVTALRM, too_slow)
    request.addfinalizer(lambda: signal.signal(signal.SIGVTALRM, previous))
    outcomes, faults, end = [], {}, time.monotonic() + SECONDS
    for seed in itertools.count(FIRST):
        if seed >= FIRST + count and time.monotonic() > end:
            break
        with open("seed", "w") as file:  # for whoever looks into a crash
            print(kind.__name__, seed, file=file)
        signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
        try:
            outcomes.append(try_mutant(kind, seed))
        except Exception as error:
            frames = [
                x
                for x in traceback.extract_tb(error.__traceback__)
                if "site-pack" not in x.filename
            ]
            place = frames[-2 if isinstance(error, TimeoutError) else -1]
            faults.setdefault(f"{place.filename}:{place.lineno}", f"seed {seed}: {error!r}"[:200])
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    print(f"{kind.__name__}: {len(outcomes)} mutants, of which {sum(outcomes)} ran")
    assert not faults, "\n".join(f"{place}: {fault}" for place, fault in faults.items())
    assert any(outcomes), "All were refused, so none reached the code behind the checks."
    # The reader of logs passes over the lines that it does not know, and so refuses none.
    assert kind.__name__ == "logs" or not all(outcomes), "None was refused, so none was damaged."


@pytest.mark.slow
@pytest.mark.parametrize("side", ["start", "end"])
def test_the_conformance_suite_stays_inside_its_buffers(side):
    files = [f"tests/backends/test_{name}.py" for name in ("windows", "map", "reduce", "loop")]
    files.append("tests/backends/test_bfloat16.py")
    command = [sys.executable, "-Pm", "pytest", "-q", *files, "-k", "cpu", "-m", "not slow"]
    environment = os.environ | {"CUPRESSO_TEST_GUARD": side}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[:3000]


@pytest.mark.slow
@pytest.mark.parametrize(("side", "shift"), [("start", -1), ("end", 1), ("end", 0)])
def test_the_guards_catch_a_step_of_one_element(side, shift):
    script = f"""
from support import guards, programs, backends
guards.install({side!r}, setattr)
def build(ops, x):
    return ops.copy(x.view(x.shape, x.strides, {shift}))
programs.run(backends.backend_named("cpu"), build, [1.0] * 7)
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    result = subprocess.run([sys.executable, "-Pc", script], env=environment)
    assert result.returncode == (-signal.SIGSEGV if shift else 0)
