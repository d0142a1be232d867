"""Times workloads through `ftctl submit`, beside their PyTorch peers.

The product and the tuned peer get the same rows in each step, and the same optimizer settings.
Tokens per second count real tokens, never padding, and leave out the first three steps. A ratio
marked ~ is to a figure recorded on an H200.

The peers start together, and those that compile do so by rehearsing on one layer. Only then is
each timed, alone, and then the product. "rehearsed s" is a peer's time for imports, compiling and
its first step on one layer, with the cores shared; "step 1 s" is the product's from `submit`.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.chart import Results, draw_chart
from bench.peers import rehearsed_peers
from bench.product import Figures, job_of, time_product, verify_product
from bench.table import Table, write_report
from bench.workloads import Workload, load_workloads
from support.jobs import Runner, Service

TABLE = Table(
    ("tokens_per_second", "tok/s", ",.0f"),
    ("ms_per_step", "ms", ".2f"),
    ("planned_ms", "planned", ".2f"),
    ("peak_gib", "GiB", ".1f"),
    ("planned_gib", "planned", ".1f"),
    ("mfu", "MFU", ".1%"),
    ("first_step_seconds", "step 1 s", ".1f"),
    ("first_rehearsal_step_seconds", "rehearsed s", ".1f"),
    ("loss", "loss", ".4f"),
    ("grad_norm", "norm", ".3g"),
)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["core"], help="workloads, or groups: core, shapes, memory")
    add("--peers", default="tuned,stock,fsdp", help="those to run where they apply, or none")
    add("--precision", default="bfloat16", help="such as bfloat16,float8; none runs only the peers")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="changes the job")
    add("--steps", type=int, default=0, help="how many steps to time")
    add("--chats", default="", help="rows from `ftctl preview --json`, for all but core")
    add("--match-memory", action="store_true", help="limit memory to 1.1 times the tuned peer's")
    add("--standalone", action="store_true", help="run ft-trainer without the service")
    add("--verify", action="store_true", help="check the gradients instead of timing the steps")
    add("--keep", type=Path, metavar="DIR", help="keep the jobs, events and traces here")
    add("--json", type=Path, metavar="FILE", help="write the figures here")
    add("--chart", type=Path, metavar="FILE", help="draw the figures as SVG")
    return parser.parse_args()


def ratios(speed: float, work: Workload, trainer: str, others: dict[str, Figures]) -> Figures:
    """The product's to each peer, and a peer's to its own recorded figure."""
    found = {}
    for peer in [trainer] if trainer in work.peers else work.peers:
        if measured := others.get(peer, {}).get("tokens_per_second"):
            found[peer] = speed / measured
        elif peer in work.h200:
            found[f"~{peer}"] = speed / work.h200[peer]
    return found


def time_all(
    workloads: list[Workload], folder: Path, options: argparse.Namespace, results: Results
) -> Iterator[tuple[Workload, str, Figures]]:
    """Each workload, trainer and its figures, given the `results` so far."""
    chosen = options.peers.split(",")
    wanted = [(work, peer) for work in workloads for peer in work.peers if peer in chosen]
    with rehearsed_peers(wanted, folder) as peers:
        for peer in peers:
            yield peer.work, peer.mode, peer.time()

    precisions = options.precision.split(",") if options.precision != "none" else []
    standalone = options.standalone or options.verify
    with (Runner if standalone else Service)(folder, devices=None) as runner:
        for work in workloads:
            job = job_of(work, folder)
            tuned = results[work.name].get("tuned", {})
            tuned_gib = tuned.get("peak_gib") or work.h200.get("tuned_gib")
            if options.match_memory and tuned_gib:
                job.setdefault("resources.memory_limit", f"{int(1.1 * 1024 * tuned_gib)}MiB")
            for precision in precisions:
                if precision != "float8" or work.float8:
                    spec = job | {"train.precision": precision}
                    measure = verify_product if options.verify else time_product
                    yield work, precision, measure(runner, spec, options.set)


def main() -> int:
    options = parse_options()
    workloads = load_workloads(options.names, options.steps, options.chats)
    results: Results = {work.name: {} for work in workloads}
    TABLE.print_headings(f"{'workload':22}trainer", "against")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for work, trainer, figures in time_all(workloads, folder, options, results):
            if speed := figures.get("tokens_per_second"):
                figures["ratios"] = ratios(speed, work, trainer, results[work.name])
            results[work.name][trainer] = figures
            against = (f"{ratio:.2f}x {peer}" for peer, ratio in figures.get("ratios", {}).items())
            remark = ", ".join(against)
            if report := figures.get("verified"):
                remark = f"verified {report['blocks']} blocks to {figures['largest_error']:.3f}"
            TABLE.print_row(f"{work.name:22}{trainer}", figures, remark)
            write_report(options.json, results)
    if options.chart:
        options.chart.write_text(draw_chart(results))
    return any("error" in figures for result in results.values() for figures in result.values())


if __name__ == "__main__":
    sys.exit(main())
