"""Times one workload under PyTorch and prints one JSON line, or prints its rows as JSONL."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.workloads import Workload, load_workloads, step_rows


def time_peer(work: Workload, mode: str) -> dict[str, Any]:
    launched = time.perf_counter()
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from bench.peer.common import measure
    from bench.peer.tuned import plain_peer

    torch.manual_seed(0)
    if work.memory_cap_gib:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(work.memory_cap_gib * 2**30 / total)
    if mode == "tuned":
        with sdpa_kernel(
            [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True
        ):
            return measure(plain_peer(work, tuned=True), launched)
    if work.memory_cap_gib:
        return measure(plain_peer(work, tuned=False), launched)
    from bench.peer.stock import stock_peer

    return measure(stock_peer(work, offload=mode == "fsdp"), launched)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("mode", choices=["tuned", "stock", "fsdp", "rows"])
    parser.add_argument("--steps", type=int, default=0)
    parser.add_argument("--chats", default="")
    options = parser.parse_args()
    [work] = load_workloads([options.workload], options.steps, options.chats)
    if options.mode == "rows":
        sys.stdout.writelines(json.dumps(row) + "\n" for rows in step_rows(work) for row in rows)
    else:
        print(json.dumps(time_peer(work, options.mode)))


if __name__ == "__main__":
    main()
