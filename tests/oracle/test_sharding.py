import pytest
from pytest import approx

from oracle.checks import EVAL_ROWS, ROWS, assert_same_run, job
from support.jobs import Trainer

# Tied, and of sizes that no number of ranks divides. The last step and the evaluation have one row,
# so most ranks have none there.
MODEL, TRAIN_ROWS = "odd", ROWS[:25]
SPLIT = {"train.batch_size": 8, "train.micro_batch_tokens": 30, "optimizer.max_grad_norm": 0.5}


@pytest.fixture(scope="module")
def compare(tmp_path_factory, models):
    """Runs a job on several ranks, and on one."""
    with Trainer(tmp_path_factory.mktemp("sharding")) as trainer:
        spec = job(trainer, models.pretrained(MODEL), TRAIN_ROWS, EVAL_ROWS[:1]) | SPLIT
        alone = {}

        def run(ranks, sharding, keys):
            if str(keys) not in alone:
                alone[str(keys)] = trainer.run(spec | keys)
            sharded = trainer.run(spec | keys | {"resources.gpus": ranks, "sharding": sharding})
            assert sharded.of("plan")[0]["ranks"] == ranks
            return sharded, alone[str(keys)]

        yield run


@pytest.mark.parametrize(
    "ranks, sharding",
    [
        (1, {"offload": "all"}),
        (2, {}),
        (
            3,
            {
                "reshard_after_forward": True,
                "reshard_after_backward": True,
                "reduce_each_micro_batch": True,
            },
        ),
        (
            2,
            {
                "reshard_after_forward": False,
                "reshard_after_backward": False,
                "reduce_each_micro_batch": False,
            },
        ),
        (2, {"reshard_after_forward": True, "reshard_after_backward": False, "prefetch": False}),
        (4, {"reshard_after_forward": 2}),
        (4, {"replicas": 2}),
        (2, {"replicas": 2}),
        (3, {"offload": "all"}),
    ],
    ids=str,
)
def test_ranks_and_sharding_leave_the_result_alone(compare, ranks, sharding):
    assert_same_run(*compare(ranks, sharding, {}))


@pytest.mark.parametrize(
    "ranks, sharding",
    [(2, {}), (3, {"reshard_after_forward": True}), (2, {"offload": "weights"})],
    ids=str,
)
def test_so_they_do_for_an_adapter_of_rank_one_with_dropout(compare, ranks, sharding):
    assert_same_run(*compare(ranks, sharding, {"lora": {"rank": 1, "dropout": 0.1}}))


def test_random_weights_do_not_depend_on_the_ranks(compare):
    assert_same_run(*compare(3, {}, {"init": "random"}))


def test_reducing_in_bfloat16_costs_only_rounding(compare):
    sharded, alone = compare(2, {"reduce_precision": "bfloat16"}, {})
    assert sharded.grad_norms != approx(alone.grad_norms, rel=1e-6)
    assert sharded.grad_norms == approx(alone.grad_norms, rel=1e-2)
    assert sharded.losses == approx(alone.losses, rel=1e-3)
