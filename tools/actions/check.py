"""`caffe check`: prints a net's shapes and costs, and lints it."""

from dataclasses import dataclass, replace

from ...engine.analysis.lint import warn_of_net, warn_of_solver
from ...engine.analysis.summary import LayerSummary, NetSummary, summarize
from ...engine.log import quiet
from ...engine.net.weights import share_weights
from ...engine.solver.early_stopping import EarlyStopping
from ...engine.solver.nets import test_sources, train_source
from ...engine.solver.schedules import Schedule
from ...engine.solver.settings import check_settings
from ...engine.solver.update_rules import rule_class
from ...errors import CupressoError
from ...export.drawing.layer_text import printable, shapes_of
from ...layers.core.registry import layer_types
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import is_solver, read_net, read_solver
from ..flags import flag, parse_flags, sizes_in
from ..reading_flags import ReadingFlags

_USAGE = """
caffe check FILE

Prints each layer's shapes and costs for a net or a solver, and warns of likely mistakes. It needs
no data or weights, and imports no Python layer.
"""


@dataclass(frozen=True)
class NetFlags(ReadingFlags):
    """Which net of a file, for `check` and `draw`."""

    phase: str = flag("", "TRAIN or TEST. By default, TRAIN if the net has a loss.")
    level: int = flag(0, "The net's level.")
    stage: str = flag("", "The net's stages, separated by commas.")
    shape: str = flag("", "One record's shape, such as 3,32,32, if the data are missing.")

    @property
    def sample(self) -> tuple[int, ...] | None:
        return sizes_in(self.shape, "shape") if self.shape else None

    def summarize(self, path: str) -> tuple[str, NetSummary]:
        """Return the phase and the summary of a net, or of a solver's training net."""
        if self.phase.upper() not in ("", "TRAIN", "TEST"):
            raise CupressoError(f'--phase is "{self.phase}", but takes TRAIN or TEST.')
        with quiet():
            source = (
                train_source(read_solver(path))[0]
                if is_solver(path)
                else read_net(path, layer_types())
            )
        trains = any(
            "Loss" in layer.type or any(layer.loss_weight) for layer in source.message.layer
        )
        phase, state = self.phase.upper() or ("TRAIN" if trains else "TEST"), source.message.state
        state.phase, state.level = pb.Phase.Value(phase), self.level or state.level
        state.stage.extend(filter(None, self.stage.split(",")))
        return phase, summarize(source, state, self.sample)


def main(argv: list[str]) -> None:
    flags, paths = parse_flags(NetFlags, argv, _USAGE)
    if len(paths) != 1:
        raise CupressoError("Give one file: a net or a solver.")
    if is_solver(paths[0]):
        _check_solver(paths[0], flags)
        return
    phase, found = flags.summarize(paths[0])
    warn_of_net(found.layers)
    _print(f"{paths[0]}, in {phase}", found)
    rules = [
        rule
        for x in read_net(paths[0], layer_types()).message.layer
        for rule in (*x.include, *x.exclude)
    ]
    if phase == "TRAIN" and not flags.phase and any(rule.HasField("phase") for rule in rules):
        _, found = replace(flags, phase="TEST").summarize(paths[0])
        warn_of_net(found.layers)
        _print(f"\n{paths[0]}, in TEST", found)


def _check_solver(path: str, flags: NetFlags) -> None:
    solver = read_solver(path)
    solver.message.train_state.stage.extend(filter(None, flags.stage.split(",")))
    check_settings(solver)
    Schedule(solver)
    rule = rule_class(solver)(solver)
    with quiet():
        train = summarize(*train_source(solver), flags.sample)
        tests = [summarize(*source, flags.sample) for source in test_sources(solver)]
    nets = [test.net for test in tests if test.net and all(x.node for x in test.layers)]
    if train.net:
        for net in nets:
            share_weights(net, train.net)
    if solver.message.HasField("watch") and len(nets) == len(tests):
        EarlyStopping(solver, nets)
    warn_of_solver(solver, train.layers)
    warn_of_net(train.layers, solver.message.iter_size)
    _print("The training net", train)
    weights, tops = (
        4 * sum(x.parameters for x in train.layers),
        sum(x.top_bytes for x in train.layers),
    )
    total = _bytes((2 + rule.histories) * weights + 2 * tops)
    print(f"With gradients and {rule.name}'s history, and with no buffer reused: {total}")
    for number, test in enumerate(tests):
        warn_of_net(test.layers)
        _print(f"\nTest net #{number}", test)


def _print(title: str, found: NetSummary) -> None:
    rows = [("Layer", "Type", "Tops", "Parameters", "FLOPs", "Memory"), *map(_row, found.layers)]
    known = [layer for layer in found.layers if layer.node]
    parameters, flops = sum(x.parameters for x in known), sum(x.flops for x in known)
    memory = _bytes(4 * parameters + sum(x.top_bytes for x in known))
    rows.append(("Total", "", "", f"{parameters:,}", f"{flops:,}", memory))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(title)
    for row in rows:
        cells = zip(row, "<<<>>>", widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells))


def _row(layer: LayerSummary) -> tuple[str, str, str, str, str, str]:
    spec = layer.declaration.spec
    start = printable(spec.name), printable(spec.type), shapes_of(layer)
    if layer.node is None:
        return (*start, "?", "?", "?")
    memory = _bytes(4 * layer.parameters + layer.top_bytes)
    return (*start, f"{layer.parameters:,}", f"{layer.flops:,}", memory)


def _bytes(count: int) -> str:
    return f"{count / 1e6:,.2f} MB"
