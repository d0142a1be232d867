"""Who may reach what, seen from outside the programs."""

import contextlib
import os
import ssl
import urllib.request
from pathlib import Path
from urllib.error import HTTPError

import pytest

from support.cluster import fake_job, trainers_under
from support.following import Following
from support.jobs import ON_GPU, free_port
from support.mock_hub import TOKEN


def listening_hosts(pids):
    """The addresses of these processes' TCP listeners, in the hex of /proc/net/tcp."""
    sockets = set()
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(link))
    tables = (table.read_text().splitlines()[1:] for table in Path("/proc/net").glob("tcp*"))
    rows = (line.split() for lines in tables for line in lines)
    return {r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets}


@pytest.mark.skipif(ON_GPU, reason="needs two devices")
def test_the_private_service_has_no_port_and_its_ranks_listen_on_loopback(
    service, endless, tmp_path
):
    service.environment["GLOO_SOCKET_IFNAME"] = "for-other-machines"
    with Following(service, "submit", service.job_file(endless | {"resources.gpus": 2})[0]) as run:
        run.until("step")
        daemons = [int((tmp_path / f"home/{n}.lock").read_text()) for n in ("server", "worker")]
        assert listening_hosts(daemons) == set()
        assert listening_hosts(trainers_under(tmp_path)) == {"0100007F"}
    assert (tmp_path / "home/run").stat().st_mode & 0o077 == 0


@pytest.mark.skipif(ON_GPU, reason="needs two devices")
def test_ranks_with_no_coordinator_listen_on_loopback_too(trainer, endless):
    ranks = trainer.start(endless | {"resources.gpus": 2})
    ranks.read_until_step(1)
    assert listening_hosts(process.pid for process in ranks.processes) == {"0100007F"}


def test_a_cached_gated_model_and_the_workers_token_are_no_way_in(hub, bare_cluster, models):
    cluster = bare_cluster
    hub.add(
        "org/gated",
        {"config.json": (models.weightless() / "config.json").read_bytes()},
        gated=True,
    )
    cluster.environment["HF_TOKEN"] = TOKEN
    cluster.start_server()
    cluster.start_worker()
    rows = {"synthetic": {"rows": 4, "min_length": 4, "max_length": 8}}
    spec = {"model": "org/gated", "init": "random", "data.train": rows}
    cluster.run(spec, "--dry-run")
    cluster.become("bob")
    cluster.environment["HF_TOKEN"] = ""
    assert "gated" in cluster.run(spec, "--dry-run", check=False).error


def test_users_see_only_their_own_jobs_and_no_token_is_written_down(fake_trainer, cluster):
    cluster.environment["HF_TOKEN"] = "hf_alices_secret"
    run = cluster.run(fake_job("crash=2"))
    job = run.events[0]["job"]
    assert [log["message"].split()[0] for log in run.of("log")].count("token=[token]") == 2

    cluster.become("bob")
    assert cluster.ftctl("list", "--json").events == []
    assert "another user" in cluster.ftctl("logs", job, check=False).stderr
    assert "role admin" in cluster.ftctl("drain", "a", check=False).stderr
    cluster.become("admin")
    assert cluster.job(job)["user"] == "alice"

    secrets = [b"hf_alices_secret", *(t.read_bytes().strip() for t in cluster.home.glob("*.token"))]
    for file in cluster.home.rglob("*"):
        if file.is_file() and file.suffix != ".token":
            assert not any(secret in file.read_bytes() for secret in secrets), file


def test_a_worker_with_a_revoked_token_exits_and_says_why(fake_trainer, cluster):
    cluster.run(fake_job())
    cluster.server_command("token", "revoke", "worker")
    assert cluster.workers["a"].wait() == 1
    assert "revoked" in (cluster.home / "worker-a.log").read_text().splitlines()[-1]


def test_health_and_reflection_are_served(fake_trainer, cluster):
    import grpc

    trusted = grpc.ssl_channel_credentials((cluster.home / "tls/ca.pem").read_bytes())
    with grpc.secure_channel(cluster.address, trusted, [("grpc.enable_http_proxy", 0)]) as channel:
        serving, list_services = b"\x08\x01", b"\x3a\x00"
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == serving
        reflect = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        assert b"ft.v1.JobService" in next(channel.stream_stream(reflect)(iter([list_services])))


def test_metrics_beyond_loopback_need_tls_and_a_token(bare_cluster):
    port, home = free_port(), bare_cluster.home
    bare_cluster.start_server(f"--metrics=0.0.0.0:{port}")
    tls = urllib.request.HTTPSHandler(
        context=ssl.create_default_context(cafile=home / "tls/ca.pem")
    )
    opener = urllib.request.build_opener(tls, urllib.request.ProxyHandler({}))

    def scrape(token):
        bearer = "Bearer " + token.decode().strip()
        url = f"https://127.0.0.1:{port}/metrics"
        return opener.open(urllib.request.Request(url, headers={"Authorization": bearer})).read()

    assert b"ft_queued_jobs 0" in scrape((home / "metrics.token").read_bytes())
    for token in (b"", (home / "alice.token").read_bytes()):
        with pytest.raises(HTTPError, match="401"):
            scrape(token)
