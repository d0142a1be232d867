"""Installs the Python client from the checkout, as a user would, for the tests that import it."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

from support.jobs import ROOT


@functools.cache
def _installed() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    offline = ["--no-build-isolation", "--no-deps", "--no-index", "--quiet"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", folder.name]
    subprocess.run([*pip, ROOT / "python"], check=True)
    sys.path.append(folder.name)
    return folder


def install() -> Path:
    """Makes `finetuned` and `ft.v1` importable, and returns the folder that holds them."""
    return Path(_installed().name)
