"""Each recipe's whole training step beside PyTorch's, and the memory that both need."""

from functools import partial

from driver import KEEP_MEMORY, Driver
from processes import Worker
from results import Row, Rows, averages, figure, table, twin_check
from workloads import RECIPES, changed, kind_of_data, prepare, without_tests

from cupresso.protos import caffe_pb2 as pb

CASES = list(RECIPES)

# A variant of PyTorch whose first round takes so many times another's is timed no further.
_SLOWER = 1.1
_AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}


def measure(case: str, driver: Driver) -> Row:
    recipe, settings = RECIPES[case], driver.settings
    solver = without_tests(prepare(recipe, driver.folder))
    path, batch = driver.write(solver), solver.net_param.layer[0].data_param.batch_size
    start_ours = partial(driver.start, "trainers:cupresso_step", lanes=8 if settings.avx2 else None)
    workers = {"cupresso": start_ours(solver=path)}
    if any(layer.type == "Convolution" for layer in solver.net_param.layer):
        workers["direct"] = start_ours(solver=driver.write(_without_winograd(solver)))
    with start_ours(solver=path) as fresh:  # The first worker may have compiled kernels.
        megabytes = {"cupresso": peak_of_two_steps(fresh)}

    plain = _AVX2 if settings.avx2 else {}
    tuned = plain | KEEP_MEMORY
    start_twin = partial(driver.start, "torch_twins:step", name=case, batch=[batch, *recipe.image])
    start_peer = partial(driver.start, "trainers:pytorch_step", variables=tuned, solver=path)
    twins = {"twin, plain": start_twin(variables=plain), "twin, tuned": start_twin(variables=tuned)}
    peers = {
        "channels_last": start_peer(channels_last=True),
        "contiguous": start_peer(channels_last=False),
    }
    megabytes["pytorch"] = min(map(peak_of_two_steps, (twins | peers).values()))
    peers, twins = (fastest_variants(group, settings.round_seconds) for group in (peers, twins))
    workers |= peers | twins
    if settings.compile:
        workers["compiled"] = start_peer(channels_last=True, compiled=True)

    times = driver.milliseconds(workers)
    times["peer"] = min(times[name] for name in peers)
    times["twin"] = min(times[name] for name in twins)
    return {
        "batch": batch,
        "data": kind_of_data(solver, driver.folder),
        "milliseconds": times,
        "megabytes": megabytes,
        "checks": [twin_check("PyTorch", times["peer"], times["twin"])],
    }


def _without_winograd(solver: pb.SolverParameter) -> pb.SolverParameter:
    copy = changed(solver)
    for layer in copy.net_param.layer:
        if layer.type == "Convolution":
            layer.convolution_param.engine = pb.ConvolutionParameter.CAFFE
    return copy


def peak_of_two_steps(worker: Worker) -> float:
    worker.seconds_per_call(0)  # PyTorch makes its momentum only at the end of the first.
    return worker.megabytes()


def fastest_variants(peers: dict[str, Worker], seconds: float) -> dict[str, Worker]:
    laps = {
        name: worker.latest if worker.latest > seconds else worker.seconds_per_call(seconds)
        for name, worker in peers.items()
    }
    kept = {name: peers[name] for name in peers if laps[name] < _SLOWER * min(laps.values())}
    for name in peers.keys() - kept.keys():
        peers[name].close()
    return kept


def speed_ratio(row: Row, ours: str = "cupresso") -> float:
    """Return our speed over that of the faster of PyTorch's peer and its twin."""
    times = row["milliseconds"]
    return min(times["peer"], times["twin"]) / times.get(ours, times["cupresso"])


def tables(rows: Rows) -> str:
    header = ["Net", "Batch", "Data", "ms a step", "Eager PyTorch's", "Its plain twin's"]
    header += ["Speed ratio", "Without Winograd", "Peak MB", "PyTorch's"]
    has_compiled = any("compiled" in row["milliseconds"] for row in rows.values())
    if has_compiled:
        header.append("ms with `torch.compile`")
    lines = []
    for case, row in rows.items():
        times = row["milliseconds"]
        line = [RECIPES[case].title, row["batch"], row["data"]]
        line += [figure(times[name]) for name in ("cupresso", "peer", "twin")]
        line += [f"**{speed_ratio(row):.2f}**", f"{speed_ratio(row, 'direct'):.2f}"]
        line += [figure(row["megabytes"][name]) for name in ("cupresso", "pytorch")]
        if has_compiled:
            line.append(figure(times.get("compiled")))
        lines.append(line)
    ratios = ([speed_ratio(row, ours) for row in rows.values()] for ours in ("cupresso", "direct"))
    for name, *cells in zip(("Geometric mean", "Median"), *map(averages, ratios), strict=True):
        lines.append([name, "", "", "", "", "", *cells])
    return table(header, lines)
