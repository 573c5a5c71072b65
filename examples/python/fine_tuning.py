"""Trains on the digits 0 to 4, then reuses those features to learn 5 to 9 from 50 images."""

import tempfile
from pathlib import Path

import digits

import caffe
from caffe import layers as L


def classifier(head):
    """Weights are copied by layer name, so a head with a new name starts afresh."""
    n = digits.memory_net()
    digits.add_features(n)
    n[head] = L.InnerProduct(n.pool2, num_output=5, weight_filler=digits.XAVIER)
    n.loss = L.SoftmaxWithLoss(n[head], n.label)
    return n


def main(folder):
    images, labels = digits.load()
    is_low = labels < 5
    solver = digits.make_solver(classifier("low"), folder)
    low = images[is_low], labels[is_low]  # Caffe does not keep the arrays alive, so a name must.
    solver.net.set_input_arrays(*low)
    solver.step(200)
    weights = str(folder / "low.caffemodel")
    solver.net.save(weights)

    images, labels = images[~is_low], labels[~is_low] - 5
    for name, start in (("from scratch", None), ("fine-tuned", weights)):
        solver = digits.make_solver(classifier("high"), folder)
        if start:
            solver.net.copy_from(start)
        solver.net.set_input_arrays(images[:50], labels[:50])
        solver.step(10)
        score = digits.accuracy(solver.net, "high", images[50:], labels[50:])
        print(f"accuracy {name}: {score:.3f}")


if __name__ == "__main__":
    caffe.init_log(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
