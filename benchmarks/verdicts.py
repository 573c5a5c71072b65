"""A figure beside its target."""


def report(what: str, value: float, unit: str, target: float, is_met: bool) -> None:
    verdict = "met" if is_met else "MISSED"
    print(f"  {what:34}{value:8.2f} {unit:4}target {target:g}: {verdict}", flush=True)
