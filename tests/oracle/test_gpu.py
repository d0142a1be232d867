"""What only a GPU has: streams, NCCL, graphs, and memory snapshots."""

import pickle

import pytest
from pytest import approx

from oracle.checks import artifacts, job, trace_events
from support.jobs import ON_GPU
from support.models import token_rows

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU: set FT_DEVICES=cuda:0")

BF16 = {"train.precision": "bfloat16"}
# Several roundings to bfloat16, whose spacing is 0.8%, averaged over a step's tokens.
ROUNDING = 5e-3
RESHARDED = {"resources.gpus": 2, "sharding.reshard_after_forward": True}


def assert_same_curve(run, expected):
    assert run.losses == approx(expected.losses, rel=ROUNDING)
    assert run.grad_norms == approx(expected.grad_norms, rel=10 * ROUNDING)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"train.micro_batch_tokens": 40},
        {"lora": {}},
        {"sharding.offload": "all", "train.micro_batch_tokens": 40},
    ],
    ids=str,
)
def test_two_ranks_match_one_however_late_their_collectives(trainer, models, keys):
    spec = job(trainer, models.pretrained("qwen3")) | BF16 | keys | {"train.deterministic": True}
    prompt = trainer.run(spec | RESHARDED)
    assert_same_curve(prompt, trainer.run(spec))
    trainer.environment["FT_COLLECTIVE_DELAY_MS"] = "5"
    late = trainer.run(spec | RESHARDED)
    assert (late.losses, late.grad_norms) == (prompt.losses, prompt.grad_norms)


def test_a_block_computes_while_the_next_one_is_gathered(trainer, models):
    trainer.environment["FT_COLLECTIVE_DELAY_MS"] = "20"
    spec = job(trainer, models.pretrained("llama", num_hidden_layers=4)) | BF16 | RESHARDED
    run = trainer.run(spec | {"train.max_steps": 3, "profile.trace_every_steps": 3})
    kernels = trace_events(artifacts(run, "TRACE")[0], "kernel")
    delays = [k for k in kernels if "spin" in k["name"]]
    activations = [k for k in kernels if "SwigluKernel" in k["name"]]
    assert len(activations) == 4
    for kernel in activations:
        assert any(d["ts"] < kernel["ts"] < d["ts"] + d["dur"] for d in delays)


@pytest.mark.parametrize("longest", [30, 200])
@pytest.mark.parametrize("keys", [{}, {"lora": {"dropout": 0.1}}], ids=str)
def test_graphs_and_their_filler_change_nothing(trainer, models, longest, keys):
    spec = job(trainer, models.pretrained("qwen2"), token_rows(16, longest=longest)) | BF16 | keys
    spec |= {"train.epochs": 16, "optimizer.learning_rate": 1e-4}
    graphed = trainer.run(spec | {"profile.trace_every_steps": 64})
    folder = artifacts(graphed, "TRACE")[0]
    assert any("GraphLaunch" in call["name"] for call in trace_events(folder, "cuda_runtime"))
    assert "ft::kernels::AdamWKernel" in (folder / "summary.txt").read_text()
    # A step that is split is never a graph.
    assert_same_curve(graphed, trainer.run(spec | {"train.micro_batch_tokens": longest}))


def test_pytorchs_viewer_reads_each_ranks_snapshot(trainer, models):
    from torch.cuda import _memory_viz

    spec = job(trainer, models.pretrained()) | BF16 | {"resources.gpus": 2}
    profile = {"snapshot_every_steps": 10, "trace_every_steps": 10, "with_stack": True}
    run = trainer.run(spec | {"profile": profile})
    assert len(list(artifacts(run, "TRACE")[0].glob("*.trace.json"))) == 2
    loaded, trained = artifacts(run, "SNAPSHOT")
    for file in (folder / f"rank-{n}.pickle" for folder in (loaded, trained) for n in range(2)):
        snapshot = pickle.loads(file.read_bytes())
        assert "total_allocated" in _memory_viz.segsum(snapshot)
        assert "<html>" in _memory_viz.trace_plot(snapshot)
        assert any(event["frames"] for event in snapshot["device_traces"][0])
