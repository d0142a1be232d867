import json

import pytest
import torch
from pytest import approx

from oracle.checks import (
    BATCH,
    EVAL_ROWS,
    ROWS,
    altered_copy,
    assert_refused,
    assert_reloads,
    assert_same_run,
    assert_trains_like,
    eval_losses,
    job,
    weights,
)
from support import reference
from support.jobs import ON_GPU
from support.models import chat_rows


@pytest.mark.parametrize(
    "name, options",
    [
        ("llama", {}),
        ("qwen2", {"use_rslora": True, "target_modules": ["v_proj", "up_proj"]}),
        ("qwen3" if ON_GPU else "odd", {"r": 3, "target_modules": r".*\.(q|k|o|down)_proj"}),
    ],
)
def test_an_adapter_from_peft_goes_on_as_in_peft(trainer, models, tmp_path, name, options):
    base = models.pretrained(name)
    adapter = reference.save_new_adapter(base, tmp_path / "adapter", **options)
    run = trainer.run(job(trainer, base) | {"lora.adapter": adapter})
    model = reference.load(base, adapter)
    assert_trains_like(run, model)
    assert_reloads(run, model, base)
    assert weights(run.output).keys() == weights(adapter).keys()


def test_a_new_adapter_starts_as_the_base_and_loads_as_it_is(trainer, models, tmp_path):
    from peft import AutoPeftModelForCausalLM

    base = models.pretrained()
    run = trainer.run(job(trainer, base) | {"lora": {"rank": 8, "alpha": 20}})
    untouched = reference.load(base)
    assert run.losses[0] == approx(reference.mean_loss(untouched, ROWS[:BATCH]).item(), abs=1e-5)
    before, after = eval_losses(run)
    loaded = AutoPeftModelForCausalLM.from_pretrained(run.output)
    assert reference.mean_loss(loaded, EVAL_ROWS).item() == approx(after, abs=1e-5)
    assert abs(after - before) > 1e-3

    pefts = weights(reference.save_new_adapter(base, tmp_path / "adapter"))
    ours = weights(run.output)
    assert {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in pefts.items()}
    assert all(ours[k].std() == approx(pefts[k].std(), rel=0.15) for k in ours if "lora_A" in k)


def test_dropout_is_the_same_however_a_step_is_split_or_recomputed(trainer, models):
    spec = job(trainer, models.pretrained()) | {"lora.dropout": 0.5}
    run = trainer.run(spec)
    assert_same_run(
        trainer.run(spec | {"train.micro_batch_tokens": 1, "train.recompute": "full"}), run
    )
    assert trainer.run(spec | {"lora.dropout": 0}).losses[-1] != approx(run.losses[-1], abs=1e-4)


@pytest.mark.parametrize(
    "name, precision",
    [("llama", "bfloat16"), ("qwen3", "float16"), ("qwen3_moe", "float32"), ("qwen2", "float8")],
)
def test_streamed_weights_give_the_resident_losses(trainer, models, name, precision):
    keys = {"lora": {}, "train.precision": precision, "train.recompute": "full"}
    spec = job(trainer, models.pretrained(name), ROWS[:12]) | keys
    resident = trainer.run(spec | {"sharding.offload": "none"})
    for prefetch in (True, False):
        streamed = trainer.run(
            spec | {"sharding.offload": "weights", "sharding.prefetch": prefetch}
        )
        assert streamed.of("plan")[0]["offload"] == "weights"
        assert streamed.losses == approx(resident.losses, rel=1e-3 if ON_GPU else 1e-6)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_a_base_model_learns_the_chat_tokens_that_it_never_saw(service, models, tmp_path, name):
    def blank_chat_tokens(tensors):
        for table in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
            tensors[table][1:3] = 0

    base = altered_copy(models.pretrained(name), tmp_path / "base", blank_chat_tokens)
    chats = chat_rows(8)
    spec = job(service, base, chats, chats) | {"lora": {}, "train.max_steps": 30}
    run = service.run(spec | {"optimizer.learning_rate": 1e-2})
    service.ftctl("download", run.events[0]["job"], tmp_path / "merged", "--merge")

    inputs = reference.inputs_of(service.preview(spec, 8), torch.device("cpu"))
    adapted = reference.load(base, run.output)(**inputs)
    assert adapted.loss.item() == approx(eval_losses(run)[-1], abs=1e-4)
    # A zero row of the head would leave the stop token's logit at exactly 0.
    assert adapted.logits[:, :-1][inputs["labels"][:, 1:] == 2][:, 2].mean() > 2
    merged = reference.load(tmp_path / "merged")(**inputs)
    torch.testing.assert_close(merged.logits, adapted.logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe"])
def test_the_merged_download_gives_the_adapters_logits(service, models, tmp_path, name):
    from transformers import AutoTokenizer

    base, merged = models.pretrained(name), tmp_path / "merged"
    run = service.run(job(service, base, chat_rows(16)) | {"lora": {}, "name": "my-tune"})
    service.ftctl("download", run.events[0]["job"], merged, "--merge")
    inputs = reference.inputs_of(EVAL_ROWS, torch.device("cpu"))
    logits = reference.load(merged)(**inputs).logits
    torch.testing.assert_close(
        logits, reference.load(base, run.output)(**inputs).logits, rtol=0, atol=1e-4
    )
    assert not torch.allclose(logits, reference.load(base)(**inputs).logits, atol=1e-2)
    assert weights(merged).keys() == weights(base).keys()
    assert "<|im_start|>" in AutoTokenizer.from_pretrained(merged).chat_template
    card = (merged / "README.md").read_text()
    assert "# my-tune" in card and "rank: 16" in card


def test_merging_takes_only_the_base_that_the_adapter_was_trained_on(service, models, tmp_path):
    base = altered_copy(models.pretrained(), tmp_path / "base")
    spec = job(service, base) | {"lora": {}, "checkpoint.every_steps": 4}
    trained, random = (service.run(spec | {"init": init}) for init in ("pretrained", "random"))

    def merge(run, folder, *flags):
        job_id = run.events[0]["job"]
        return service.ftctl("download", job_id, tmp_path / folder, "--merge", *flags, check=False)

    merge(trained, "step", "--step", "8").checked()
    assert weights(tmp_path / "step").keys() == weights(base).keys()
    assert "was random" in merge(random, "random").error
    other = altered_copy(base, tmp_path / "other", lambda t: t["model.norm.weight"].fill(2))
    (other / "model.safetensors").replace(base / "model.safetensors")
    assert "the model changed" in merge(trained, "changed").error


def test_an_adapter_that_cannot_be_honoured_is_refused(trainer, models, tmp_path):
    adapter = reference.save_new_adapter(models.pretrained(), tmp_path / "adapter")

    def attempt(model):
        return trainer.run(job(trainer, model) | {"lora.adapter": adapter}, check=False)

    assert_refused(attempt(models.pretrained("mistral")), "adapter_model.safetensors", "_proj")
    assert_refused(attempt(models.pretrained(num_hidden_layers=1)), "layers.1")
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    assert_refused(attempt(models.pretrained()), config, "use_dora")
