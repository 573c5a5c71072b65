"""Times saving and loading 229 MB of weights, in Cupresso and in Caffe by turns.

Usage: CAFFE_REFERENCE=<prefix> python benchmarks/weight_files.py
Both run the same script, in the temporary folder. Only Cupresso's saves wait for the disk.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

ROUNDS = 5
NET = """
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 1 dim: 14000 } } }
layer { name: "y" type: "InnerProduct" bottom: "x" top: "y"
        inner_product_param { num_output: 4096 weight_filler { type: "uniform" } } }
"""
SCRIPT = """
import json, os, time
import caffe

net, seconds = caffe.Net("net.prototxt", caffe.TEST), {}
weights = net.params["y"][0].data
expected = weights[::97].copy()
for path, save, load in [("w", "save", "copy_from"), ("w.h5", "save_hdf5", "load_hdf5")]:
    for name in (save, load):
        start = time.perf_counter()
        getattr(net, name)(path)
        seconds[name] = time.perf_counter() - start
        if name == save:
            weights[...] = 0
    assert (weights[::97] == expected).all()
    os.remove(path)
print(json.dumps(seconds))
"""


def main() -> None:
    pythons = {
        "Cupresso": [sys.executable],
        "Caffe": [os.path.join(os.environ["CAFFE_REFERENCE"], "bin", "python"), "-I"],
    }
    times: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    environment = os.environ | {"GLOG_minloglevel": "2"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "net.prototxt").write_text(NET)
        for _ in range(ROUNDS):
            for name, python in pythons.items():
                line = subprocess.check_output([*python, "-c", SCRIPT], cwd=folder, env=environment)
                for call, seconds in json.loads(line).items():
                    times[call][name].append(seconds)
    print(f"| Median seconds of {ROUNDS} | {' | '.join(pythons)} |\n|---|---|---|")
    for call, columns in times.items():
        medians = (f"{statistics.median(columns[name]):.3f}" for name in pythons)
        print(f"| `{call}` | {' | '.join(medians)} |")


if __name__ == "__main__":
    main()
