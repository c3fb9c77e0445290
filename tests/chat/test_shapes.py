"""Conversations as public datasets hold them."""

import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.config.source import Source
from shardmill.curation.pii import MaskPii
from shardmill.sources.conversations import CONVERSATION, Conversations
from shardmill.sources.units import Rows
from shardmill.sources.values import objects
from support.chat import CALL, TOOLS, calling, talk
from support.curation import page, removed_rows

FREE = [calling({"n": 1, "to": "x"}), calling({"to": "y", "n": 2.5, "z": None})]


def composed(columns, names=("m",), as_chat=None):
    numbers = range(len(next(iter(columns.values()))))
    keys = {"messages": names[0]} if len(names) == 1 else {"prompt": names[0], "completion": names[1]}
    source = Source(name="a", path="a", as_chat=as_chat, **keys)
    return Conversations.of(source)(Rows(None, numbers, 0, 0, columns=columns))


def read(row, names=("m",), as_chat=None):
    rows = composed({name: objects([value]) for name, value in row.items()}, names, as_chat)
    assert not rows.broken
    return rows.columns[CONVERSATION][0]


def messages_in(column):
    return [one.messages for one in composed({"m": column}).columns[CONVERSATION]]


def write_lines(file, rows):
    file.write_text("\n".join(map(json.dumps, rows)))
    return str(file)


def test_fields_that_datasets_stores_as_json_are_parsed(tmp_path):
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}]}, talk("a", "b")[1]]
    for chats, expected in (([talk('say\n"4"', "4"), parts], [talk('say\n"4"', "4"), talk("a", "b")]), (FREE, FREE)):
        file = write_lines(tmp_path / f"{len(str(chats))}.jsonl", [{"m": one} for one in chats])
        column = datasets.Dataset.from_json(file, cache_dir=str(tmp_path)).data["m"].combine_chunks()
        assert "arrow.json" in str(column.type)
        assert json.dumps(messages_in(column)) == json.dumps(expected)


@pytest.mark.parametrize("answer", ["1.50", '{"a":1}', "[]", '[{"type":"PER","text":"Ann"}]', "[not JSON"])
def test_an_answer_that_datasets_stores_unquoted_stays_as_it_is(answer):
    said = pa.array(['"a"', answer], pa.json_())
    for names in (("role", "content"), ("from", "value")):
        messages = pa.StructArray.from_arrays([pa.array(["user", "assistant"]), said], names)
        assert messages_in(pa.ListArray.from_arrays([0, 2], messages)) == [talk("a", answer)]
    assert composed({"p": said[:1], "c": said[1:]}, ("p", "c")).columns[CONVERSATION][0].messages == talk("a", answer)


def test_only_the_nulls_that_arrow_adds_are_dropped():
    assert messages_in(pa.array(map(json.dumps, FREE))) == FREE
    apart = [calling({"a": 1}), calling({"b": "c"})]
    assert messages_in(pa.array(apart)) == apart


def test_a_map_is_an_object():
    message = pa.map_(pa.string(), pa.string())
    assert messages_in(pa.array([talk("a", "b")], pa.list_(message))) == [talk("a", "b")]


def test_openais_older_format():
    answer = {"role": "assistant", "content": None, "function_call": CALL["function"]}
    found = read({"m": [talk("a")[0], answer], "functions": [TOOLS[0]["function"]]})
    assert found.messages[1]["tool_calls"] == [{"type": "function", "function": CALL["function"]}]
    assert found.tools == TOOLS[:1]
    assert read({"m": talk("a", "b"), "functions": ["main", "parse"]}).tools is None


def test_a_system_prompt_in_parts():
    assert read({"m": talk("a", "b"), "system": [{"text": "s"}]}).messages[0] == {"role": "system", "content": "s"}


@pytest.mark.parametrize("answer", ['["from Rome"]', '[{"from": "Rome"}]', '[{"name": "A", "role": "user"}]', "[]", 4])
def test_a_completion_may_be_json_or_a_number(answer):
    assert read({"p": "a", "c": answer}, ("p", "c")).messages == talk("a", str(answer))


def test_a_completion_of_messages():
    assert read({"p": "a", "c": talk("a", "b")}, ("p", "c")).messages == talk("a", "b")
    spelt = json.dumps(talk("a", "b")[1:])
    assert read({"p": "a", "c": spelt}, ("p", "c")).messages == talk("a", "b")
    assert read({"p": "a", "c": spelt}, ("p", "c"), as_chat=False).messages == talk("a", spelt)


def problem(row, names=("m",)):
    return composed({name: objects([value]) for name, value in row.items()}, names).broken[0]


@pytest.mark.parametrize(
    ("prompt", "row", "expected"),
    [
        ("{a}\n\n{b}", {"a": "x", "b": "y"}, "x\n\ny"),
        ("{a}\n\n{b}", {"a": "x", "b": ""}, "x"),
        ("{a}\n\n{b}", {"a": float("nan"), "b": 7}, "7"),
        ("{a}\n\n{b}\n\nAnswer:", {"a": "x", "b": None}, "x\n\nAnswer:"),
        ("instruction", {"instruction": "x", "input": "y"}, "x\n\ny"),
        ("instruction", {"instruction": "x"}, "x"),
        ("{instruction}", {"instruction": "x", "input": "y"}, "x"),
    ],
)
def test_a_prompt_from_columns(prompt, row, expected):
    assert read(row | {"c": "z"}, (prompt, "c")).messages == talk(expected, "z")


@pytest.mark.parametrize("spelt", [lambda value: value, json.dumps, repr])
def test_history_and_a_system_prompt(spelt):
    found = read({"p": "c", "c": "d", "history": spelt([["a", "b"]]), "system_prompt": "s"}, ("p", "c"))
    assert found.messages == [{"role": "system", "content": "s"}, *talk("a", "b", "c", "d")]
    assert found.trained_turns == [True, True]
    assert "[prompt, answer] pairs" in problem({"p": "c", "c": "d", "history": spelt([["a"]])}, ("p", "c"))


@pytest.mark.parametrize("absent", [float("nan"), None, ""])
def test_a_missing_value_is_no_text(absent):
    assert read({"p": "a", "c": absent}, ("p", "c")) is None
    assert read({"p": "a", "c": "b", "tools": absent, "system": absent}, ("p", "c")).messages == talk("a", "b")


def test_lists_as_python_spells_them():
    chat = talk("It's", "4")
    assert (
        read({"p": repr(chat[:1]), "c": repr(chat[1:])}, ("p", "c")).messages
        == read({"m": repr(chat)}).messages
        == chat
    )
    assert "as Python or NumPy prints it" in problem({"p": str(objects(chat)), "c": "a"}, ("p", "c"))


def test_typed_parts():
    call = {"name": "weigh", "arguments": {"sack": 3}}
    kinds = {"reasoning": "Hm.", "text": "Four.", "tool_call": json.dumps(call)}
    parts = [{"type": kind, "value": value} for kind, value in kinds.items()]
    (found,) = read({"m": [{"role": "assistant", "content": parts}]}).messages
    assert (found["content"], found["reasoning_content"]) == ("Four.", "Hm.")
    assert found["tool_calls"] == [{"type": "function", "function": call}]
    assert "type 'audio'" in problem({"m": [{"role": "user", "content": [{"type": "audio", "text": "a"}]}]})


@pytest.mark.parametrize(
    "off", [{"weight": 0}, {"loss_weight": 0.0}, {"train": False}, {"training": "False"}, {"masked": True}]
)
def test_a_turn_that_is_switched_off(off):
    chat = talk("a", "b", "c", "d")
    assert read({"m": [chat[0], chat[1] | off, chat[2], chat[3] | {"loss_weight": 1.0}]}).trained_turns == [False, True]
    assert "only 0 and 1" in problem({"m": [chat[0], chat[1] | {"loss_weight": 0.5}]})


def test_bare_tools_and_arguments_that_were_encoded_twice():
    call = CALL["function"] | {"arguments": json.dumps(json.dumps({"sack": 3}))}
    found = read({"m": [{"role": "assistant", "tool_calls": [call]}], "tools": json.dumps([TOOLS[0]["function"]])})
    assert found.tools == TOOLS
    assert found.messages[0]["tool_calls"] == [{"type": "function", "function": call | {"arguments": '{"sack": 3}'}}]


@pytest.mark.parametrize("as_text", [False, True])
def test_deep_arguments_are_bad_rows(job, tmp_path, as_text):
    nested = ['{"a":' * depth + "1" + "}" * depth for depth in (200, 300, 600, 950, 100_000)]
    rows = [json.dumps({"m": calling(0)}).replace('{"sack": 0}', json.dumps(one) if as_text else one) for one in nested]
    (file := tmp_path / "a.jsonl").write_text("\n".join(rows))
    counts = shardmill.curate(job.config({"path": file, "messages": "m", "on_bad_rows": "skip"}))["sources"]["source1"]
    assert (counts["documents"], counts["skipped"]) == (1, {"bad_row": 4})


def test_masking_leaves_json_whole():
    masked = MaskPii("x@example.com", "192.0.2.1").mask(
        json.dumps("Hi\nbob@corp.com\n8.8.8.8\t9.9.9.9 C:\\ned@corp.com")
    )
    assert json.loads(masked) == "Hi\nx@example.com\n192.0.2.1\t192.0.2.1 C:\\x@example.com"


@pytest.mark.parametrize("method", ["exact", "minhash"])
def test_dedup_tells_tools_and_weights_apart_but_not_ids(job, tmp_path, method):
    chat, called = talk(*(page(at, 30) for at in range(4))), calling("a")
    weighted = [[one | {"weight": int(at != off)} for at, one in enumerate(chat)] for off in (1, 3)]
    again = [called[0], called[1] | {"tool_calls": [called[1]["tool_calls"][0] | {"id": "other"}]}]
    rows = [{"m": one} for one in (chat, *weighted, called, again)] + [{"m": chat, "tools": TOOLS}] * 2
    source = {"path": write_lines(tmp_path / "a.jsonl", rows), "messages": "m"}
    shardmill.curate(job.config(source, dedup=method))
    assert [row["row"] for row in removed_rows(job.out)] == [4, 6]


def curated(job, source):
    shardmill.curate(job.config(source))
    return pq.read_table(job.out / "documents/source1")


def test_curate_changes_no_call(job, tmp_path):
    table = curated(job, {"path": write_lines(tmp_path / "a.jsonl", [{"m": one} for one in FREE]), "messages": "m"})
    assert json.dumps(messages_in(table["m"].combine_chunks())) == json.dumps(FREE)


def test_curate_loses_no_column_named_text(job, tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [row := {"text": "An article.", "summary": "Short."}])
    table = curated(job, {"path": file, "prompt": "text", "completion": "summary"})
    assert table.to_pylist() == [row | {"duplicates": 0}]
    (found,) = curated(job, {"path": file, "template": "{summary} {text}"}).to_pylist()
    assert (found["text"], found["earlier_text"]) == ("Short. An article.", "An article.")
