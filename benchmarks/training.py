"""Each recipe's whole training step beside PyTorch's, and the memory that both need."""

from driver import Driver
from results import Row, Rows, figure, ratio_table, twin_check
from steps import Steps, bf16_tables, compiled_cell, cost_cells, speed_ratio
from workloads import RECIPES, changed

from cupresso.protos import caffe_pb2 as pb

CASES = list(RECIPES)


def steps_of(case: str, driver: Driver) -> Steps:
    return Steps(RECIPES[case], driver, twin=case)


def measure(case: str, driver: Driver) -> Row:
    steps, others = steps_of(case, driver), {}
    steps.warm_up()
    if any(layer.type == "Convolution" for layer in steps.solver.net_param.layer):
        others["direct"] = steps.start_ours(_without_winograd(steps.solver))
    row = steps.measure(steps.start_ours(steps.solver), others)
    times = row["milliseconds"]
    times.setdefault("direct", times["cupresso"])
    row["checks"].append(twin_check("PyTorch", times["peer"], times["twin"]))
    return row


def _without_winograd(solver: pb.SolverParameter) -> pb.SolverParameter:
    copy = changed(solver)
    for layer in copy.net_param.layer:
        if layer.type == "Convolution":
            layer.convolution_param.engine = pb.ConvolutionParameter.CAFFE
    return copy


def tables(rows: Rows) -> str:
    return "\n\n".join([ratio_table(list(map(_line, rows.values()))), *bf16_tables(rows)])


def _line(row: Row) -> Row:
    times = row["milliseconds"]
    return {
        "Net": row["title"],
        "Batch": row["input"][0],
        "Data": row["data"],
        "ms a step": figure(times["cupresso"]),
        "Eager PyTorch's": figure(times["peer"]),
        "Its plain twin's": figure(times["twin"]),
        "`torch.compile`'s": compiled_cell(row),
        "Speed ratio": speed_ratio(row),
        "Without Winograd": speed_ratio(row, "direct"),
        **cost_cells(row),
    }
