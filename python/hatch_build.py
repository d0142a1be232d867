"""Compiles the API's protos into the wheel, as the package ft.v1."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileProtos(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.folder = tempfile.TemporaryDirectory()
        outputs = [f"--{kind}_out={self.folder.name}" for kind in ("python", "pyi", "grpc_python")]
        protos = [f"ft/v1/{name}.proto" for name in ("event", "jobs", "rules", "spec")]
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, *protos],
            cwd=Path(self.root).parent / "proto",
            check=True,
        )
        package = Path(self.folder.name, "ft/v1")
        (package / "__init__.py").touch()
        (package / "py.typed").touch()
        build_data["force_include"][str(package)] = "ft/v1"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.folder.cleanup()
