"""One job over ranks that others start: workers with networks of their own, and torchrun."""

import os
import subprocess
import sys

import pytest

from support.cluster import Cluster
from support.jobs import BIN, ON_GPU, Run, free_port


@pytest.fixture
def machines():
    """Command prefixes that run a program on either of two machines, 10.0.0.1 and 10.0.0.2."""
    names = [f"ft-test-{os.getpid()}-{n}" for n in (1, 2)]
    script = [f"netns add {name}" for name in names]
    script.append(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for n, name in enumerate(names, 1):
        steps = [f"address add 10.0.0.{n}/24 dev wire", "link set wire up", "link set lo up"]
        script += [f"-n {name} {step}" for step in steps]
    try:
        if subprocess.run(["sh", "-ec", "\n".join(f"ip {line}" for line in script)]).returncode:
            pytest.skip("cannot make network namespaces")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        subprocess.run(["sh", "-c", "\n".join(f"ip netns delete {name}" for name in names)])


@pytest.mark.skipif(ON_GPU, reason="runs on CPU ranks")
def test_ranks_on_two_machines_match_one_rank(machines, trainer, quick, tmp_path):
    with Cluster(tmp_path, host="10.0.0.1") as cluster:
        cluster.environment |= {"FT_DEVICES": "cpu:1", "GLOO_SOCKET_IFNAME": "wire"}
        cluster.prefix = machines[0]
        cluster.start_server()
        cluster.start_worker("a")
        cluster.prefix = machines[1]
        cluster.start_worker("b")
        run = cluster.run(quick | {"resources.gpus": 2})
    assert run.losses == pytest.approx(trainer.run(quick).losses, abs=1e-5)
    assert (run.output / "adapter_model.safetensors").exists()


@pytest.mark.skipif(ON_GPU, reason="runs on CPU ranks")
def test_ranks_under_torchrun_match_one_rank(trainer, quick):
    job, output = trainer.job_file(quick)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    command = [*torchrun, f"--master-port={free_port()}", BIN / "ft-trainer", job]
    run = Run(
        0, subprocess.check_output(command, env=os.environ | trainer.environment, text=True), ""
    )
    assert run.of("plan")[0]["ranks"] == 2 and (output / "adapter_model.safetensors").exists()
    assert run.losses == pytest.approx(trainer.run(quick).losses, abs=1e-5)
