from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest

from data.driver import Data, Driver
from support.jobs import ROOT
from support.models import Models


@pytest.fixture
def driver() -> Iterator[Driver]:
    with closing(Driver()) as running:
        yield running


@pytest.fixture
def data(driver: Driver, tmp_path: Path, models: Models) -> Data:
    return Data(driver, tmp_path, models.weightless("llama"))


@pytest.fixture(scope="session")
def corpus() -> Path:
    """Public datasets, templates and tokenizers, whose licences keep them out of this project."""
    folder = ROOT.parent / "shared/corpus"
    if not folder.is_dir():
        pytest.skip("no corpus of real files in ../shared/corpus")
    return folder
