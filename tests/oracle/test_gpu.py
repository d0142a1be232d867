"""What only a GPU has: streams, NCCL, graphs, memory snapshots and running out of memory."""

import os
import pickle
import random

import pytest
from pytest import approx

from oracle.checks import artifacts, assert_same_weights, job, trace_events
from support.jobs import ON_GPU
from support.models import labelled, token_rows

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
    assert "AdamWKernel" in (folder / "summary.txt").read_text()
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


@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="takes the whole card: omit -n")
def test_a_job_that_runs_out_of_memory_goes_on_with_a_smaller_plan(trainer, models):
    import torch

    rng = random.Random(0)
    lengths = [4] * 8 * 30 + [512] * 8 * 3
    rows = [labelled(rng.choices(range(300), k=length)) for length in lengths]
    model = models.weightless(hidden_size=256, intermediate_size=4096, num_hidden_layers=8)
    spec = job(trainer, model, rows) | {"init": "random", "train.batch_size": 8}
    spec |= {"optimizer.learning_rate": 1e-4}
    expected = trainer.run(spec)
    # The limit leaves the first plan as it was, and makes the second independent of the card.
    planned = int(expected.of("plan")[0]["peak_memory_bytes"])
    spec |= {"resources.memory_limit": f"{int(1.2 * planned) >> 20}MiB"}
    spec |= {"checkpoint.every_steps": 10, "output_dir": trainer.folder / "out"}

    # Another program takes the card while the rows are still short.
    ranks = trainer.start(spec)
    ranks.read_until_step(2)
    taken = torch.empty(
        torch.cuda.mem_get_info()[0] - (300 << 20), dtype=torch.uint8, device="cuda"
    )
    failed = ranks.finish(check=False)
    del taken
    torch.cuda.empty_cache()
    assert failed.returncode == 1 and "out of memory" in failed.error, failed.error
    assert pickle.loads((artifacts(failed, "SNAPSHOT")[0] / "rank-0.pickle").read_bytes())

    resumed = trainer.run(spec)
    first_plan, second_plan = (run.of("plan")[0] for run in (failed, resumed))
    assert int(second_plan["peak_memory_bytes"]) < int(first_plan["peak_memory_bytes"]) == planned
    checkpoint = resumed.of("step")[0]["step"] - 1
    assert checkpoint in (10, 20, 30)
    assert resumed.losses == approx(expected.losses[checkpoint:], abs=1e-4)
    assert_same_weights(resumed.output, expected.output, 1e-4)


# Wide enough for the fused matmuls and for Hopper's attention.
WIDE = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 128}
WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 256}


@pytest.mark.parametrize("precision", ["bfloat16", "float8"])
@pytest.mark.parametrize("keys", [{}, {"lora": {}}, {"train.recompute": "selective"}], ids=str)
@pytest.mark.parametrize("name, sizes", [("qwen2", WIDE), ("qwen3_moe", WIDE_EXPERTS)], ids=str)
def test_verify_passes_where_kernels_are_fused(trainer, models, name, sizes, keys, precision):
    spec = job(trainer, models.weightless(name, **sizes), token_rows(8, longest=500))
    spec |= {"init": "random", "train.batch_size": 8, "train.precision": precision}
    [folder] = artifacts(trainer.run(spec | keys, "--verify"), "REPORT")
    table = (folder / "fast.txt").read_text()
    assert ", SwigluBackward>" in table and ("RopeEpilogue" in table) == (name == "qwen2")


def kernel_names(run):
    return " ".join(k["name"] for k in trace_events(artifacts(run, "TRACE")[0], "kernel"))


# So much wider than a step is long that its gradients are kept as factors.
VERY_WIDE = {"hidden_size": 2048, "intermediate_size": 16384, "initializer_range": 0.02}


@pytest.mark.parametrize("clip", [1, 0])
def test_an_update_inside_the_matmul_follows_the_usual_one(trainer, models, clip):
    spec = job(trainer, models.weightless(**VERY_WIDE)) | BF16 | {"init": "random", "export": False}
    spec |= {"optimizer.learning_rate": 1e-5, "optimizer.max_grad_norm": clip}
    # Room for the weights and the optimizer, but not for whole gradients.
    limit = {"resources.memory_limit": "1600MiB", "sharding.offload": "none"}
    fused = trainer.run(spec | limit | {"profile.trace_every_steps": 10})
    assert "AdamWEpilogue" in kernel_names(fused)
    # A step that is split keeps whole gradients.
    assert_same_curve(fused, trainer.run(spec | {"train.micro_batch_tokens": 1}))


def test_verify_passes_on_factored_gradients_in_float8(trainer, models):
    spec = job(trainer, models.weightless(**VERY_WIDE)) | {"init": "random"}
    [folder] = artifacts(trainer.run(spec | {"train.precision": "float8"}, "--verify"), "REPORT")
    # Whole gradients would need a transpose of each output's gradient.
    assert "QuantizeWholeColumns" in (table := (folder / "fast.txt").read_text())
    assert "TransposeBytes" not in table


def test_packed_weights_give_the_resident_losses_exactly(trainer, models):
    spec = job(trainer, models.weightless("qwen2", **VERY_WIDE, num_hidden_layers=4)) | BF16
    spec |= {"init": "random", "lora": {}, "train.recompute": "full"}
    spec |= {"train.micro_batch_tokens": 60, "profile.trace_every_steps": 10}
    streamed = trainer.run(spec | {"sharding.offload": "weights"})
    assert "UnpackKernel" in kernel_names(streamed)
    assert streamed.losses == trainer.run(spec | {"sharding.offload": "none"}).losses
