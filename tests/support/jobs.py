"""Runs jobs through the built programs and collects their events. Needs only the standard library.

The programs are in $FT_BIN, or in build/bin. Jobs run on the CPU unless FT_DEVICES says otherwise.
"""

import json
import os
import socket
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("FT_BIN", ROOT / "build/bin")).resolve()
# Where ./dev test puts the programs that only tests need.
TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "finetuned")
ON_GPU = "cuda" in os.environ.get("FT_DEVICES", "")
# Only a hang takes this long, however loaded the machine is.
TIMEOUT_SECONDS = 600

# A job.yaml. A key may be dotted, as in {"train.max_steps": 3}, and a value may be a Path.
Spec = Mapping[str, Any]


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_job(path: Path, spec: Spec) -> Path:
    nested: dict[str, Any] = {}
    for key, value in json.loads(json.dumps(spec, default=str)).items():
        *parents, leaf = key.split(".")
        place = nested
        for parent in parents:
            place = place.setdefault(parent, {})
        place[leaf] = value
    path.write_text(json.dumps(nested, indent=2) + "\n")
    return path


def set_flags(overrides: Iterable[str]) -> list[str]:
    return [word for override in overrides for word in ("--set", override)]


@dataclass
class Run:
    """What a program printed with --json, and how it ended."""

    returncode: int
    stdout: str
    stderr: str
    output: Path | None = None

    @property
    def events(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.stdout.splitlines()]

    def of(self, kind: str) -> list[dict[str, Any]]:
        """The bodies of one kind of event. Protobuf's JSON writes 64-bit integers as strings."""
        return [event[kind] for event in self.events if kind in event]

    @property
    def losses(self) -> list[float]:
        return [float(step["loss"]) for step in self.of("step")]

    @property
    def grad_norms(self) -> list[float]:
        return [float(step["grad_norm"]) for step in self.of("step")]

    @property
    def error(self) -> str:
        """Why it failed: the message of its FAILED state, or else its standard error."""
        failures = [state for state in self.of("state") if state["state"] == "FAILED"]
        return failures[-1]["message"] if failures else self.stderr

    def checked(self, check: bool = True) -> Self:
        if check and self.returncode != 0:
            raise AssertionError(f"exit {self.returncode}: {self.error}\n{self.stderr[-3000:]}")
        return self


class Runner:
    """Keeps job files, results and FT_HOME in one folder. `environment` goes to every program."""

    def __init__(self, folder: Path, devices: str | None = "cpu:4") -> None:
        """FT_DEVICES overrides `devices`. With neither, the worker offers what it finds."""
        self.folder = folder
        self.environment = {"FT_HOME": str(folder / "home"), "FT_SERVER": ""}
        if devices:
            self.environment["FT_DEVICES"] = os.environ.get("FT_DEVICES", devices)
        # Goes before the commands of the service, as `ip netns exec NAME` would.
        self.prefix: list[str] = []
        self._jobs = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends what it started."""

    def call(self, command: list[str | Path], check: bool = True) -> Run:
        done = subprocess.run(
            [*self.prefix, *command],
            env=os.environ | self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        return Run(done.returncode, done.stdout, done.stderr).checked(check)

    def job_file(self, spec: Spec) -> tuple[Path, Path | None]:
        """A new job file and its output_dir, a new one unless the spec says otherwise."""
        self._jobs += 1
        name = f"{type(self).__name__.lower()}-{self._jobs}"
        if spec.get("export", True):
            spec = {"output_dir": self.folder / f"{name}-out", **spec}
        output = spec.get("output_dir")
        return write_job(self.folder / f"{name}.yaml", spec), output and self.folder / output


class Service(Runner):
    def ftctl(self, *arguments: str | Path, check: bool = True) -> Run:
        return self.call([BIN / "ftctl", *arguments], check)

    def run(self, spec: Spec, *flags: str, check: bool = True) -> Run:
        job, output = self.job_file(spec)
        run = self.ftctl("submit", job, "--json", *flags, check=check)
        run.output = output
        return run

    def preview(self, spec: Spec, rows: int) -> list[dict[str, Any]]:
        """The first rows, each with its `input_ids` and `labels`."""
        return self.ftctl("preview", self.job_file(spec)[0], "--json", "--rows", str(rows)).events

    def close(self) -> None:
        if Path(self.environment["FT_HOME"], "server.lock").exists():
            self.ftctl("down")


@dataclass
class Ranks:
    """A job's running trainers. Rank 0's standard output is a pipe; all share one log."""

    processes: list[subprocess.Popen[bytes]]
    log: Path
    output: Path | None
    seen: bytes = b""

    def read_until_step(self, step: int) -> None:
        assert self.processes[0].stdout
        for line in self.processes[0].stdout:
            self.seen += line
            if json.loads(line).get("step", {}).get("step") == step:
                return
        raise AssertionError(f"no step {step}: {self.log.read_text()}")

    def finish(self, check: bool = True) -> Run:
        self.seen += self.processes[0].communicate(timeout=TIMEOUT_SECONDS)[0]
        codes = [process.wait(TIMEOUT_SECONDS) for process in self.processes]
        code = next(filter(None, codes), 0)
        return Run(code, self.seen.decode(), self.log.read_text(), self.output).checked(check)


class Trainer(Runner):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._started: list[subprocess.Popen[bytes]] = []

    def start(self, spec: Spec, *flags: str) -> Ranks:
        """Starts one process for each of the spec's "resources.gpus", as torchrun would."""
        job, output = self.job_file(spec)
        ranks = spec.get("resources.gpus", 1)
        shared = os.environ | self.environment | {"OMP_NUM_THREADS": "1"}
        if ranks > 1:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        with job.with_suffix(".log").open("a") as log:
            for rank in range(ranks):
                own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
                if ON_GPU:
                    # NCCL lets ranks share a GPU if it takes them for different machines.
                    own |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1"}
                process = subprocess.Popen(
                    [BIN / "ft-trainer", job, *flags],
                    env=shared | own,
                    bufsize=0,
                    # A small pipe keeps the trainer within a few steps of a test that follows it.
                    pipesize=4096,
                    stdin=subprocess.DEVNULL,
                    stdout=log if rank else subprocess.PIPE,
                    stderr=log,
                )
                self._started.append(process)
        return Ranks(self._started[-ranks:], job.with_suffix(".log"), output)

    def run(self, spec: Spec, *flags: str, check: bool = True) -> Run:
        return self.start(spec, *flags).finish(check)

    def close(self) -> None:
        for process in self._started:
            process.kill()
            process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
