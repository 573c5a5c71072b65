"""The nets of the part `varied` through `caffe.dnn` and `Net.forward`, with random weights."""

from deploy_models import write_random
from driver import Driver
from predictions import BATCHES, Predictions, peer_cells, tables_by_batch
from results import Row, Rows, figure
from varied_nets import NAMES, recipe_of

CASES = [f"{name}/{batch}" for batch in BATCHES for name in NAMES]

_MOST_PIXELS = 80 * 80  # In a batch of several, the images' sides are halved until they fit this.


def measure(case: str, driver: Driver) -> Row:
    name, _, batch = case.rpartition("/")
    recipe = recipe_of(name, driver.settings.seed)
    channels, height, width = recipe.image
    while batch != "1" and height * width > _MOST_PIXELS:
        height, width = height // 2, width // 2
    folder = driver.folder / case.replace("/", "_")
    write_random(recipe.solver, (int(batch), channels, height, width), folder, recipe.words)
    predictions = Predictions(folder, driver)
    predictions.start_ours()
    predictions.start("pycaffe", "pycaffe_calls:forward", "pycaffe")
    return predictions.measure() | {"title": recipe.title}


def _cells(row: Row) -> Row:
    times = row["milliseconds"]
    ours = {"ms for `caffe.dnn`": times["cupresso"], "`Net.forward`": times["pycaffe"]}
    return {name: figure(time) for name, time in ours.items()} | peer_cells(row)


def tables(rows: Rows) -> str:
    return "\n\n".join(tables_by_batch(rows, _cells))
