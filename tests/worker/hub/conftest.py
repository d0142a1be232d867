import subprocess

import pytest

from support.jobs import BIN, TIMEOUT_SECONDS, Run


@pytest.fixture
def probe():
    """Runs hub_probe."""

    def run(*words, check=True):
        command = [BIN.parent / "tests/hub_probe", *words]
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        return Run(done.returncode, done.stdout, done.stderr).checked(check)

    return run
