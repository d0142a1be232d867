"""The workloads of workloads.json and their rows, the same for the product and its peers."""

import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from support.models import labelled

# Steps that run before the clock starts. The product's summary leaves out as many.
WARMUP_STEPS = 3
LEARNING_RATE = 1e-5
MAX_ROWS_PER_PACK = 96
Row = dict[str, list[int]]


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    config: dict[str, Any]
    # "fixed": every row has `length` tokens. "short": from 14 to `length`. "chat": log-normal with
    # a median of 300, the first 35% unsupervised.
    rows: str
    length: int
    # Rows per step, unless `pack` gives tokens per step. The stock peer cannot pack.
    batch: int
    steps: int
    pack: int = 0
    clip: float = 0
    lora_rank: int = 0
    memory_cap_gib: int = 0
    float32_weights: bool = False
    # Rows use only this many tokens. With few, a router sends nearly all to the same experts.
    distinct_tokens: int = 0
    # Whether it is also run in FP8.
    float8: bool = True
    # Further keys of the product's job.
    job: dict[str, Any] = field(default_factory=dict)
    # A JSONL of `input_ids` and `labels` that takes the place of "chat" rows.
    chats: str = ""

    # The peers that can run it, fastest first, and what they need to do so.
    peers: list[str] = field(default_factory=lambda: ["tuned", "stock"])
    recompute: bool = False
    token_metrics: bool = False
    stock_recompute: bool = False
    stock_compile: bool = False
    # The peers' tokens per second and memory on an H200, for runs that leave them out.
    h200: dict[str, float] = field(default_factory=dict)

    def compiles(self, peer: str) -> bool:
        return peer == "tuned" or (peer == "stock" and self.stock_compile)


def read_table() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("workloads.json").read_text())


def load_workloads(names: list[str], steps: int = 0, chats: str = "") -> list[Workload]:
    """By their own names or their groups'."""
    table = read_table()
    known = [
        Workload(name, config=table["models"][keys.pop("model")], **keys)
        for name, keys in table["workloads"].items()
    ]
    chosen = []
    for name in names:
        matches = [work for work in known if name in (work.name, work.group)]
        if not matches:
            listed = "".join(f"\n  {work.group:8}{work.name}" for work in known)
            raise SystemExit(f"no group or workload {name!r}; there are:{listed}")
        chosen += [
            # The core workloads have targets and recorded figures, which hold for their own rows.
            replace(work, steps=steps or work.steps, chats="" if work.group == "core" else chats)
            for work in matches
        ]
    return chosen


def endless_rows(work: Workload) -> Iterator[Row]:
    if work.rows == "chat" and work.chats:
        rows = map(json.loads, Path(work.chats).read_text().splitlines())
        yield from itertools.cycle(r for r in rows if len(r["input_ids"]) <= work.length)
        raise SystemExit(f"{work.chats}: no row has {work.length} tokens or fewer")
    rng = random.Random(0)
    while True:
        length, prompt = work.length, 0
        if work.rows == "short":
            length = rng.randint(14, work.length)
        elif work.rows == "chat":
            length = max(16, min(work.length, int(rng.lognormvariate(5.7, 0.8))))
            prompt = int(0.35 * length)
        yield labelled(
            rng.choices(range(work.distinct_tokens or work.config["vocab_size"]), k=length), prompt
        )


def step_rows(work: Workload) -> list[list[Row]]:
    """The rows of each step. Packs are filled from a pool, so little of each stays empty."""
    rows = endless_rows(work)
    steps = range(WARMUP_STEPS + work.steps)
    if not work.pack:
        return [list(itertools.islice(rows, work.batch)) for _ in steps]
    packs: list[list[Row]] = [[] for _ in steps]
    pool: list[Row] = []
    for pack in packs:
        offered, pool, room = [*pool, *itertools.islice(rows, 256 - len(pool))], [], work.pack
        for row in offered:
            if len(row["input_ids"]) <= room and len(pack) < MAX_ROWS_PER_PACK - 1:
                pack.append(row)
                room -= len(row["input_ids"])
            else:
                pool.append(row)
    return packs
