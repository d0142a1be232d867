"""Times `ftctl submit` to the end of step 1, from a bf16 Llama model in the page cache.

Each job starts its own service and token cache. The model, 16 GB by default, goes under $TMPDIR.
"""

import argparse
import json
import math
import os
import random
import signal
import struct
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.product import Figures, job_of
from bench.table import Table, write_report
from bench.workloads import load_workloads
from support.cluster import trainers_under
from support.jobs import BIN, Run, Service

Shapes = dict[str, list[int]]
SHARDS = 4
TABLE = Table(
    ("data_seconds", "data s", ".2f"),
    ("plan_seconds", "plan s", ".2f"),
    ("step_seconds", "step 1 s", ".2f"),
    ("in_step_seconds", "in step 1", ".2f"),
    ("loss", "loss", ".3f"),
)


def tensor_shapes(c: dict[str, Any]) -> Shapes:
    d, mlp = c["hidden_size"], c["intermediate_size"]
    q, kv = (c[f"num_{kind}_heads"] * c["head_dim"] for kind in ("attention", "key_value"))
    block = {
        "input_layernorm": [d],
        "self_attn.q_proj": [q, d],
        "self_attn.k_proj": [kv, d],
        "self_attn.v_proj": [kv, d],
        "self_attn.o_proj": [d, q],
        "post_attention_layernorm": [d],
        "mlp.gate_proj": [mlp, d],
        "mlp.up_proj": [mlp, d],
        "mlp.down_proj": [d, mlp],
    }
    shapes = {"model.embed_tokens": [c["vocab_size"], d], "model.norm": [d]}
    for layer in range(c["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    if not c["tie_word_embeddings"]:
        shapes["lm_head"] = [c["vocab_size"], d]
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def bfloat16(value: float) -> bytes:
    return struct.pack("<f", value)[2:]


def write_shard(file: Path, shapes: Shapes, noise: bytes) -> None:
    """Norms are ones, and every matrix repeats the `noise`."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as out:
        out.write(struct.pack("<Q", len(text)) + text)
        for shape in shapes.values():
            size = 2 * math.prod(shape)
            fill = memoryview(noise if len(shape) > 1 else bfloat16(1) * shape[0])
            for written in range(0, size, len(fill)):
                out.write(fill[: size - written])
        # Otherwise the service's own first fsync could wait behind these pages.
        out.flush()
        os.fsync(out.fileno())


def write_weights(folder: Path, config: dict[str, Any]) -> None:
    rng = random.Random(0)
    # A prime length, so that a matrix's rows differ.
    noise = b"".join(bfloat16(rng.gauss(0, 0.02)) for _ in range(524_287)) * 8
    tensors = list(tensor_shapes(config).items())
    shards = {
        f"model-{n + 1:05}-of-{SHARDS:05}.safetensors": dict(tensors[n::SHARDS])
        for n in range(SHARDS)
    }
    with ThreadPoolExecutor(SHARDS) as pool:
        list(pool.map(lambda file: write_shard(folder / file, shards[file], noise), shards))
    index = {"weight_map": {name: file for file, shapes in shards.items() for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def time_first_step(service: Service, job: dict[str, Any]) -> Figures:
    """When the first event of each kind came."""
    figures: Figures = {}
    lines = []
    command: list[str | Path] = [BIN / "ftctl", "submit", service.job_file(job)[0], "--json"]
    launched = time.perf_counter()
    with subprocess.Popen(
        command, env=os.environ | service.environment, stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            event = json.loads(line)
            for kind in event.keys() & {"data", "plan", "step"}:
                figures.setdefault(f"{kind}_seconds", time.perf_counter() - launched)
            if "step" in event:
                # Cancelling would write a checkpoint first, of three times the model's size.
                for trainer in trainers_under(service.folder):
                    with suppress(ProcessLookupError):
                        os.kill(trainer, signal.SIGKILL)
                process.kill()
                step = event["step"]
                return figures | {"in_step_seconds": step["step_seconds"], "loss": step["loss"]}
    return {"error": Run(process.returncode, "".join(lines), "no step ended").error}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="full-8b-short", help="a workload of a Llama")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    options = parser.parse_args()
    [work] = load_workloads([options.name], steps=100)
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        job = job_of(replace(work, clip=1), Path(scratch))
        job["init"] = "pretrained"
        began = time.perf_counter()
        write_weights(job["model"], work.config)
        print(f"wrote the model in {time.perf_counter() - began:.1f} s")
        TABLE.print_headings("job")
        for export in (True, False):
            for kind, keys in {"lora": {"lora": {"rank": 16}}, "full": {}}.items():
                name = kind if export else f"{kind}, export: false"
                with Service(Path(tempfile.mkdtemp(dir=scratch)), devices=None) as service:
                    results[name] = time_first_step(service, job | keys | {"export": export})
                TABLE.print_row(name, results[name])
                write_report(options.json, results)
    return any("error" in figures for figures in results.values())


if __name__ == "__main__":
    sys.exit(main())
