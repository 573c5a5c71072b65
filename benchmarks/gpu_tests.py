"""The stages that run the project's tests on the card."""

import inspect
import os
import re
from collections import Counter
from collections.abc import Generator

import pytest
from gpu_stage import Note
from workloads import ROOT

SUITES = {
    "conformance": ["tests/backends", "--ignore=tests/backends/cuda"],
    # The other files of that folder are about the emulator, and about finding a card.
    "kernel": [
        f"tests/backends/cuda/test_{name}.py" for name in ("gemm", "graphs", "kernels", "tuned")
    ],
    "layer": ["tests/layers"],
    "engine": ["tests/engine", "tests/pycaffe"],
}
_MARKERS = "not caffe and not external and not install and not opencv5"
# After a fault in a kernel every later launch fails too, and only the first failures inform.
_MAX_FAILURES = 20
_MISSING_PEER = re.compile(r"ModuleNotFoundError: No module named '(cv2|onnx|onnxruntime|torch)'")


def run(note: Note, suite: str, keywords: str) -> None:
    os.chdir(ROOT)
    os.environ |= {"CUPRESSO_TEST_GPU": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    options += ["-m", _MARKERS, "-k", keywords, f"--maxfail={_MAX_FAILURES}"]
    tally = _Tally(note)
    status = pytest.main([*SUITES[suite], *options], plugins=[tally])
    counts = ", ".join(f"{count} {outcome}" for outcome, count in tally.counts.items())
    if status == pytest.ExitCode.NO_TESTS_COLLECTED and keywords:
        note(status="skipped", summary="no test matches --tests")
    elif status == pytest.ExitCode.OK and tally.counts["passed"]:
        left_out = [f"{path} needs {module}" for path, module in tally.left_out.items()]
        note(summary="; ".join([counts, *left_out]))
    elif status == pytest.ExitCode.OK and tally.counts["skipped"] and keywords:
        note(status="skipped", summary=counts)
    elif tally.failures:
        note(status="failed", summary=f"{counts}; first {next(iter(tally.failures))}")
    else:
        raise RuntimeError(f"pytest ended with {status!r}, and {counts or 'no test ran'}")


class _Tally:
    """A pytest plugin that keeps the tests that use the card, and notes each as it runs."""

    def __init__(self, note: Note) -> None:
        self._note = note
        self.counts = Counter[str]()
        self.failures: dict[str, list[str]] = {}
        self.left_out: dict[str, str] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self,
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Leave out, and name, a file whose peer is not installed. That is no fault of the card."""
        report = yield
        if report.failed and (missing := _MISSING_PEER.search(report.longreprtext)):
            self.left_out[report.nodeid] = missing[1]
            self._note(left_out=self.left_out)
            report.outcome, report.longrepr = "passed", None
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        items[:] = filter(_uses_the_card, items)
        self._note(selected=len(items))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._count(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._note(latest=nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._count(report)

    def _count(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        self.counts[report.outcome] += 1
        self._note(counts=self.counts)
        if report.failed:
            self.failures[report.nodeid] = report.longreprtext.splitlines()[-25:]
            self._note(failures=self.failures)


def _uses_the_card(test: pytest.Function) -> bool:
    if re.search(r"\[.*\b(cuda|gpu)\b", test.name) or "gpu" in test.fixturenames:
        return True
    if {"backend", "backends"} & {*test.fixturenames}:
        return False  # the same test for another back end
    return bool(re.search(r'"cuda"|check_backends_agree\(', inspect.getsource(test.function)))
