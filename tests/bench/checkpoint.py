"""Times a workload's checkpoint: how long training stalls, and how long until it is on disk."""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.product import job_of
from bench.workloads import load_workloads
from support.jobs import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="full-8b-short")
    [work] = load_workloads([parser.parse_args().name])
    with tempfile.TemporaryDirectory() as scratch, Trainer(Path(scratch)) as trainer:
        trainer.environment.pop("FT_DEVICES")
        ranks = trainer.start(job_of(work, trainer.folder) | {"export": True})
        ranks.read_until_step(2)
        ranks.processes[0].send_signal(signal.SIGTERM)
        run = ranks.finish()
        size = sum(file.stat().st_size for file in Path(run.of("artifact")[0]["path"]).iterdir())
    print(f"{work.name}: {size / 2**30:.1f} GiB")
    print(*(log["message"] for log in run.of("log") if "checkpoint" in log["message"]), sep="\n")


if __name__ == "__main__":
    main()
