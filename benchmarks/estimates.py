"""python -m benchmarks estimates: judge estimate_batch_size by the emulated GPU, by published figures, and by time."""

import argparse
import json
import statistics
from pathlib import Path

from benchmarks.command import OUT, ROOT, move_to_emulated_gpu, record

GPU_PARTS, PUBLISHED_PARTS = ("named", "generated"), ("timm", "xmem")
PARTS = (*GPU_PARTS, *PUBLISHED_PARTS, "speed")


def main(words):
    parser = argparse.ArgumentParser(prog="python -m benchmarks estimates", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}, report (default: all)")
    parser.add_argument("--out", type=Path, default=OUT, help="folder for the results")
    parser.add_argument("--only", nargs="+", help="names of workloads or models")
    parser.add_argument("--seeds", nargs=2, type=int, default=(5000, 5050), metavar=("FIRST", "END"))
    parser.add_argument(
        "--published", type=Path, default=ROOT.parent / "shared/hardware", help="folder of the CSV files"
    )
    arguments = parser.parse_args(words)
    if unknown := set(arguments.parts) - {*PARTS, "report"}:
        parser.error(f"unknown part: {', '.join(unknown)}")
    parts = [part for part in arguments.parts or PARTS if part != "report"]
    if set(GPU_PARTS) & set(parts):
        move_to_emulated_gpu(80_000)

    from batchfit.runners.process.template import shared_template

    arguments.out.mkdir(parents=True, exist_ok=True)
    with shared_template():
        for part in parts:
            for row in _measure(part)(arguments):
                record(row, arguments.out / f"estimates-{part}.jsonl")
    print(_report(arguments.out))


def _measure(part):
    from benchmarks import estimates_emulated, estimates_published, estimates_speed

    module = (
        estimates_emulated if part in GPU_PARTS else estimates_published if part in PUBLISHED_PARTS else estimates_speed
    )
    return getattr(module, part)


def _report(folder):
    describe = {"named": _emulated, "generated": _emulated, "timm": _timm, "xmem": _xmem, "speed": _speed}
    lines = []
    for part in PARTS:
        if (file := folder / f"estimates-{part}.jsonl").exists():
            latest = {row["name"]: row for row in map(json.loads, file.read_text().splitlines())}
            lines.append(f"{part}: {describe[part](list(latest.values()))}")
    return "\n".join(lines)


def _emulated(rows):
    errors = [abs(row["peak_error"]) for row in rows if row["size"]]
    shares = [row["size"] / row["maximum"] for row in rows]
    return (
        f"{sum(row['survived'] for row in rows)} of {len(rows)} survive on the emulated GPU, at a median of "
        f"{statistics.median(shares):.0%} of the maximum (least {min(shares):.0%}); error in peak reserved memory: "
        f"median {statistics.median(errors):.1%}, worst {max(errors):.1%}"
    )


def _timm(rows):
    def tally(key):
        on, above = (sum(test(row[key], row["published"]) for row in rows) for test in (int.__eq__, int.__gt__))
        return f"{on} of {len(rows)} on the published rung, {above} above it and {len(rows) - on - above} below"

    return f"{tally('rung')}; with torch 1.12's context, {tally('rung_with_old_context')}"


def _xmem(rows):
    known = [row for row in rows if row["is_comparable"]]
    ours, theirs = ([abs(row[key]) for row in known] for key in ("error", "xmem_error"))
    return (
        f"on {len(known)} records, a median error of {statistics.median(ours):.1%} (worst {max(ours):.1%}); "
        f"xMem's own is {statistics.median(theirs):.1%} (worst {max(theirs):.1%})"
    )


def _speed(rows):
    return "; ".join(
        f"{row['name']} in {row['seconds']:.1f} s ({row['cpu_seconds']:.1f} s of CPU) and {row['ram_mib']:,} MiB"
        for row in rows
    )
