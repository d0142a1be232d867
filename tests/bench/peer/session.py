"""What a peer's process does: import, rehearse, and time its steps."""

import fcntl
import gc
import importlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch._inductor.runtime.benchmarking import benchmarker
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.peer.common import DEVICE, Peer, measure, run_steps
from bench.peer.tuned import plain_peer
from bench.workloads import Workload, step_rows
from support.models import IGNORE


def uses_transformers(work: Workload, mode: str) -> bool:
    return mode != "tuned" and not work.memory_cap_gib


def import_libraries(work: Workload, mode: str) -> None:
    """Those that building the peer would import. It leaves the device alone."""
    names = ["torch._dynamo"]
    if uses_transformers(work, mode):
        family = work.config["model_type"]
        names += ["bench.peer.stock", f"transformers.models.{family}.modeling_{family}"]
        names += ["peft"] if work.lora_rank else []
    for name in names:
        importlib.import_module(name)


def device_bytes() -> int:
    if DEVICE == "cuda":
        return torch.cuda.get_device_properties(0).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def new_peer(work: Workload, mode: str) -> Iterator[Peer]:
    torch.manual_seed(0)
    if work.memory_cap_gib:
        torch.cuda.set_per_process_memory_fraction(work.memory_cap_gib * 2**30 / device_bytes())
    if uses_transformers(work, mode):
        from bench.peer.stock import stock_peer

        yield stock_peer(work, offload=mode == "fsdp")
    elif mode == "tuned":
        backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
        with sdpa_kernel(backends, set_priority=True):
            yield plain_peer(work, tuned=True)
    else:
        yield plain_peer(work, tuned=False)


def rehearsal_share(work: Workload, mode: str) -> float:
    """About how much of the device's memory a rehearsal takes, from 0 to 1."""
    c = work.config
    mlp = c.get("num_experts", 0) * c.get("moe_intermediate_size", 0) or c["intermediate_size"]
    tables = 1 if c["tie_word_embeddings"] else 2
    weights = c["hidden_size"] * (tables * c["vocab_size"] + 3 * mlp + 3 * c["hidden_size"])
    targets = sum(label != IGNORE for row in step_rows(work)[0] for label in row["labels"])
    per_weight = 2 if work.lora_rank else 8
    per_logit = 5 if mode == "tuned" else 14
    context = 2 * 2**30
    needed = per_weight * weights + per_logit * targets * c["vocab_size"] + context
    return needed / device_bytes()


def take_turns_to_tune(lock: Path) -> None:
    """The compiler chooses kernels by timing them, which another peer's tuning would distort."""
    time_kernel = benchmarker.benchmark_gpu

    def in_turn(*arguments: Any, **keywords: Any) -> Any:
        with lock.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return time_kernel(*arguments, **keywords)

    benchmarker.benchmark_gpu = in_turn


def rehearse(work: Workload, mode: str, lock: Path) -> float:
    """Runs every step on one layer, which compiles all that the whole model needs, and gives the
    memory back. Returns the seconds until its first step ended."""
    began = time.perf_counter()
    take_turns_to_tune(lock)
    with new_peer(replace(work, config=work.config | {"num_hidden_layers": 1}), mode) as peer:
        _, first_step = run_steps(peer, peer.batches[:1])
        run_steps(peer, peer.batches[1:])
    del peer
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return first_step - began


def time_steps(work: Workload, mode: str) -> dict[str, Any]:
    with new_peer(work, mode) as peer:
        return measure(peer)
