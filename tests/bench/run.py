"""Times workloads through `ftctl submit`, beside their PyTorch peers.

The product and the tuned peer get the same rows in each step, and the same optimizer settings.
Tokens per second count real tokens, never padding, and leave out the first three steps. A ratio
marked ~ is to a figure recorded on an H200, since that peer did not run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import date
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.chart import draw_chart
from bench.workloads import LEARNING_RATE, WARMUP_STEPS, Workload, load_workloads, step_rows
from support.jobs import BIN, Run, Service, set_flags, write_rows

Figures = dict[str, Any]
# A key of the figures, its heading, and its format.
COLUMNS = [
    ("tokens_per_second", "tok/s", ",.0f"),
    ("ms_per_step", "ms", ".2f"),
    ("peak_gib", "GiB", ".1f"),
    ("planned_gib", "planned", ".1f"),
    ("mfu", "MFU", ".1%"),
    ("first_step_seconds", "step 1 s", ".1f"),
    ("loss", "loss", ".4f"),
    ("grad_norm", "norm", ".3g"),
]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["core"], help="workloads, or groups: core, shapes, memory")
    add("--peers", default="tuned,stock,fsdp", help="those to run where they apply, or none")
    add("--precision", default="bfloat16", help="such as bfloat16,float8; none runs only the peers")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="changes the job")
    add("--steps", type=int, default=0, help="how many steps to time")
    add("--chats", default="", help="chat rows to use, as `ftctl preview --json` prints them")
    add("--match-memory", action="store_true", help="limit memory to 1.1 times the tuned peer's")
    add("--standalone", action="store_true", help="run ft-trainer without the service")
    add("--keep", type=Path, metavar="DIR", help="keep the jobs, events and traces here")
    add("--json", type=Path, metavar="FILE", help="write the figures here")
    add("--chart", type=Path, metavar="FILE", help="draw the figures as SVG")
    return parser.parse_args()


def job_of(work: Workload, folder: Path) -> dict[str, Any]:
    model = folder / work.name
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(work.config))
    rows = (row for step in step_rows(work) for row in step)
    job = {
        "model": model,
        "init": "random",
        "export": False,
        "data.train": write_rows(folder / f"{work.name}.jsonl", rows),
        "data.shuffle": False,
        "train.max_steps": WARMUP_STEPS + work.steps,
        "train.batch_tokens" if work.pack else "train.batch_size": work.pack or work.batch,
        "optimizer.learning_rate": LEARNING_RATE,
        "optimizer.weight_decay": 0.01,
        "optimizer.schedule": "constant",
        "optimizer.warmup_steps": 0,
        "optimizer.max_grad_norm": work.clip,
        "resources.max_retries": 0,
    }
    if work.float32_weights:
        job["optimizer.master_weights"] = True
    if work.lora_rank:
        job["lora"] = {"rank": work.lora_rank, "alpha": work.lora_rank}
    if work.memory_cap_gib:
        job["resources.memory_limit"] = f"{work.memory_cap_gib}GiB"
    return job | work.job


def time_product(service: Service, job: dict[str, Any], options: argparse.Namespace) -> Figures:
    file, _ = service.job_file(job)
    command = (
        [BIN / "ft-trainer", file]
        if options.standalone
        else [BIN / "ftctl", "submit", file, "--json"]
    )
    lines, step_times = [], []
    launched = time.perf_counter()
    with (
        file.with_suffix(".log").open("w") as log,
        subprocess.Popen(
            [*command, *set_flags(options.set)],
            env=os.environ | service.environment,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        for line in process.stdout or ():
            lines.append(line)
            if "step" in json.loads(line):
                step_times.append(time.perf_counter() - launched)
    run = Run(process.returncode, "".join(lines), file.with_suffix(".log").read_text())
    file.with_suffix(".events").write_text(run.stdout)
    if run.returncode != 0:
        return {"error": f"exit {run.returncode}: {run.error}"}
    plan, summary, last_step = (run.of(kind)[-1] for kind in ("plan", "summary", "step"))
    return {
        "tokens_per_second": summary["tokens_per_second"],
        "ms_per_step": 1000 * summary["mean_step_seconds"],
        "peak_gib": int(summary["peak_memory_bytes"]) / 2**30,
        "planned_gib": int(plan["peak_memory_bytes"]) / 2**30,
        "mfu": summary["mfu"],
        "first_step_seconds": step_times[0],
        "last_step_seconds": step_times[-1],
        "loss": last_step["loss"],
        "grad_norm": last_step["grad_norm"],
        "device": plan["device"],
        "plan": plan,
    }


def time_peer(work: Workload, mode: str) -> Figures:
    command = [sys.executable, str(Path(__file__).with_name("pytorch_peer.py")), work.name, mode]
    command += ["--steps", str(work.steps), "--chats", work.chats]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        return {"error": f"exit {done.returncode}: {done.stderr}"}
    return json.loads(done.stdout.splitlines()[-1])


def add_ratios(figures: Figures, work: Workload, peers: dict[str, Figures]) -> None:
    figures["ratios"] = {}
    for peer in work.peers:
        measured = peers.get(peer, {}).get("tokens_per_second")
        if (speed := measured or work.h200.get(peer)) and "error" not in figures:
            figures["ratios"][peer if measured else f"~{peer}"] = (
                figures["tokens_per_second"] / speed
            )


def print_line(name: str, trainer: str, cells: list[str], rest: str) -> None:
    print(f"{name:22}{trainer:9}{''.join(cell.rjust(10) for cell in cells)}  {rest}", flush=True)


def print_figures(name: str, trainer: str, figures: Figures) -> None:
    if "error" in figures:
        return print_line(name, trainer, [], figures["error"].strip()[-1500:])
    cells = [format(figures[key], form) if key in figures else "" for key, _, form in COLUMNS]
    ratios = [f"{ratio:.2f}x {peer}" for peer, ratio in figures.get("ratios", {}).items()]
    print_line(name, trainer, cells, ", ".join(ratios))


def run_workload(
    work: Workload, service: Service, options: argparse.Namespace
) -> dict[str, Figures]:
    results: dict[str, Figures] = {}
    for peer in filter(options.peers.split(",").__contains__, work.peers):
        results[peer] = time_peer(work, peer)
        print_figures(work.name, peer, results[peer])
    job = job_of(work, service.folder)
    tuned_gib = results.get("tuned", {}).get("peak_gib") or work.h200.get("tuned_gib")
    if options.match_memory and tuned_gib:
        job.setdefault("resources.memory_limit", f"{int(1.1 * 1024 * tuned_gib)}MiB")
    for precision in options.precision.split(",") if options.precision != "none" else ():
        if precision == "float8" and "num_experts" in work.config:
            continue
        results[precision] = time_product(service, job | {"train.precision": precision}, options)
        add_ratios(results[precision], work, results)
        print_figures(work.name, precision, results[precision])
    return results


def main() -> int:
    options = parse_options()
    workloads = load_workloads(options.names, options.steps, options.chats)
    results: dict[str, dict[str, Figures]] = {}
    print_line("workload", "trainer", [heading for _, heading, _ in COLUMNS], "against")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with Service(folder, devices=None) as service:
            for work in workloads:
                results[work.name] = run_workload(work, service, options)
                # After each workload, so that a run that is cut short leaves its figures.
                if options.json:
                    report = {
                        "date": str(date.today()),
                        "command": sys.argv[1:],
                        "results": results,
                    }
                    options.json.write_text(json.dumps(report, indent=1) + "\n")
    if options.chart:
        options.chart.write_text(draw_chart(results))
    return any("error" in figures for result in results.values() for figures in result.values())


if __name__ == "__main__":
    sys.exit(main())
