"""Kills and freezes the three programs at random. FT_CHAOS_FAULTS=200 is the long form, and
FT_CHAOS_SEED picks another series of blows."""

import contextlib
import os
import random
import signal
import time
from collections import Counter

import pytest

from support.cluster import eventually, fake_job

FAULTS = int(os.environ.get("FT_CHAOS_FAULTS", 6))
SEED = int(os.environ.get("FT_CHAOS_SEED", 1))


class Havoc:
    """`pace` is about as long as a trainer takes to start and checkpoint."""

    def __init__(self, cluster, pace):
        self.cluster, self.pace, self.random = cluster, pace, random.Random(SEED)
        # By descriptor, which never comes to mean another process as an id can.
        self.thaw_times = {}
        self.blows = Counter()

    def thaw(self, everything=False):
        for process, when in list(self.thaw_times.items()):
            if everything or when < time.monotonic():
                with contextlib.suppress(ProcessLookupError):
                    signal.pidfd_send_signal(process, signal.SIGCONT)
                os.close(process)
                del self.thaw_times[process]

    def strike(self):
        time.sleep(self.random.uniform(0, 2 * self.pace))
        self.thaw()
        target = self.random.choice(["server", "a", "b", "trainer", "trainer"])
        freezes, length, pick = (
            self.random.random() < 0.4,
            self.random.random(),
            self.random.random(),
        )
        trainers = self.cluster.trainers()
        if target == "trainer" and not trainers:
            return
        daemon = self.cluster.server if target == "server" else self.cluster.workers.get(target)
        with contextlib.suppress(ProcessLookupError):
            process = os.pidfd_open(daemon.pid if daemon else trainers[int(pick * len(trainers))])
            # Some freezes outlast the timeouts, and some do not.
            self.thaw_times[process] = time.monotonic() + 8 * self.pace * length
            signal.pidfd_send_signal(process, signal.SIGSTOP if freezes else signal.SIGKILL)
            self.blows[target, freezes] += 1
        if daemon and not freezes:
            daemon.wait()
            self.cluster.start_server() if target == "server" else self.cluster.start_worker(target)


@pytest.fixture(params=["fake", "real"])
def workload(request):
    """A job, the pace, and how many blows to deal."""
    if request.param == "fake":
        request.getfixturevalue("fake_trainer")
        return fake_job("ms=10", 100), 0.15, max(FAULTS, 20)
    return request.getfixturevalue("quick") | {"train.max_steps": 150}, 1.0, FAULTS


def test_every_job_ends_with_the_weights_of_an_undisturbed_run(workload, bare_cluster):
    (spec, pace, faults), cluster = workload, bare_cluster
    cluster.environment |= {"FT_DEVICES": "cpu:1", "GLOO_SOCKET_IFNAME": "lo"}
    cluster.environment |= {"FT_RETRY_BACKOFF": "0.001", "FT_HANG_TIMEOUT": str(4 * pace)}
    cluster.environment |= {"FT_WORKER_TIMEOUT": str(max(4 * pace, 1))}
    cluster.start_server()
    for name in "ab":
        cluster.start_worker(name)
    spec |= {"checkpoint.every_steps": 10, "resources.max_retries": 10_000}

    def submit(gpus):
        return cluster.detach(spec | {"resources.gpus": gpus})

    def weights(job):
        files = cluster.result(job)
        return files.get("weights") or files["adapter_model.safetensors"]

    expected = {gpus: weights(submit(gpus)) for gpus in (1, 2)}
    jobs = {submit(gpus): gpus for gpus in (2, 1) * (1 + faults // 20)}
    havoc = Havoc(cluster, pace)
    # Blows that happen to hit nothing that matters would prove nothing.
    while havoc.blows.total() < faults or not havoc.blows["trainer", False]:
        havoc.strike()
        if not havoc.thaw_times and not cluster.trainers():
            jobs[submit(1)] = 1
    havoc.thaw(everything=True)

    for job, gpus in jobs.items():
        assert weights(job) == expected[gpus]
        run = cluster.ftctl("watch", job, "--json")
        assert [event["sequence"] for event in run.events] == list(range(1, len(run.events) + 1))
        assert [artifact["kind"] for artifact in run.of("artifact")].count("RESULT") == 1
    retries = sum(cluster.job(job)["retries"] for job in jobs)
    print(f"{dict(havoc.blows)}: {len(jobs)} jobs, {retries} retries")
    eventually(lambda: not cluster.trainers())
