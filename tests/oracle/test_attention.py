import random
import shutil

import pytest
from pytest import approx

from oracle.checks import ROW_BY_ROW, ROWS, job
from support.models import labelled

PRECISIONS = ["float32", "bfloat16"]


def losses(trainer, model, rows, precision="float32", batch=1):
    keys = {"train.precision": precision, "train.batch_size": batch}
    return trainer.run(job(trainer, model, rows) | ROW_BY_ROW | keys).losses


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_window_of_four_reaches_back_three_tokens(trainer, models, precision):
    model = models.pretrained("mistral", num_hidden_layers=1, sliding_window=4)
    # Only position 9's prediction is supervised.
    rows = [labelled([99 if i == changed else i for i in range(11)], 10) for changed in (-1, 5, 6)]
    plain, outside, inside = losses(trainer, model, rows, precision)
    assert outside == plain != inside


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_row_never_sees_the_one_packed_before_it(trainer, models, precision):
    # The two first rows differ only after their one supervised token.
    before = [
        {"input_ids": [1, 2] + [filler] * 9, "labels": [-100, 2] + [-100] * 9} for filler in (3, 4)
    ]
    row = {"input_ids": list(range(20)), "labels": list(range(20))}
    first, second = losses(
        trainer, models.pretrained(), [before[0], row, before[1], row], precision, 2
    )
    alone = losses(trainer, models.pretrained(), [before[0], row], precision)
    assert first == second
    assert first == approx(
        (alone[0] + 19 * alone[1]) / 20, abs=1e-5 if precision == "float32" else 1e-2
    )


def test_far_positions_stay_distinct_in_bfloat16(trainer, models):
    # Under a window only distances matter, so a row's end scores the same wherever it stands.
    # bfloat16 could not tell position 2,040 from 2,043.
    model = models.pretrained("mistral", num_hidden_layers=1, max_position_embeddings=2048)
    ends = [random.Random(seed).choices(range(300), k=9) for seed in range(4)]
    near = losses(trainer, model, [labelled(end, 8) for end in ends])
    far = losses(trainer, model, [labelled([0] * 2039 + end, 2047) for end in ends], "bfloat16")
    assert far == approx(near, abs=0.05)


def test_both_spellings_of_the_config_give_the_same_model(trainer, models, tmp_path):
    new = models.pretrained()
    old = shutil.copytree(new, tmp_path / "old")
    shutil.copy(models.weightless() / "config.json", old)
    assert "rope_parameters" in (new / "config.json").read_text()
    assert "rope_parameters" not in (old / "config.json").read_text()
    assert losses(trainer, old, ROWS[:3]) == losses(trainer, new, ROWS[:3])
