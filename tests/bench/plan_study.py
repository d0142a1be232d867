"""Holds the plan's peak memory and step time against what varied jobs then measure on a GPU.

Memory is in GiB. Each "off" is the plan's error as a share of the measurement.
"""

import argparse
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.product import Figures, gib, job_of, time_product
from bench.table import Table, write_report
from bench.workloads import Workload, read_table
from support.jobs import Runner, write_rows
from support.models import sentence, write_tokenizer

MODELS = read_table()["models"]
MODELS["moe"] = MODELS["qwen3-30b-a3b"] | {"num_hidden_layers": 2}
MODELS["8b-quarter"] = MODELS["llama-3.1-8b"] | {"num_hidden_layers": 8}
PARTS = ["weights", "gradients", "optimizer", "activations", "logits"]
TABLE = Table(
    *((f"{part}_gib", part[:7], ".2f") for part in PARTS),
    ("planned_gib", "planned", ".2f"),
    ("peak_gib", "peak", ".2f"),
    ("memory_error", "off", "+.1%"),
    ("planned_ms", "plan ms", ".1f"),
    ("ms_per_step", "mean", ".1f"),
    ("median_ms", "median", ".1f"),
    ("time_error", "off", "+.0%"),
)


def fixed(model: str, rows: int, length: int, steps: int = 3, **keys: Any) -> Workload:
    return Workload("", "plans", MODELS[model], "fixed", length, rows, steps, clip=1, **keys)


def chats(model: str, rows: int = 0, pack: int = 0, steps: int = 6, **keys: Any) -> Workload:
    return replace(fixed(model, rows, 2048, steps, pack=pack, **keys), rows="chat")


def train(**keys: Any) -> dict[str, Any]:
    return {f"train.{key}": value for key, value in keys.items()}


EVAL_SET = {"data.eval": {"synthetic": {"rows": 8, "min_length": 64, "max_length": 4096}}}
DPO: dict[str, Any] = {"dpo": {}}
JOBS = {
    "tiny-masters": fixed("tiny", 64, 128, steps=40, float32_weights=True),
    "0.5b-512": fixed("qwen2.5-0.5b", 1, 512, steps=30),
    "0.5b-float32": fixed("qwen2.5-0.5b", 1, 1024, job=train(precision="float32")),
    "0.5b-lora8-chats": chats("qwen2.5-0.5b", pack=8192, lora_rank=8),
    "0.5b-32k": fixed("qwen2.5-0.5b", 1, 32768, steps=1),
    "0.5b-offload-all": fixed("qwen2.5-0.5b", 2, 2048, job={"sharding.offload": "all"}),
    "0.6b-chats": chats("qwen3-0.6b", pack=8192),
    "0.6b-float16": fixed("qwen3-0.6b", 2, 2048, job=train(precision="float16")),
    "0.6b-masters-eval": chats("qwen3-0.6b", pack=4096, float32_weights=True, job=EVAL_SET),
    "0.6b-selective": fixed("qwen3-0.6b", 2, 4096, job=train(recompute="selective")),
    "0.6b-under-6gib": fixed("qwen3-0.6b", 1, 8192, steps=2, memory_cap_gib=6),
    "0.6b-dpo": chats("qwen3-0.6b", rows=8, job=DPO),
    "1b-full-recompute": fixed("llama-3.2-1b", 1, 8192, job=train(recompute="full")),
    "1b-micro-batches": fixed("llama-3.2-1b", 8, 1024, job=train(micro_batch_tokens=2048)),
    "1b-float8": fixed("llama-3.2-1b", 4, 2048, job=train(precision="float8")),
    "1b-lora16-16-rows": chats("llama-3.2-1b", rows=16, steps=10, lora_rank=16),
    "1b-lora32-float16": chats(
        "llama-3.2-1b", pack=4096, lora_rank=32, job=train(precision="float16")
    ),
    "1b-lora16-under-2gib": fixed("llama-3.2-1b", 1, 2048, lora_rank=16, memory_cap_gib=2),
    "4b-lora64-chats": chats("qwen3-4b", pack=4096, steps=3, lora_rank=64),
    "8b-quarter-512": fixed("8b-quarter", 1, 512, steps=20),
    "8b-quarter-4k": fixed("8b-quarter", 1, 4096, job=train(recompute="none")),
    "8b-quarter-lora16-float8": chats(
        "8b-quarter", pack=8192, lora_rank=16, job=train(precision="float8")
    ),
    "moe-8k": fixed("moe", 1, 8192),
    "moe-float8": fixed("moe", 2, 4096, job=train(precision="float8")),
    "moe-lora16-chats": chats("moe", pack=8192, lora_rank=16),
}


def preference_data(folder: Path, pairs: int) -> dict[str, Path]:
    rng = random.Random(0)

    def text() -> str:
        return " ".join(sentence(rng) for _ in range(rng.randint(5, 30)))

    rows = ({"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(pairs))
    write_tokenizer(folder)
    return {"data.train": write_rows(folder / "pairs.jsonl", rows), "tokenizer": folder}


def study(work: Workload, runner: Runner, overrides: list[str]) -> Figures:
    job = job_of(work, runner.folder)
    if "dpo" in job:
        job |= preference_data(job["model"], work.batch * job["train.max_steps"])
    figures = time_product(runner, job, overrides)
    if "error" not in figures:
        memory = figures["plan"]["memory"]
        figures |= {f"{part}_gib": gib(memory[f"{part}_bytes"]) for part in PARTS}
        figures["memory_error"] = figures["planned_gib"] / figures["peak_gib"] - 1
        figures["time_error"] = figures["planned_ms"] / figures["ms_per_step"] - 1
    return figures


def choices(figures: Figures) -> str:
    keys = ("micro_batch_tokens", "recompute", "offload")
    return ", ".join(str(figures["plan"][key]) for key in keys) if "plan" in figures else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="jobs: " + ", ".join(JOBS))
    parser.add_argument("names", nargs="*", help="run only the jobs with one of these in the name")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    options = parser.parse_args()
    names = [name for name in JOBS if any(part in name for part in options.names or [""])]
    if not names:
        parser.error("no job has such a name; --help lists them")
    results = {}
    TABLE.print_headings("job", "micro-batch, recompute, offload")
    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(Path(scratch), devices=None)
        for name in names:
            results[name] = study(replace(JOBS[name], name=name), runner, options.set)
            TABLE.print_row(name, results[name], choices(results[name]))
            write_report(options.json, results)
    ran = [figures for figures in results.values() if "error" not in figures]
    for what in ("memory", "time") if ran else ():
        errors = [figures[f"{what}_error"] for figures in ran]
        print(f"{what} over {len(ran)} jobs: from {min(errors):+.1%} to {max(errors):+.1%}")
    return len(ran) < len(results)


if __name__ == "__main__":
    sys.exit(main())
