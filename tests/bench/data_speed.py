"""Times worker/data beside transformers and tokenizers, on one core each, by CPU time.

python tests/bench/data_speed.py MODEL_FOLDER CHATS.jsonl TEXT.jsonl [--gigabytes 2]
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DRIVER = Path(__file__).resolve().parents[2] / "build/tests/ft_data_driver"


@dataclass
class Usage:
    cpu_seconds: float
    wall_seconds: float
    peak_megabytes: float
    tokens: int


def prepare(model: Path, rows: Path, folder: Path, threads: int = 1) -> Usage:
    """A whole process: loading the tokenizer, hashing, tokenising and writing the cache."""
    job = folder / "job.yaml"
    job.write_text(json.dumps({"model": str(model), "data": {"train": str(rows)}}))
    request = {"job": str(job), "cache_dir": str(folder / "cache"), "threads": threads}
    request |= {
        "vocab_size": 1 << 20,
        "context_length": 1 << 20,
        "date": "2025-01-01",
        "preview": 0,
    }
    start = time.perf_counter()
    with subprocess.Popen([DRIVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps(request).encode() + b"\n")
        process.stdin.flush()
        answer = json.loads(process.stdout.readline())
        wall = time.perf_counter() - start
        # Not getrusage, whose peak includes that of the forked Python.
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = int(status.split("VmHWM:")[1].split()[0]) / 1000
        process.stdin.close()
        usage = os.wait4(process.pid, 0)[2]
    if "error" in answer:
        raise SystemExit(answer["error"])
    return Usage(usage.ru_utime + usage.ru_stime, wall, peak, int(answer["counts"]["tokens"]))


def repeat(source: Path, size: float, target: Path) -> int:
    content = source.read_bytes().rstrip() + b"\n"
    copies = max(1, round(size / len(content)))
    with target.open("wb") as file:
        for _ in range(copies):
            file.write(content)
    return copies


def compare(name: str, model: Path, source: Path, peer: Callable[[list[Any]], Any]) -> None:
    """The peer is timed warm, on rows already in memory, and writes nothing."""
    rows = [json.loads(line) for line in source.read_bytes().splitlines() if line]
    peer(rows)
    start = time.process_time()
    peer(rows)
    theirs = source.stat().st_size / 1e6 / (time.process_time() - start)
    for size in (0, 100e6):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "rows.jsonl")
            repeat(source, size, file)
            megabytes = file.stat().st_size / 1e6
            usage = prepare(model, file, Path(folder))
        ours = megabytes / usage.cpu_seconds
        print(
            f"{name}, {megabytes:.1f} MB: {usage.cpu_seconds:.2f} s, {ours:.1f} MB/s; "
            f"the peer {theirs:.1f} MB/s; {ours / theirs:.1f} times as fast"
        )


def measure_scale(model: Path, source: Path, gigabytes: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.jsonl")
        repeat(source, gigabytes * 1e9, file)
        # The hash of a file that has only just changed is not remembered.
        time.sleep(3)
        for name in ("first run", "cached"):
            usage = prepare(model, file, Path(folder), len(os.sched_getaffinity(0)))
            print(
                f"{gigabytes:g} GB, {name}: {usage.tokens:,} tokens, {usage.cpu_seconds:.2f} s of "
                f"CPU, {usage.wall_seconds:.2f} s in all, {usage.peak_megabytes:.0f} MB at most"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a tokenizer and a chat template")
    parser.add_argument("chats", type=Path, help="rows of `messages`")
    parser.add_argument("text", type=Path, help="rows of `text`")
    parser.add_argument(
        "--gigabytes", type=float, default=0, help="also measure memory at this size"
    )
    arguments = parser.parse_args()
    model = arguments.model.resolve()

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    encode_batch = tokenizer.backend_tokenizer.encode_batch
    compare(
        "chats",
        model,
        arguments.chats,
        lambda rows: tokenizer.apply_chat_template([row["messages"] for row in rows]),
    )
    compare("text", model, arguments.text, lambda rows: encode_batch([row["text"] for row in rows]))
    if arguments.gigabytes:
        measure_scale(model, arguments.text, arguments.gigabytes)


if __name__ == "__main__":
    main()
