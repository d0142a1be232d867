"""Stores a small FT_HOME as a release leaves it, for tests/e2e/test_upgrade.py.

Run it once for each release that changes a stored format, with that release's programs:

    FT_BIN=release/bin PYTHONPATH=tests python3 -m releases.store tests/releases/VERSION.tar.xz
"""

import json
import random
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from support.cluster import eventually
from support.following import Following
from support.jobs import Service, write_rows
from support.models import Models, chat_rows, sentence

STEPS_COMPARED = 3
NARROW = {"hidden_size": 8, "head_dim": 4, "intermediate_size": 8, "num_hidden_layers": 1}
ENDLESS = {"train.max_steps": 1_000_000, "optimizer.warmup_steps": 0, "checkpoint.keep": 1}
# Between them these use every part of a checkpoint.
PAUSED = {
    "two ranks that keep the best": {
        "resources.gpus": 2,
        "data.eval_fraction": 0.25,
        "eval": {"every_steps": 5, "patience": 100_000},
    },
    "float16": {"train.precision": "float16"},
    "dpo with lora": {"data.train": "pairs.jsonl", "dpo": {}, "lora.rank": 2},
}


@contextmanager
def fixed_length_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ft-", dir="/tmp") as folder:
        yield Path(folder)


def pause(service: Service, job: str) -> None:
    service.ftctl("pause", job)
    eventually(lambda: service.ftctl("get", job, "--json").events[0]["state"] == "PAUSED")


def resume_briefly(service: Service, job: str) -> list[dict[str, float]]:
    """Returns the figures of the first steps after the job's checkpoint."""
    first = service.ftctl("get", job, "--json").events[0]["last_step"]["step"] + 1
    service.ftctl("resume", job)
    with Following(service, "watch", job) as watch:
        steps = [watch.until("step", step=first + i)["step"] for i in range(STEPS_COMPARED)]
    pause(service, job)
    return [{key: step[key] for key in ("loss", "grad_norm")} for step in steps]


def write_inputs(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(Models(Path(scratch)).pretrained("qwen3", **NARROW), folder / "model")
    write_rows(folder / "chats.jsonl", chat_rows(40))
    rng = random.Random(0)
    pairs = ({key: sentence(rng) for key in ("prompt", "chosen", "rejected")} for _ in range(40))
    write_rows(folder / "pairs.jsonl", pairs)


def leave_jobs(service: Service) -> dict[str, Any]:
    usual = {"model": "model", "data.train": "chats.jsonl", "output_dir": None}
    usual |= {"train.batch_size": 4, "optimizer.learning_rate": 0.01}
    run = service.run(usual | {"lora.rank": 2})
    paused = {}
    for name, keys in PAUSED.items():
        job = service.run(usual | ENDLESS | keys, "--detach").events[0]["job"]
        with Following(service, "watch", job) as watch:
            watch.until("step", step=6)
        pause(service, job)
        paused[name] = {"id": job}
    return {
        "folder": str(service.folder),
        "states": {job["id"]: job["state"] for job in service.ftctl("list", "--json").events},
        "finished": {"id": run.events[0]["job"], "losses": run.losses},
        "paused": paused,
    }


def store(archive: Path) -> None:
    def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        return entry

    with fixed_length_folder() as folder, tarfile.open(archive, "w:xz") as files:
        write_inputs(folder)
        with Service(folder) as service:
            expected = leave_jobs(service)
        # Without the token cache, a later release must also arrive at the same tokens.
        for name in ["model", "chats.jsonl", "pairs.jsonl", "home/jobs.db", "home/storage/jobs"]:
            files.add(folder / name, name, filter=anonymous)
        with Service(folder) as service:
            for job in expected["paused"].values():
                job["next_steps"] = resume_briefly(service, job["id"])
        (folder / "expected.json").write_text(json.dumps(expected, indent=1))
        files.add(folder / "expected.json", "expected.json", filter=anonymous)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
