"""Small jobs, and a coordinator on loopback with TLS and tokens."""

import pytest

from support.cluster import FAKE_TRAINER, Cluster
from support.jobs import write_rows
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


@pytest.fixture
def bare_cluster(tmp_path):
    """Nothing runs until the test starts it."""
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def cluster(bare_cluster):
    bare_cluster.start_server()
    bare_cluster.start_worker()
    return bare_cluster


@pytest.fixture
def fake_trainer(monkeypatch):
    """Workers that start after this run the fake trainer, and retries come at once."""
    if not FAKE_TRAINER.exists():
        pytest.skip("the target fake_trainer is not built")
    monkeypatch.setenv("FT_TRAINER", str(FAKE_TRAINER))
    monkeypatch.setenv("FT_RETRY_BACKOFF", "0.01")
    monkeypatch.setenv("FT_DEVICES", "cpu:2")
