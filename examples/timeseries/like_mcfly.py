"""A search as mcfly's users write it, with a family of our own beside two that are built in."""

import tempfile
from pathlib import Path

import numpy as np

from cupresso import search as mcfly

DATA = Path(__file__).resolve().parents[2] / "data" / "timeseries"


class OneWideLayer:
    model_name = "OneWideLayer"

    def __init__(self, x_shape, number_of_classes, metrics, widest_kernel=32, **other_ranges):
        self.x_shape, self.classes, self.metrics = x_shape, number_of_classes, metrics
        self.widest_kernel = widest_kernel

    def generate_hyperparameters(self):
        return {"kernel": np.random.randint(4, self.widest_kernel + 1)}

    def create_model(self, kernel, task):
        layers = f"""
          layer {{
            name: "conv" type: "Convolution" bottom: "series" top: "conv"
            convolution_param {{
              num_output: 64 kernel_size: {kernel} weight_filler {{ type: "xavier" }}
            }}
          }}
          layer {{
            name: "peak" type: "Pooling" bottom: "conv" top: "peak"
            pooling_param {{ pool: MAX global_pooling: true }}
          }}
          layer {{
            name: "scores" type: "InnerProduct" bottom: "peak" top: "scores"
            inner_product_param {{ num_output: {self.classes} }}
          }}
        """
        return mcfly.Model(layers, self.x_shape, self.classes, task, 0.01, metrics=self.metrics)


def read(part):
    """Return a list of series, since their lengths differ, and their labels."""
    text = (DATA / f"PickupGestureWiimoteZ_{part}.ts").read_text()
    pairs = [line.split(":") for line in text.split("@data")[1].split()]
    return [np.array(values.split(","), float) for values, _ in pairs], [y for _, y in pairs]


X, y = read("TRAIN")
# The file has five series of each person in a row. The first of them validates.
X_train, y_train = ([each for n, each in enumerate(part) if n % 5] for part in (X, y))
model, hyperparameters, model_type, nearest_neighbour = mcfly.find_best_architecture(
    X_train,
    y_train,
    X[::5],
    y[::5],
    number_of_models=3,
    nr_epochs=30,
    model_types=["LITE", "CNN", OneWideLayer],
    low_lr=2,
    high_lr=3,
    cnn_max_layers=3,
    cnn_max_fc_nodes=64,
    widest_kernel=24,
    early_stopping_patience=None,
    verbose=False,
    seed=0,
)
print(f"The best is {model_type} with {hyperparameters}")
model.fit(X, y, batch_size=20, epochs=50, verbose=False)
with tempfile.TemporaryDirectory() as folder:
    model.save(folder)
    loss, accuracy = mcfly.load_model(folder).evaluate(*read("TEST"))
print(f"test accuracy = {accuracy:.4f}")
