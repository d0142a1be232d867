"""Shows what FP8 costs: trains a model in bfloat16, then fine-tunes it in each precision.

Exits with 1 if a held-out loss in FP8 is more than 1% from bfloat16's.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support.jobs import Service

TOLERANCE = 0.01


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a config.json")
    parser.add_argument("tokenizer", type=Path, help="with a chat template")
    for name in ("pretrain", "tune", "held_out"):
        parser.add_argument(name, type=Path, help="a file of rows")
    parser.add_argument("--layers", type=int, help="instead of the config's")
    options = parser.parse_args()
    config = json.loads(options.config.read_text())
    config["num_hidden_layers"] = options.layers or config["num_hidden_layers"]
    gaps = []
    with tempfile.TemporaryDirectory() as scratch, Service(Path(scratch), devices=None) as service:
        (model := service.folder / "model").mkdir()
        (model / "config.json").write_text(json.dumps(config))
        steps = {"train.max_steps": 300, "train.precision": "bfloat16"}
        scratch_job = {
            "model": model,
            "init": "random",
            "tokenizer": options.tokenizer.resolve(),
            "data.train": options.pretrain.resolve(),
            "train.batch_tokens": 4096,
            "optimizer.learning_rate": 5e-4,
        }
        base = service.run(steps | scratch_job)
        print(f"{int(base.of('plan')[0]['parameters']):,} parameters, loss {base.losses[-1]:.3f}")
        job = steps | {
            "model": base.output,
            "export": False,
            "data.train": options.tune.resolve(),
            "data.eval": options.held_out.resolve(),
            "eval.every_steps": 300,
        }
        variants: dict[str, dict[str, Any]] = {
            "full": {"optimizer.learning_rate": 2e-4},
            # Short enough for factors, and so for FP8 inside the update.
            "full, short steps": {"optimizer.learning_rate": 1e-4, "train.batch_size": 2},
            "lora": {"lora": {}},
        }
        for name, keys in variants.items():
            runs = [
                service.run(job | keys | {"train.precision": p}) for p in ("bfloat16", "float8")
            ]
            half, float8 = (run.of("eval")[-1]["loss"] for run in runs)
            gaps.append(float8 / half - 1)
            print(
                f"{name}: held-out loss {runs[0].of('eval')[0]['loss']:.4f} to {half:.4f} in "
                f"bfloat16 and {float8:.4f} in FP8, {gaps[-1]:+.2%}; "
                + " and ".join(f"{r.of('summary')[0]['tokens_per_second']:,.0f}" for r in runs)
                + " tokens/s",
                flush=True,
            )
    return max(map(abs, gaps)) > TOLERANCE


if __name__ == "__main__":
    sys.exit(main())
