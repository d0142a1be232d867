"""An ftctl that follows a job while the test does other things."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any, Self

from support.jobs import BIN, TIMEOUT_SECONDS, Run, Service


class Following:
    def __init__(self, service: Service, *arguments: str | Path) -> None:
        self.seen = b""
        self.process = subprocess.Popen(
            [BIN / "ftctl", *arguments, "--json"],
            env=os.environ | service.environment,
            bufsize=0,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def until(self, kind: str, /, **fields: Any) -> dict[str, Any]:
        """Reads up to the next event of that kind whose body has these fields."""
        assert self.process.stdout
        for line in self.process.stdout:
            self.seen += line
            event = json.loads(line)
            if kind in event and fields.items() <= event[kind].items():
                return event
        raise AssertionError(f"no {kind} with {fields}: {self.finish().error}")

    def finish(self) -> Run:
        rest, errors = self.process.communicate(timeout=TIMEOUT_SECONDS)
        return Run(self.process.returncode, (self.seen + rest).decode(), errors.decode())
