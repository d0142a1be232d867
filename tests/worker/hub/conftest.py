import pytest

from support.jobs import BIN, Runner


@pytest.fixture
def probe(tmp_path):
    """Runs hub_probe."""
    program = BIN.parent / "tests/hub_probe"
    return lambda *words, check=True: Runner(tmp_path).call([program, *words], check)
