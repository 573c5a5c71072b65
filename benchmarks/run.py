"""`make bench`: runs the CPU benchmarks, and stores their results as JSON.

Name a part to run only that, and after it any of its cases: `run.py training lenet resnet20`.
Real Caffe takes part if CAFFE_REFERENCE names the prefix that it is installed under.
"""

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent))  # `python -P` leaves it out.

import bf16_accuracy
import data_path
import footprint
import inference
import maxout
import overheads
import results
import scaling
import sparse_product
import training
import varied
import varied_inference
from driver import Driver, Settings, caffe_programs
from processes import ContenderError
from workloads import ROOT

# Each is a module with CASES, measure(case, driver) and tables(rows).
PARTS = {
    module.__name__: module
    for module in (
        training,
        varied,
        footprint,
        inference,
        varied_inference,
        bf16_accuracy,
        overheads,
        data_path,
        maxout,
        sparse_product,
        scaling,
    )
}
PAGE = ROOT / "docs" / "performance.md"


def main() -> None:
    arguments = _parser().parse_args()
    chosen = choose(arguments.names)
    failed = []
    if not arguments.no_run:
        options = {
            x: getattr(arguments, x) for x in ("threads", "cpu_time", "bf16", "avx2", "seed")
        }
        rounds = 2 if arguments.quick else Settings.rounds
        settings = Settings(rounds=rounds, compile=not arguments.eager, **options)
        if settings.bf16 and (settings.avx2 or not has_bf16()):
            raise SystemExit("--bf16 needs a processor with bf16 instructions, and no --avx2.")
        if not settings.bf16 and chosen.pop("bf16_accuracy", None):
            print("bf16_accuracy is left out, since it needs --bf16.")
        if arguments.precompile:
            return precompile(chosen, settings)
        if not caffe_programs():
            print("CAFFE_REFERENCE is not set, so Caffe is left out.")
        failed = run(chosen, settings, arguments.results)
    if arguments.publish:
        publish(list(chosen), arguments.results, PAGE)
    if failed:
        raise SystemExit(f"These cases failed: {', '.join(failed)}.")


def choose(names: Sequence[str]) -> dict[str, list[str]]:
    """Return the cases to run, by part. "step" stands for all cases that start with "step/"."""
    chosen: dict[str, list[str]] = {}
    part = None
    for name in names or PARTS:
        if name in PARTS:
            part, chosen[name] = name, []
            continue
        if part is None:
            raise SystemExit(f'"{name}" is not a part. Start with one of {", ".join(PARTS)}.')
        cases = PARTS[part].CASES
        matches = [case for case in cases if f"{case}/".startswith(f"{name}/")]
        if not matches:
            raise SystemExit(f'{part} has no case "{name}". It has {", ".join(cases)}.')
        chosen[part] += matches
    return {part: cases or PARTS[part].CASES for part, cases in chosen.items()}


def run(chosen: dict[str, list[str]], settings: Settings, store: Path) -> list[str]:
    """Measure and store the cases, and return those that failed."""
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        for part, cases in chosen.items():
            with closing(Driver(settings, Path(folder))) as driver:
                rows = _run_part(part, cases, driver, store / f"{part}.json")
            failed += [f"{part} {case}" for case in cases if case not in rows]
            if rows:
                print(f"\n{PARTS[part].tables(rows)}\n", flush=True)
    return failed


def _run_part(part: str, cases: Sequence[str], driver: Driver, path: Path) -> results.Rows:
    rows = {}
    for case in cases:
        start = time.perf_counter()
        try:
            with driver.processes:
                row = PARTS[part].measure(case, driver)
        except ContenderError as error:
            print(f"{part} {case} FAILED. {error}", flush=True)
            continue
        rows[case] = row | {"on": describe(driver.settings)}
        results.store(path, case, rows[case])
        print(f"{part} {case} ({time.perf_counter() - start:.0f} s)", flush=True)
        for entry in row.get("checks", ()):
            print(f"  {results.verdict(entry)}", flush=True)
    return rows


def precompile(chosen: dict[str, list[str]], settings: Settings) -> None:
    """Fill the cache of `torch.compile` for the cases that train, and run nothing of ours."""
    with tempfile.TemporaryDirectory() as folder, closing(Driver(settings, Path(folder))) as driver:
        for part in (part for part in chosen if part in ("training", "varied")):
            for case in chosen[part]:
                start = time.perf_counter()
                PARTS[part].steps_of(case, driver).precompile()
                print(f"{part} {case} ({time.perf_counter() - start:.0f} s)", flush=True)


def publish(parts: Sequence[str], store: Path, page: Path) -> None:
    """Write the stored results of these parts into the page. A part with none keeps its tables."""
    text = page.read_text("utf-8")
    for part in parts:
        stored = results.load(store / f"{part}.json")
        rows = {case: stored[case] for case in PARTS[part].CASES if case in stored}
        if missing := [case for case in PARTS[part].CASES if case not in stored]:
            print(f"{part} has no results for {', '.join(missing)}.")
        if rows:
            section = f"{results.conditions(rows)}\n\n{PARTS[part].tables(rows)}"
            text = results.replace_section(text, part, section)
    page.write_text(text, "utf-8")


def _processor() -> dict[str, str]:
    return dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))


def has_bf16() -> bool:
    return "avx512_bf16" in _processor().get("flags", "").split()


def describe(settings: Settings) -> str:
    """Return the machine, and each setting that is not the default, for a table's caption."""
    info = _processor()
    flags = info.get("flags", "").split()
    facts = [info.get("model name", "an unnamed processor")]
    if "cpu family" in info:
        facts[0] += f" (family {info['cpu family']})"
    if "avx512f" in flags and not settings.avx2:
        facts.append("AVX-512")
    elif "avx2" in flags:
        facts.append("AVX2")
    if settings.threads != Settings.threads:
        facts.append(f"OMP_NUM_THREADS={settings.threads}")
    if settings.rounds != Settings.rounds:
        facts.append(f"only {settings.rounds} rounds")
    if settings.cpu_time:
        facts.append("in processor time")
    return ", ".join(facts)


def _parser() -> argparse.ArgumentParser:
    cases = "\n".join(f"{part}: {' '.join(module.CASES)}" for part, module in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=cases, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="PART [CASE...]")
    parser.add_argument("--threads", type=int, default=Settings.threads)
    parser.add_argument("--seed", type=int, default=Settings.seed, help="of the generated nets")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "bench", metavar="FOLDER")
    for flag, text in {
        "--publish": "write the stored results into docs/performance.md",
        "--no-run": "measure nothing, for --publish",
        "--quick": "two rounds only",
        "--cpu-time": "use processor time, which with --threads=1 suits a busy machine",
        "--precompile": "time nothing, and fill the cache of torch.compile for later runs (slow)",
        "--eager": "leave torch.compile out, even for the nets that are in its cache",
        "--bf16": "also run in bf16, where a part can",
        "--avx2": "keep us and PyTorch from AVX-512 in training",
    }.items():
        parser.add_argument(flag, action="store_true", help=text)
    return parser


if __name__ == "__main__":
    main()
