"""The Python client reads the user's files and settings as ftctl does."""

import os

import pytest

from support import python_client
from support.jobs import BIN, write_job


def submit_with_both(fake, service, folder, **keys):
    import finetuned

    spec = keys | {"data": {"train": [{"path": "org/rows"}]}}
    job = write_job(folder / "job.yaml", spec)
    fake.parsed = fake.pb.CreateJobRequest(spec=spec).spec
    fake.add(state={"state": "QUEUED"})
    service.ftctl("submit", job, "--detach")
    with finetuned.Client(fake.address) as client:
        client.submit(job)
    by_ftctl, by_python = fake.created
    return by_ftctl, by_python


def test_hidden_files_stay_behind(fake, service, tmp_path):
    sent = ["model/config.json", "tokenizer.json", "tokenizer_config.json"]
    for name in [*sent, "model/.credentials.json", "._tokenizer_config.json"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    for request in submit_with_both(
        fake, service, tmp_path, model="model", tokenizer="tokenizer.json"
    ):
        assert len(request.inputs) == len(sent)
    assert sorted(fake.uploads) == [name.encode() for name in sent]


def test_hub_settings_mean_the_same_in_the_trainers_folder(fake, service, tmp_path, monkeypatch):
    fake.about.shares_files = True
    monkeypatch.chdir(tmp_path)
    settings = {"HF_HOME": "hf", "HF_TOKEN": "", "HUGGING_FACE_HUB_TOKEN": "hf_older_name"}
    service.environment |= settings
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for request in submit_with_both(fake, service, tmp_path, model="org/gated"):
        assert request.hub.token == "hf_older_name"
        assert request.hub.environment["HF_HOME"] == str(tmp_path / "hf")


def test_a_relative_state_folder_is_ignored(service, tmp_path, monkeypatch):
    python_client.install()
    import finetuned

    service.environment["FT_HOME"] = str(tmp_path / ".local/state/finetuned")
    settings = {"FT_HOME": "", "HOME": str(tmp_path), "XDG_STATE_HOME": "state"}
    for name, value in (service.environment | settings).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    with finetuned.Client() as client, pytest.raises(finetuned.CallError) as refusal:
        client.get("nothing")
    assert refusal.value.code.name == "NOT_FOUND"
