"""Times the demo's steps on the CPU, and the same batches in transformers with PEFT."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support import reference
from support.jobs import ROOT, Service, set_flags

JOB = ROOT / "examples/demo/job.yaml"
MODEL, BATCH_SIZE, RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10, help="at most one epoch's 10")
    steps = parser.parse_args().steps
    overrides = [
        "data.shuffle=false",
        f"train.max_steps={steps}",
        "export=false",
        "output_dir=null",
    ]
    with tempfile.TemporaryDirectory() as scratch, Service(Path(scratch), "cpu:1") as service:
        rows = service.ftctl("preview", JOB, "--json", "--rows", str(steps * BATCH_SIZE)).events
        run = service.ftctl("submit", JOB, "--json", *set_flags(overrides))
    seconds = sum(step["step_seconds"] for step in run.of("step"))
    print(f"Finetuned     {seconds:6.1f} s, last loss {run.losses[-1]:.3f}", flush=True)

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    adapter = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model = get_peft_model(reference.load(MODEL), adapter)
    rates = [step["learning_rate"] for step in run.of("step")]
    start = time.perf_counter()
    curve = reference.train(model, reference.in_batches(rows, BATCH_SIZE), rates, fused=True)
    print(f"transformers  {time.perf_counter() - start:6.1f} s, last loss {curve.losses[-1]:.3f}")


if __name__ == "__main__":
    main()
