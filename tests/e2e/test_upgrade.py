"""This build opens and resumes what each release stored. tests/releases/store.py made the files."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from releases.store import STEPS_COMPARED, fixed_length_folder, resume_briefly
from support.jobs import ON_GPU, ROOT, Service

ARCHIVES = sorted((ROOT / "tests/releases").glob("*.tar.xz"))


def move_paths(database: Path, old: str, new: str) -> None:
    """Paths are inside protobuf messages, which stay valid if no length changes."""
    assert len(old) == len(new)
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.create_function("move", 1, lambda blob: blob.replace(old.encode(), new.encode()))
        columns = connection.execute(
            "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c "
            "WHERE c.type = 'BLOB'"
        )
        for table, column in columns.fetchall():
            connection.execute(f"UPDATE {table} SET {column} = move({column})")


@pytest.mark.skipif(ON_GPU, reason="the stored model is too narrow for the GPU's kernels")
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_an_earlier_release_s_jobs_are_listed_downloaded_and_resumed(archive):
    with fixed_length_folder() as folder, Service(folder) as service:
        with tarfile.open(archive) as files:
            files.extractall(folder)
        then = json.loads((folder / "expected.json").read_text())
        move_paths(folder / "home/jobs.db", then["folder"], str(folder))

        listed = service.ftctl("list", "--json").events
        assert {job["id"]: job["state"] for job in listed} == then["states"]
        finished = then["finished"]
        assert service.ftctl("watch", finished["id"], "--json").losses == finished["losses"]
        service.ftctl("download", finished["id"], folder / "result")
        assert (folder / "result/adapter_model.safetensors").exists()

        for name, job in then["paused"].items():
            steps = resume_briefly(service, job["id"])
            assert len(steps) == len(job["next_steps"]) == STEPS_COMPARED
            tolerance = 1e-2 if "16" in name else 1e-4
            for step, expected in zip(steps, job["next_steps"], strict=True):
                assert step == pytest.approx(expected, rel=tolerance), name
