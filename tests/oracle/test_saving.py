from datetime import datetime

from oracle.checks import ROWS, job
from oracle.test_resume import EPOCHS, stop
from support.jobs import BIN


def test_a_checkpoint_that_cannot_be_written_leaves_the_only_other_one(trainer, models):
    spec = job(trainer, models.pretrained()) | EPOCHS | {"checkpoint.keep": 1}
    whole = trainer.run(spec)
    first, again = stop(trainer, spec, after=1)
    # Writing past 100 KB fails.
    limited = ["bash", "-c", 'trap "" XFSZ; ulimit -f 100; exec "$@"', "-", BIN / "ft-trainer"]
    file, _ = trainer.job_file(again | {"checkpoint.every_steps": 20})
    failed = trainer.call([*limited, file], check=False)
    assert failed.returncode == 1 and "cannot write" in failed.error
    assert first.losses + trainer.run(again).losses == whole.losses


def test_a_save_slower_than_the_hang_timeout_is_waited_for(service, models):
    slow_disk = (BIN.parent / "tests/libslow_disk.so").resolve(strict=True)
    service.environment |= {"LD_PRELOAD": str(slow_disk), "FT_HANG_TIMEOUT": "5"}
    service.environment["FT_DEVICES"] = "cpu:2"
    run = service.run(job(service, models.pretrained(), ROWS[:4]) | {"resources.gpus": 2})
    [trained], [saved] = (
        [datetime.fromisoformat(event["time"]) for event in run.events if kind in event]
        for kind in ("summary", "artifact")
    )
    assert (saved - trained).total_seconds() >= 7
