"""Times one workload under PyTorch and prints one JSON line, or prints its rows as JSONL."""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.workloads import load_workloads, step_rows


def report(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


def await_cue(**figures: Any) -> None:
    report(**figures)
    if not sys.stdin.readline():
        sys.exit("the benchmark has ended")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("mode", choices=["tuned", "stock", "fsdp", "rows"])
    parser.add_argument("--steps", type=int, default=0)
    parser.add_argument("--chats", default="")
    parser.add_argument(
        "--cued",
        type=Path,
        metavar="LOCK",
        help="for run.py: wait for a line of input before rehearsing, and for another before "
        "timing. Peers with the same lock file take turns to tune kernels",
    )
    options = parser.parse_args()
    [work] = load_workloads([options.workload], options.steps, options.chats)
    if options.mode == "rows":
        sys.stdout.writelines(json.dumps(row) + "\n" for rows in step_rows(work) for row in rows)
        return

    launched = time.perf_counter()
    from bench.peer import session

    session.import_libraries(work, options.mode)
    figures = {}
    if options.cued:
        compiles = work.compiles(options.mode)
        import_seconds = time.perf_counter() - launched
        await_cue(share=session.rehearsal_share(work, options.mode) if compiles else 0)
        if compiles:
            seconds = session.rehearse(work, options.mode, options.cued)
            figures["first_rehearsal_step_seconds"] = import_seconds + seconds
        await_cue()
    report(**figures, **session.time_steps(work, options.mode))
    # Unloading PyTorch in order would only keep the device from the next peer.
    os._exit(0)


if __name__ == "__main__":
    main()
