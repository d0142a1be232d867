"""Holds the product's bfloat16 loss curves, full and LoRA, to transformers' on the same batches.

The model has random weights, which transformers keeps in float32. Where we keep masters, it
computes in bfloat16 as we do. Stochastic rounding is held to plain float32 instead: masters that
start on bfloat16's grid hide their first small updates from the forward pass, and it does not.
Exits with 1 if the loss of any step is more than 1% off.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support import reference
from support.jobs import Service

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = 0.01


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="a file of chats")
    add("tokenizer", type=Path, help="a folder or a file")
    add("config", type=Path, help="a config.json whose vocabulary holds the tokenizer's")
    add("--template", type=Path, help="a chat template, if not the tokenizer's")
    add("--layers", type=int, help="instead of the config's")
    add("--steps", type=int, default=40)
    add("--batch-size", type=int, default=8)
    add("--max-length", type=int, default=1024)
    add("--json", type=Path, metavar="FILE", help="write the curves here")
    return parser.parse_args()


def save_random_model(options: argparse.Namespace, folder: Path) -> None:
    config = json.loads(options.config.read_text())
    config["num_hidden_layers"] = options.layers or config["num_hidden_layers"]
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype="bfloat16")
    model.save_pretrained(folder)
    print(f"{model.num_parameters():,} parameters on {DEVICE}")


def autocast_loss(model: Any, rows: reference.Rows) -> Tensor:
    with torch.autocast(DEVICE, torch.bfloat16):
        return reference.mean_loss(model, rows)


def compare(service: Service, job: dict[str, Any], batches: list[reference.Rows]) -> dict[str, Any]:
    run = service.run(job)
    model = reference.load(job["model"], job.get("lora.adapter")).to(DEVICE)
    rates = [step["learning_rate"] for step in run.of("step")]
    masters = "lora.adapter" in job or "optimizer.master_weights" in job
    loss_of = autocast_loss if masters else reference.mean_loss
    expected = reference.train(model, batches, rates, loss_of, fused=True)

    def largest_gap(ours: list[float], theirs: list[float]) -> float:
        return max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))

    return {
        "losses": run.losses,
        "expected_losses": expected.losses,
        "loss_gap": largest_gap(run.losses, expected.losses),
        "grad_norm_gap": largest_gap(run.grad_norms, expected.grad_norms),
    }


def main() -> int:
    options = parse_options()
    logging.disable_progress_bar()
    # cuDNN plans anew for every new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    curves = {}
    with tempfile.TemporaryDirectory() as scratch, Service(Path(scratch), devices=None) as service:
        model = service.folder / "model"
        save_random_model(options, model)
        job = {
            "model": model,
            "tokenizer": options.tokenizer.resolve(),
            "export": False,
            "data.train": options.data.resolve(),
            "data.shuffle": False,
            "data.max_length": options.max_length,
            "data.overflow": "drop",
            "train.precision": "bfloat16",
            "train.batch_size": options.batch_size,
            "train.max_steps": options.steps,
            "optimizer.warmup_steps": options.steps // 8,
        }
        if options.template:
            job["data.chat_template"] = options.template.resolve()
        rows = service.preview(job, options.steps * options.batch_size)
        batches = (reference.in_batches(rows, options.batch_size) * options.steps)[: options.steps]
        adapter = reference.save_new_adapter(model, service.folder / "adapter", r=16, lora_alpha=32)
        variants: dict[str, dict[str, Any]] = {
            "full": {"optimizer.learning_rate": 1e-4},
            "full with masters": {
                "optimizer.learning_rate": 1e-4,
                "optimizer.master_weights": True,
            },
            "lora": {"optimizer.learning_rate": 5e-4, "lora.adapter": adapter},
        }
        for name, keys in variants.items():
            curves[name] = curve = compare(service, job | keys, batches)
            print(
                f"{name}: loss {curve['losses'][0]:.4f} to {curve['losses'][-1]:.4f}, transformers "
                f"{curve['expected_losses'][0]:.4f} to {curve['expected_losses'][-1]:.4f}; largest "
                f"gap {curve['loss_gap']:.3%} in loss, {curve['grad_norm_gap']:.2%} in norm",
                flush=True,
            )
    if options.json:
        options.json.write_text(json.dumps(curves, indent=1) + "\n")
    return not all(curve["loss_gap"] <= TOLERANCE for curve in curves.values())


if __name__ == "__main__":
    sys.exit(main())
