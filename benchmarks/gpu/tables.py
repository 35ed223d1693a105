"""The table and the summary, from whatever has been recorded so far."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.gpu.jobs import PASSED, Job
from benchmarks.gpu.records import Records

HEADINGS = "case", "runs as", "time", "spread", "peak memory", "ratio", "the ledger's estimate"
MOST_NAMED = 6


def _rows(folder: Path) -> Iterator[list[str]]:
    timed, estimates = Records(folder / "timings").read(), Records(folder / "estimates").read()

    def with_estimate(case: str, row: list[str]) -> list[str]:
        seconds = estimates.get(case, {}).get("seconds", {}).get(row[1])
        return [*row, f"{seconds * 1e3:,.2f} ms" if seconds else ""]

    for case, record in timed.items():
        failed = [case, "", f"failed: {record['error']}", "", "", ""]
        yield from (with_estimate(case, row) for row in record.get("rows", [failed]))
    for task in ("kernels", "baselines"):
        for record in Records(folder / task).read().values():
            if not record["error"] and "rows" not in timed.get(case := record["case"], {}):
                time = f"under {record['seconds'] * 1e3:,.2f} ms, on a shared GPU"
                yield with_estimate(case, [case, record["contender"], time, "", "", ""])


def write_table(folder: Path) -> None:
    rows = [HEADINGS, ["---"] * len(HEADINGS), *_rows(folder)]
    lines = [f"| {' | '.join(cell.replace('|', '¦') for cell in row)} |\n" for row in rows]
    methods = (record.get("method") for record in Records(folder / "timings").read().values())
    draft = folder / "table.draft"
    draft.write_text("".join(lines) + f"\n{next(filter(None, methods), '')}\n")
    draft.replace(folder / "table.md")


def _some(lines: Sequence[str]) -> list[str]:
    rest = len(lines) - MOST_NAMED
    return [f"  {line[:200]}" for line in lines[:MOST_NAMED]] + [f"  and {rest} more"] * (rest > 0)


def summary(folder: Path, jobs: Sequence[Job], optional: Sequence[Job]) -> tuple[str, bool]:
    """And whether all went well. Those in `optional` may be cut short, as they only prepare."""
    lines, is_sound = [], all(job.outcome == PASSED for job in jobs)
    for job in (*jobs, *optional):
        tests = Records(folder / job.name).read().get("tests")
        if tests:
            found = ", ".join(f"{count} {outcome}" for outcome, count in tests["counts"].items())
            lines += [f"{job.name}: {found} ({job.outcome})", *_some(tests["failures"])]
        elif job.outcome != PASSED:
            lines.append(f"{job.name}: {job.outcome}")
    timed = Records(folder / "timings").read()
    failed = [f"{name}: {record['error']}" for name, record in timed.items() if record["error"]]
    ratios = [
        f"{name}: {r['speedup']:.2f}×" for name, r in timed.items() if r.get("speedup", 0) > 0
    ]
    lines += [f"cases: {len(timed) - len(failed)} timed, {len(failed)} failed", *_some(failed)]
    lines += ["over the fastest baseline that ran:", *_some(ratios)] * bool(ratios)
    return "\n".join(lines), is_sound and not failed
