"""Compares DPO's tokens per second with ordinary fine-tuning's, on the same rows."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.product import job_of
from bench.workloads import load_workloads
from support.jobs import Service, write_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="a file of preference rows")
    parser.add_argument("tokenizer", type=Path, help="with a chat template")
    parser.add_argument("names", nargs="+", help="workloads whose vocabulary holds the tokenizer's")
    parser.add_argument("--pairs-per-step", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Service(Path(scratch), devices=None) as service:
        for work in load_workloads(options.names, steps=12):
            job = job_of(work, service.folder)
            job.pop("train.batch_tokens", None)
            dpo = job | {
                "data.train": options.pairs.resolve(),
                "tokenizer": options.tokenizer.resolve(),
                "train.batch_size": options.pairs_per_step,
            }
            rows = service.preview(dpo, 2 * options.pairs_per_step * job["train.max_steps"])
            plain = job | {
                "data.train": write_rows(service.folder / "rows.jsonl", rows),
                "train.batch_size": 2 * options.pairs_per_step,
            }
            runs = {"dpo": service.run(dpo), "plain": service.run(plain)}
            speeds = {kind: run.of("summary")[0]["tokens_per_second"] for kind, run in runs.items()}
            ratio = speeds["dpo"] / speeds["plain"]
            print(work.name, json.dumps(speeds | {"ratio": ratio, "loss": runs["dpo"].losses[0]}))


if __name__ == "__main__":
    main()
