"""A coordinator with TLS and tokens, and its workers, as processes that a test can disturb."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from support.jobs import BIN, ROOT, Service, Spec, free_port

FAKE_TRAINER = ROOT / "build/tests/fake_trainer"

T = TypeVar("T")


def eventually(probe: Callable[[], T]) -> T:
    """Returns the first true value that `probe` gives."""
    deadline = time.monotonic() + 120
    while not (value := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def fake_job(behaviour: str = "", steps: int = 10, **keys: Any) -> dict[str, Any]:
    """A job for the fake trainer, whose source lists the behaviours. `a__b` is the key `a.b`."""
    spec = {"name": behaviour, "model": "a/b", "data.train": "c/d", "train.max_steps": steps}
    return spec | {key.replace("__", "."): value for key, value in keys.items()}


def trainers_under(folder: Path) -> list[int]:
    """The live trainers, and their children, of the jobs stored under `folder`."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            if link.readlink().is_relative_to(folder) and "attempt-" in link.readlink().name:
                found.append(int(link.parent.name))
    return found


class Cluster(Service):
    """`ftctl` is the user alice, who shares no files with the coordinator."""

    def __init__(self, folder: Path, host: str = "127.0.0.1") -> None:
        super().__init__(folder)
        self.home, self.address = folder / "cluster", f"{host}:{free_port()}"
        self.server_command("init", "--host", host)
        self.environment |= {"FT_SERVER": self.address, "FT_CA_FILE": f"{self.home}/tls/ca.pem"}
        self.workers: dict[str, subprocess.Popen[bytes]] = {}
        self._started: list[subprocess.Popen[bytes]] = []
        self.become("alice")

    def server_command(self, *words: str) -> bytes:
        return subprocess.check_output([BIN / "ft-server", "--home", self.home, *words])

    def become(self, name: str) -> None:
        """Makes `ftctl` use this token, which is a new user's unless `init` made it."""
        token = self.home / f"{name}.token"
        if not token.exists():
            token.write_bytes(self.server_command("token", "add", name))
        self.environment["FT_TOKEN_FILE"] = str(token)

    def spawn(self, log: Path, *command: str | Path) -> subprocess.Popen[bytes]:
        """Starts a process that ends with the cluster."""
        with log.open("ab") as output:
            environment = os.environ | self.environment
            process = subprocess.Popen(
                [*self.prefix, *command], env=environment, stdout=output, stderr=output
            )
        self._started.append(process)
        return process

    def start_server(self, *flags: str | Path) -> None:
        log = self.home / f"server-{len(self._started)}.log"
        self.server = self.spawn(
            log, BIN / "ft-server", "--home", self.home, "--listen", self.address, *flags
        )
        eventually(lambda: "listening" in log.read_text() or self.server.poll() is not None)
        assert self.server.poll() is None, log.read_text()

    def start_worker(self, name: str = "a", *flags: str) -> None:
        log, home = self.home / f"worker-{name}.log", f"--home={self.home}"
        self.workers[name] = self.spawn(
            log, BIN / "ft-worker", home, f"--name={name}", *self.worker_flags(), *flags
        )

    def worker_flags(self) -> list[str]:
        keys = [f"--ca-file={self.home}/tls/ca.pem", f"--token-file={self.home}/worker.token"]
        return [f"--server={self.address}", *keys]

    def detach(self, spec: Spec) -> str:
        """Submits a job and returns its id."""
        return self.run({"output_dir": None, **spec}, "--detach").events[0]["job"]

    def job(self, job: str) -> dict[str, Any]:
        return self.ftctl("get", job, "--json").events[0]

    def result(self, job: str) -> dict[str, bytes]:
        """Waits for the job to succeed, and returns its result's files."""
        self.ftctl("watch", job, "--json")
        self.ftctl("download", job, self.folder / job)
        return {file.name: file.read_bytes() for file in (self.folder / job).iterdir()}

    def trainers(self) -> list[int]:
        return trainers_under(self.folder)

    def close(self) -> None:
        for process in self._started:
            process.send_signal(signal.SIGKILL)
            process.communicate()
        eventually(lambda: not self.trainers())
