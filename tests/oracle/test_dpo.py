import copy
import math
import random

import pytest
import torch.nn.functional as F
from pytest import approx
from tokenizers import Tokenizer

from oracle.checks import assert_same_run, assert_trains_like, job
from support import reference
from support.models import labelled, sentence

BETA = 0.3
RNG = random.Random(0)
PAIRS = [(sentence(RNG), sentence(RNG), "slowly " + sentence(RNG)) for _ in range(8)]


def dpo_job(runner, model):
    def turn(role, text):
        return [{"role": role, "content": text}]

    rows = [
        {
            "prompt": turn("user", prompt),
            "chosen": turn("assistant", good),
            "rejected": turn("assistant", bad),
        }
        for prompt, good, bad in PAIRS
    ]
    keys = {"dpo.beta": BETA, "train.epochs": 3, "optimizer.learning_rate": 1e-4}
    return job(runner, model, rows, rows[:3]) | keys


def tokenised_pairs(model):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))

    def row(prompt, reply):
        start = tokenizer.encode(
            f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
        ).ids
        return labelled(start + tokenizer.encode(f"{reply}<|im_end|>").ids, len(start))

    return [(row(prompt, good), row(prompt, bad)) for prompt, good, bad in PAIRS]


def preference(model, pairs):
    """The chosen reply's log-probability less the rejected one's, for each pair."""
    inputs = reference.inputs_of([row for pair in pairs for row in pair], model.device)
    logits = model(inputs["input_ids"]).logits
    scores = -F.cross_entropy(logits[:, :-1].mT, inputs["labels"][:, 1:], reduction="none").sum(1)
    return scores[0::2] - scores[1::2]


@pytest.mark.parametrize("name, lora", [("qwen3", False), ("llama", True), ("qwen3_moe", False)])
def test_dpo_matches_a_plain_computation(trainer, models, tmp_path, name, lora):
    base = models.pretrained(name)
    adapter = reference.save_new_adapter(base, tmp_path / "adapter") if lora else None
    run = trainer.run(dpo_job(trainer, base) | ({"lora.adapter": adapter} if lora else {}))
    assert run.losses[0] == approx(math.log(2), abs=1e-5)
    assert run.losses[-1] < run.losses[0] - 0.01

    policy = reference.load(base, adapter)
    frozen = copy.deepcopy(policy).requires_grad_(False)

    def margins(model, pairs):
        return BETA * (preference(model, pairs) - preference(frozen, pairs))

    def loss(model, pairs):
        return -F.logsigmoid(margins(model, pairs)).mean()

    pairs = tokenised_pairs(base)
    assert_trains_like(run, policy, pairs * 3, loss_of=loss)
    last, rewards = run.of("eval")[-1], margins(policy, pairs[:3])
    assert last["loss"] == approx(loss(policy, pairs[:3]).item(), abs=1e-4)
    assert last["reward_margin"] == approx(rewards.mean().item(), abs=1e-4)
    assert last["reward_accuracy"] == approx((rewards > 0).float().mean().item())


def test_dpo_is_the_same_sharded_and_split(trainer, models):
    spec = dpo_job(trainer, models.pretrained())
    split = trainer.run(spec | {"resources.gpus": 3, "train.micro_batch_tokens": 1})
    assert_same_run(split, trainer.run(spec))
