"""A trainer that is killed while it saves, or whose disk is slow or full."""

import resource
import signal
import time

from oracle.checks import artifacts, assert_same_weights, job

EVERY_STEP = {"checkpoint.every_steps": 1, "checkpoint.keep": 1, "train.max_steps": 40}


def whole_checkpoints(output):
    return list(output.with_name(output.name + ".partial").glob("checkpoint-*/manifest.json"))


def test_a_job_killed_while_it_saves_ends_as_an_undisturbed_one(trainer, models):
    spec = job(trainer, models.pretrained()) | EVERY_STEP | {"train.deterministic": True}
    whole = trainer.run(spec | {"checkpoint.every_steps": 100})
    spec["output_dir"] = trainer.folder / "killed"
    # The next checkpoint begins right after a step is reported, so these land in its parts.
    for delay in (0, 0.002, 0.01):
        ranks = trainer.start(spec)
        done = [int(file.parent.name.split("-")[1]) for file in whole_checkpoints(ranks.output)]
        ranks.read_until_step(max(done, default=0) + 3)
        time.sleep(delay)
        ranks.processes[0].kill()
        ranks.finish(check=False)
        assert whole_checkpoints(ranks.output)
    last = trainer.run(spec)
    assert last.of("step")[0]["step"] > 3
    assert_same_weights(last.output, whole.output, 0)


def test_a_disk_that_fills_fails_the_job_and_leaves_its_last_checkpoint(trainer, models):
    spec = job(trainer, models.pretrained()) | EVERY_STEP
    ranks = trainer.start(spec)
    ranks.read_until_step(3)
    resource.prlimit(ranks.processes[0].pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
    failed = ranks.finish(check=False)
    assert failed.returncode == 1 and "File too large" in failed.error, failed.error
    assert ".safetensors" in failed.error
    resumed = trainer.run(spec | {"output_dir": failed.output})
    assert resumed.of("step")[0]["step"] == int(artifacts(failed, "CHECKPOINT")[-1].name[11:]) + 1


def test_a_job_whose_result_cannot_fit_on_the_disk_is_refused_before_step_one(trainer, models):
    # Each of a million checkpoints is kept.
    keys = {"train.max_steps": 10**6, "checkpoint.every_steps": 1, "checkpoint.keep": 10**6}
    model = models.weightless(hidden_size=1024, intermediate_size=4096)
    run = trainer.run(job(trainer, model) | keys | {"init": "random"}, check=False)
    assert "the disk has" in run.error and not run.of("step")


def test_the_other_ranks_wait_for_one_that_is_slow_to_save(trainer, models):
    spec = job(trainer, models.pretrained()) | EVERY_STEP | {"resources.gpus": 2}
    ranks = trainer.start(spec | {"train.max_steps": 20})
    ranks.read_until_step(2)
    ranks.processes[1].send_signal(signal.SIGSTOP)
    time.sleep(2)
    ranks.processes[1].send_signal(signal.SIGCONT)
    assert len(ranks.finish().losses) == 20
