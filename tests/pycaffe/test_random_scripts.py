"""Scripts that call, read and write in a random order see what they see in real Caffe.

Which blobs a pass keeps depends on what the script has done before, so the order matters here.
"""

import pytest

from support.nets import input_layers, layer
from support.real_caffe import Job, run_jobs
from support.scripts import run_script

NET = (
    input_layers({"x": (2, 2, 5, 5), "label": (2,)})
    + layer("Convolution", "convolution_param { num_output: 3 kernel_size: 3 }", "x", "a", "a")
    + layer("ReLU", "relu_param { negative_slope: 0.2 }", "a", "a", "relu")
    + layer("Convolution", "convolution_param { num_output: 3 kernel_size: 1 }", "a", "b", "b")
    + layer("Sigmoid", "", "b", "c", "c")
    + layer("Eltwise", "", "a c", "sum", "sum")
    + layer("Pooling", "pooling_param { pool: AVE global_pooling: true }", "sum", "mean", "mean")
    + layer("InnerProduct", "inner_product_param { num_output: 4 }", "mean", "hidden", "hidden")
    + layer("TanH", "", "hidden", "hidden", "tanh")
    + layer("InnerProduct", "inner_product_param { num_output: 3 }", "hidden", "scores", "scores")
    + layer("SoftmaxWithLoss", "", "scores label", "loss", "loss")
)
SCRIPT = """
random = np.random.RandomState(seed)

def pick(items):
    return list(items)[random.randint(len(items))]

def scramble(array):
    array[...] = 0.5 * random.standard_normal(array.shape)

with open("net.prototxt", "w") as file:
    file.write("force_backward: true " + text)
with open("solver.prototxt", "w") as file:
    file.write('net: "net.prototxt" base_lr: 0.05 momentum: 0.5 lr_policy: "fixed"')
solver = caffe.get_solver("solver.prototxt") if seed % 2 else None
net = solver.net if solver else caffe.Net("net.prototxt", caffe.TEST)
parameters = [blob for blobs in net.params.values() for blob in blobs]
for blob in parameters + [net.blobs["x"]]:
    scramble(blob.data)
net.blobs["label"].data[...] = [0, 2]
# Caffe's Split layers share memory with their bottom only once they have run.
net.forward()
names = [name for name in net.blobs if name not in ("label", "loss")]
layers = [name for name in net._layer_names if name not in ("x", "label")]
held = {}

for turn in range(60):
    action = pick(range(14))
    start, end = sorted([pick(layers), pick(layers)], key=layers.index)
    if action == 0:
        net.forward()
    elif action == 1:
        # A pass that stops before an in-place layer spoils that layer's gradient only in Caffe.
        net.forward(start=start, end={"a": "relu", "hidden": "tanh"}.get(end, end))
    elif action == 2:
        net.backward(end="a")
    elif action == 3:
        net.backward(start=end, end=start)
    elif action == 4 and solver:
        solver.step(1 + turn % 3)
    elif action == 4:
        net.forward()
        net.backward(end="a")
    elif action == 5:
        scramble(net.blobs[pick(names)].data)
    elif action == 6:
        scramble(net.blobs[pick(names)].diff)
    elif action == 7:
        scramble(pick(parameters).data)
    elif action == 8:
        blob = pick(parameters + [net.blobs[name] for name in names])
        held[pick(range(3))] = blob.data if turn % 2 else blob.diff
    elif action == 9 and held:
        scramble(held[pick(sorted(held))])
    elif action == 10:
        net.clear_param_diffs()
    else:
        blob = pick(parameters + [net.blobs[name] for name in names])
        results["%d data" % turn] = blob.data.copy()
        results["%d diff" % turn] = blob.diff.copy()
    for key, array in held.items():
        results["%d held %d" % (turn, key)] = array.copy()
for number, blob in enumerate(parameters + [net.blobs[name] for name in names]):
    results["end data %d" % number] = blob.data.copy()
    results["end diff %d" % number] = blob.diff.copy()
"""


@pytest.mark.caffe
def test_random_scripts_see_what_they_see_in_caffe(folder, caplog):
    caplog.set_level("ERROR", "cupresso")
    jobs = [Job(SCRIPT, {"text": NET, "seed": seed}) for seed in range(40)]
    wrong = []
    for job, expected in zip(jobs, run_jobs(jobs, folder), strict=True):
        actual = run_script(job.script, **job.settings)
        assert actual.keys() == expected.keys()
        for key, array in actual.items():
            if not abs(array - expected[key]).max() <= 1e-4 * max(1, abs(expected[key]).max()):
                wrong.append(f"seed {job.settings['seed']}: {key}")
                break
    assert not wrong
