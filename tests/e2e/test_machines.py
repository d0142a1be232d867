"""One job over two workers that have network stacks of their own."""

import os
import subprocess

import pytest

from support.cluster import Cluster
from support.jobs import ON_GPU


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
