"""The shapes that rows come in, and the messages for those that fit none."""

import json

import pytest

from data.driver import Refused, chat, chatml

USER, REPLY, OTHER = (
    {"role": role, "content": text}
    for role, text in [("user", "q"), ("assistant", "a"), ("assistant", "b")]
)
HUMAN, GPT = {"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}


@pytest.mark.parametrize(
    "row",
    [
        [USER, REPLY],
        {"conversations": [HUMAN, GPT], "system": "", "tools": "[]", "id": 3},
        {"Messages ": json.dumps([{"Role": "User", "Content": "q"}, REPLY])},
        chat(USER | {"content": [{"type": "text", "text": "q"}]}, REPLY | {"tool_calls": None}),
        {"instruction": "q", "input": "", "output": "a", "text": "all of it"},
        {"prompt": "q", "completion": "a", "messages": None},
        {"prompt": [USER], "completion": [REPLY]},
        {"Question": "q", "ANSWER": "a"},
        {"input": "q", "output": "a"},
    ],
)
def test_every_shape_gives_the_same_chat(data, row):
    assert data.rows([row]).texts == [chatml("q", "a")]


def test_the_shape_that_was_found_is_reported(data):
    prepared = data.rows([{"instruction": "q", "input": "i", "response": 42, "id": 1}] * 2)
    assert prepared.texts[0] == chatml("q\n\ni", "42")
    assert (
        "2 rows read as prompt and completion from "
        '{prompt: instruction, completion: response, input: input}, ignoring "id"'
    ) in prepared.log


def test_a_completion_that_is_json_stays_text(data):
    completion = '[{"role": "engineer", "from": 2019}]'
    assert data.rows([{"prompt": "q", "completion": completion}]).texts == [chatml("q", completion)]


def test_replies_in_a_prompt_are_context_and_alpacas_history_is_trained(data):
    rows = [{"prompt": [USER, OTHER, USER], "completion": "a"}]
    rows += [{"instruction": "q", "output": "a", "history": [["q", "b"]]}]
    assert [text.count("«") for text in data.rows(rows).texts] == [1, 2]


def test_unknown_columns_are_listed_with_the_line_to_write(data):
    rows = [{"id": 1, "src": "q", "tgt": "a"}]
    line = r'data.columns: \{prompt: "src", completion: "tgt"\}'
    with pytest.raises(Refused, match=f'columns "id", "src", "tgt"; say it as in {line}'):
        data.rows(rows)
    columns = {"prompt": "src", "completion": "tgt"}
    assert data.rows(rows, {"data.columns": columns}).texts == [chatml("q", "a")]
    assert data.rows(rows, {"data.columns": {"text": "tgt"}}).texts == ["«a<|im_end|>»"]
    with pytest.raises(Refused, match='unknown key "promt"'):
        data.rows(rows, {"data.columns": {"promt": "src"}})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            chat(USER, {"role": "asistant", "content": "a"}),
            'message 2 has the role "asistant"; expected',
        ),
        (chat(USER, {"role": "assistant", "contnet": "a"}), "message 2 has no content"),
        (chat(USER, REPLY | {"weight": 0.5}), 'message 2 has the weight "0.5"'),
        (
            chat(USER | {"content": [{"type": "image_url"}]}, REPLY),
            'message 1 has a content part of type "image_url"',
        ),
        (
            chat(USER, REPLY | {"function_call": {"name": "f", "arguments": "{x"}}),
            "message 2 calls .* not a JSON object",
        ),
        ({"instruction": "q", "output": "", "text": "q"}, '"output" is empty'),
        (
            {"problem": "q", "solution": "long", "answer": "4"},
            'both "solution" and "answer" could be the completion',
        ),
        ({"input_ids": [5, 320]}, r"input_ids\[1\] is 320, outside the model's vocabulary of 320"),
        ({"input_ids": [5, 6], "labels": [5, -1]}, r"labels\[1\] is -1"),
        ({"input_ids": [5, 6], "labels": [5]}, "labels has 1 entries and input_ids 2"),
        ({"prompt": "q", "completion": "a", "label": False}, ".*KTO is not supported"),
        (chat("<image>", "a", images=["cat.png"]), 'the row has "images"'),
        ({"data": [{"text": "a"}]}, '.* if "data" holds the rows'),
        (7, "expected a row"),
    ],
)
def test_a_broken_row_is_named_or_dropped_and_counted(data, row, message):
    rows = [chat("q", "a"), row]
    with pytest.raises(Refused, match=f"rows.jsonl:2: {message}"):
        data.rows(rows)
    prepared = data.rows(rows, {"data.bad_rows": "drop"})
    assert (prepared.count("rows"), prepared.count("dropped_rows")) == (1, 1)
    assert "1 row dropped as broken (at " in prepared.log


def test_the_next_few_broken_rows_are_listed_in_order(data):
    rows = [{"text": "fine " * 40} if i % 900 else {"text": [i]} for i in range(1, 9000)]
    with pytest.raises(Refused) as refusal:
        data.rows(rows)
    lines = [line.split(":")[1] for line in str(refusal.value).splitlines()[:-1]]
    assert lines == ["900", "1800", "2700", "3600", "4500"]


def test_token_ids_are_used_as_they_are_less_their_padding(data):
    rows = [{"input_ids": [5, 6, 7], "labels": [-100, 9, 7]}, {"input_ids": [8, 9]}]
    rows += [
        {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "completion_mask": [0, 0, 1, 1]}
    ]
    assert data.rows(rows).train == [
        {"ids": [5, 6, 7], "labels": [-100, 9, 7]},
        {"ids": [8, 9], "labels": [8, 9]},
        {"ids": [5, 6, 7], "labels": [-100, -100, 7]},
    ]


def test_synthetic_rows_follow_the_seed(data):
    source = {"synthetic": {"rows": 50, "min_length": 3, "max_length": 5}}
    first, again, other = (data.prepare(source, {"train.seed": seed}) for seed in (1, 1, 2))
    assert first.ids == again.ids != other.ids
    assert {len(ids) for ids in first.ids} == {3, 4, 5} and max(map(max, first.ids)) < 320


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]},
        {
            "prompt": "q",
            "chosen": [USER, REPLY],
            "rejected": [USER, OTHER],
            "messages": [USER, REPLY],
        },
        {"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "b"}},
        {
            "input": {"messages": [USER]},
            "preferred_output": [REPLY],
            "non_preferred_output": [OTHER],
        },
    ],
)
def test_every_preference_form_gives_the_same_pair(data, row):
    prepared = data.rows([row])
    assert prepared.paired and prepared.texts == [chatml("q", "a"), chatml("q", "b")]


def test_only_what_follows_the_shared_prompt_is_compared(data):
    rows = [{"chosen": [USER, REPLY, USER, REPLY], "rejected": [USER, REPLY, USER, OTHER]}]
    rows += [{"chosen": "X: 1 Y: #1", "rejected": "X: 1 Y: #2"}]
    texts = data.rows(rows).texts
    assert texts[1].count("«") == 1 and texts[1].endswith("«b<|im_end|>»\n")
    assert texts[2:] == ["X: 1 Y:« #1<|im_end|>»", "X: 1 Y:« #2<|im_end|>»"]


def test_a_pair_is_dropped_whole(data):
    rows = [{"prompt": "q", "chosen": "a", "rejected": text} for text in ("#" * 99, "b")]
    prepared = data.rows(rows, {"data.max_length": 50, "data.overflow": "drop"})
    assert prepared.texts == [chatml("q", "a"), chatml("q", "b")]


def test_preference_rows_go_with_dpo_alone(data):
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    with pytest.raises(Refused, match="rows.jsonl:1: the job has a dpo key"):
        data.rows([chat("q", "a")], {"dpo.beta": 0.1})
    with pytest.raises(Refused, match="rows.jsonl:2: .* cannot be mixed"):
        data.rows([pair, chat("q", "a")])
    with pytest.raises(Refused, match="cannot be wrapped"):
        data.rows([pair], {"data.packing": "wrapped"})
    assert not data.rows([pair], {"data.columns": {"completion": "chosen"}}).paired
