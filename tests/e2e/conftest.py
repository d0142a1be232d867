"""Small jobs, and a coordinator on loopback with TLS and tokens."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from support.jobs import BIN, Service, free_port, write_rows
from support.models import chat_rows


@pytest.fixture
def quick(models, tmp_path):
    """A LoRA job of three steps, on chats."""
    chats = write_rows(tmp_path / "chats.jsonl", chat_rows(12))
    spec = {"model": models.pretrained(), "data.train": chats, "lora.rank": 4}
    return spec | {"train.batch_size": 4, "optimizer.learning_rate": 0.01}


@pytest.fixture
def endless(quick):
    """A job that runs until the test stops it."""
    return quick | {"train.max_steps": 1_000_000}


class Cluster(Service):
    """`ftctl` is the user alice, who shares no files with the coordinator."""

    def __init__(self, folder: Path):
        super().__init__(folder)
        self.home, self.address = folder / "cluster", f"127.0.0.1:{free_port()}"
        self.server_command("init")
        (folder / "alice.token").write_bytes(self.server_command("token", "add", "alice"))
        self.environment |= {"FT_SERVER": self.address, "FT_CA_FILE": f"{self.home}/tls/ca.pem"}
        self.environment["FT_TOKEN_FILE"] = str(folder / "alice.token")
        self.start_server()
        token = self.home / "worker.token"
        self.worker = self.spawn("ft-worker", "--token-file", token, "--server", self.address)

    def server_command(self, *words):
        return subprocess.check_output([BIN / "ft-server", "--home", self.home, *words])

    def spawn(self, program, *words, **options):
        command = [BIN / program, "--home", self.home, *words]
        return subprocess.Popen(command, env=os.environ | self.environment, **options)

    def start_server(self):
        self.server = self.spawn("ft-server", "--listen", self.address, stderr=subprocess.PIPE)
        assert any(b"listening" in line for line in self.server.stderr)

    def close(self):
        for process in (self.worker, self.server):
            process.send_signal(signal.SIGTERM)
            process.communicate()


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as running:
        yield running
