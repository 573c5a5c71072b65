"""Every blob and gradient of random nets, against real Caffe. `pytest -s` shows the counts.

RANDOM_NETS sets how many, and RANDOM_NETS_FROM the first seed. A failure names its seed.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter

import pytest

from cupresso.engine.execution.recording import Recorder
from cupresso.layers.core.registry import layer_types

from support.random_nets import coverage
from support.random_nets.comparison import Tally, compare, prototxt
from support.random_nets.generator import random_net
from support.training import ROOT

ENOUGH_FOR_EVERY_CASE = 200
NETS_IN_MEMORY = 100
TRAINING_WAYS = {"caffe.Net", "solver.step", "one plan"}


@pytest.fixture(autouse=True)
def quiet_caffe(monkeypatch):
    monkeypatch.setenv("GLOG_minloglevel", "2")


@pytest.mark.caffe
def test_random_nets_agree_with_caffe(folder, caplog):
    caplog.set_level("ERROR", "cupresso")  # pytest would keep every line
    first = int(os.environ.get("RANDOM_NETS_FROM", 0))
    seeds = range(first, first + int(os.environ.get("RANDOM_NETS", ENOUGH_FOR_EVERY_CASE)))
    tally, cases, start = Tally(), Counter(), time.monotonic()
    for at in range(0, len(seeds), NETS_IN_MEMORY):
        nets = [random_net(seed, folder) for seed in seeds[at : at + NETS_IN_MEMORY]]
        compare(nets, folder, tally)
        for net in nets:
            cases += coverage.cases_in(net)
            tally.counts.update({"layers": len(net.layers), "layers drawn again": net.redrawn})
            if len(seeds) == 1:
                print(net.phase, prototxt(net, net.layers))
        seconds = time.monotonic() - start
        print(
            f"{at + len(nets)} nets, {len(tally.mismatches)} mismatches, {seconds:.0f} s",
            flush=True,
        )

    counted = {case: cases[case] for case in coverage.required_cases()}
    for name, count in (counted | tally.counts).items():
        print(f"{count:8} {name}")
    print(f"The largest error within the tolerance is {tally.worst:.2g}.")
    assert not tally.mismatches, "\n".join(tally.mismatches)
    if len(seeds) >= ENOUGH_FOR_EVERY_CASE:
        assert [case for case, count in counted.items() if not count] == []
        rare = tally.counts["arrays measured against what cancelled"]
        assert rare < tally.counts["arrays"] / 100


def nets_with(kind, folder):
    nets = (random_net(seed, folder) for seed in range(ENOUGH_FOR_EVERY_CASE))
    return [next(net for net in nets if net.force_backward and coverage.cases_in(net)[kind])]


@pytest.mark.caffe
@pytest.mark.parametrize("method", ["value", "gradient"])
def test_a_layer_that_is_off_by_a_thousandth_is_caught_every_way(method, folder, monkeypatch):
    layer = layer_types()["TanH"]
    right = getattr(layer, method)
    monkeypatch.setattr(layer, method, lambda *arguments: right(*arguments) * 1.001)
    # The fault comes first, so that it also reaches the float64 passes that steer the generator.
    compare(nets_with("TanH", folder), folder, tally := Tally())
    assert {line.split(", ")[1] for line in tally.mismatches} >= TRAINING_WAYS


@pytest.mark.caffe
def test_a_fault_in_the_executor_is_caught(folder, monkeypatch):
    nets = nets_with("shared parameter", folder)
    right = Recorder.backward

    def faulty(recorder, nodes, overwrites):
        right(recorder, nodes, overwrites)
        for blob in (blob for layer in recorder.net.layers for blob in layer.blobs):
            if blob.owner is not blob:
                recorder.ops.assign(blob.diff, blob.diff * 0.999)

    monkeypatch.setattr(Recorder, "backward", faulty)
    compare(nets, folder, tally := Tally())
    assert {line.split(", ")[1] for line in tally.mismatches} == TRAINING_WAYS


def test_a_seed_always_gives_the_same_net(folder):
    first, second, other = (random_net(seed, folder) for seed in (7, 7, 8))
    assert first.layers == second.layers != other.layers
    assert first.least_norms == second.least_norms


def test_every_block_of_the_schema_belongs_to_a_layer():
    read = {block for layer in layer_types().values() for block in layer.settings}
    # A Transpose layer is read as a Permute layer, and an Unpooling layer as an Upsample layer.
    read |= {"transpose_param", "unpooling_param"}
    assert read == {name for name in coverage.LAYER_FIELDS if name.endswith("_param")}


@pytest.mark.parametrize("exemption", coverage.EXEMPTIONS, ids=lambda each: each.pattern)
def test_an_exemption_is_for_cases_that_exist(exemption):
    assert any(map(exemption.covers, coverage.every_case()))


@pytest.mark.slow
def test_what_caffe_cannot_judge_has_a_test_of_its_own(folder):
    """Runs the tests that the exemptions name, and looks at the layers that they really build."""
    chosen = " or ".join(sorted({exemption.test for exemption in coverage.EXEMPTIONS}))
    command = [sys.executable, "-Pm", "pytest", "-q", "-p", "support.random_nets.recorder"]
    command += ["tests/layers", "tests/engine", "-k", f"({chosen}) and not back_ends_agree"]
    command += ["-m", "not caffe and not external and not slow"]
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    variables = {
        "RECORDED_CASES": str(folder / "cases.json"),
        "PYTHONPATH": path.rstrip(os.pathsep),
    }
    variables["GLOG_minloglevel"] = "0"  # Some of those tests read the log.
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    recorded, untested = json.loads((folder / "cases.json").read_text()), []
    for exemption in coverage.EXEMPTIONS:
        built = {case for test in recorded if exemption.test in test for case in recorded[test]}
        if "Accuracy" in built:  # Ties are in the data, which no layer's settings show.
            built.add("Accuracy with ties")
        exempted = filter(exemption.covers, coverage.every_case())
        untested += [case for case in exempted if case not in built]
    assert not untested, "\n".join(untested)
