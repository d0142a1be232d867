"""The job that these tests start from, and the ways they compare its results."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from pytest import approx
from safetensors.numpy import load_file, save_file

from support.jobs import write_rows
from support.models import token_rows

BATCH = 4
ROWS = token_rows(40)
EVAL_ROWS = token_rows(5, seed=1)
# Adam's first steps are +-rate however small a gradient is. This epsilon keeps rounding noise in
# the smallest ones from becoming a difference in the weights.
ADAMW = {"betas": (0.8, 0.95), "eps": 1e-5, "weight_decay": 0.1}
# With no learning, each step's loss is that of one row under the model as it was given.
ROW_BY_ROW = {"train.batch_size": 1, "optimizer.learning_rate": 0, "export": False}


def job(runner, model, rows=ROWS, eval_rows=EVAL_ROWS):
    """Ten steps in float32, in file order, with evaluation."""
    folder = Path(tempfile.mkdtemp(dir=runner.folder))
    return {
        "model": model,
        "data.train": write_rows(folder / "train.jsonl", rows),
        "data.eval": write_rows(folder / "eval.jsonl", eval_rows),
        "data.shuffle": False,
        "train.batch_size": BATCH,
        "train.precision": "float32",
        "optimizer.learning_rate": 1e-3,
        "optimizer.warmup_steps": 2,
        "optimizer.final_ratio": 0.1,
        "optimizer.betas": ADAMW["betas"],
        "optimizer.epsilon": ADAMW["eps"],
        "optimizer.weight_decay": ADAMW["weight_decay"],
    }


def weights(folder):
    """The float32 tensors of a model or an adapter."""
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def altered_copy(model, folder, alter=lambda tensors: None, **config):
    shutil.copytree(model, folder)
    tensors = weights(folder)
    alter(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


def eval_losses(run):
    return [event["loss"] for event in run.of("eval")]


def artifacts(run, kind):
    return [Path(event["path"]) for event in run.of("artifact") if event["kind"] == kind]


def trace_events(folder, category):
    events = json.loads((folder / "rank-0.trace.json").read_text())["traceEvents"]
    return [event for event in events if event.get("cat") == category]


def assert_same_weights(folder, expected_folder, tolerance):
    ours, expected = weights(folder), weights(expected_folder)
    assert ours and ours.keys() == expected.keys()
    for name, tensor in ours.items():
        np.testing.assert_allclose(tensor, expected[name], rtol=0, atol=tolerance, err_msg=name)


def assert_same_run(run, expected, tolerance=1e-5):
    assert run.losses == approx(expected.losses, abs=tolerance)
    assert run.grad_norms == approx(expected.grad_norms, rel=tolerance)
    assert eval_losses(run) == approx(eval_losses(expected), abs=tolerance)
    assert_same_weights(run.output, expected.output, tolerance)


def assert_trains_like(run, model, rows=ROWS, batch=BATCH, **options):
    """Trains the torch `model` at the rates that the run reports, and compares every step."""
    from support import reference

    rates = [step["learning_rate"] for step in run.of("step")]
    expected = reference.train(model, reference.in_batches(rows, batch), rates, **ADAMW | options)
    assert run.losses == approx(expected.losses, abs=1e-4)
    assert run.grad_norms == approx(expected.grad_norms, rel=1e-4)


def assert_reloads(run, trained, base=None):
    """The result gives the trainer's last evaluation, and the logits of the `trained` oracle."""
    import torch

    from support import reference

    loaded = reference.load(base, run.output) if base else reference.load(run.output)
    inputs = reference.inputs_of(EVAL_ROWS, loaded.device)
    with torch.no_grad():
        ours, expected = (m.eval()(**inputs, output_router_logits=False) for m in (loaded, trained))
    assert ours.loss.item() == approx(eval_losses(run)[-1], abs=1e-5)
    torch.testing.assert_close(ours.logits, expected.logits, rtol=0, atol=1e-3)


def assert_refused(run, *words):
    """It failed before step 1, with a short message that holds all the `words`."""
    assert run.returncode in (1, 2) and not run.of("step"), run.stdout
    assert len(run.error.strip().splitlines()) <= 2, run.error
    assert all(str(word) in run.error for word in words), run.error
