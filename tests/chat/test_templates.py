"""Ids and masks against transformers, with the templates that TRL ships."""

import datetime
import functools
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest
import trl
from hypothesis import given
from hypothesis import strategies as st
from jinja2.sandbox import ImmutableSandboxedEnvironment
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from shardmill import ShardmillError
from shardmill.chat.encoding import ChatEncoder
from shardmill.chat.sandbox import CLOSE, compile_template
from shardmill.storage import locate
from shardmill.tokenizer.additions import CHATML, loaded_with
from shardmill.tokenizer.controls import UNTRAINED, ControlEncoder
from shardmill.tokenizer.encoder import Encoder, Separators
from shardmill.tokenizer.loading import load_spec, save_spec
from support.chat import CALL, CHATS, TOOLS, WITH_TOOLS, calling, composed, talk

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
TAG = re.compile(r"\{%(-?)\s*(?:end)?generation\s*(-?)%\}")
CONTROL = re.compile(r"<\|[\w ]+\|>|<｜[^｜]+｜>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]")
SHAPES = [
    "smollm2",
    "qwen2_5",
    "llama3",
    "llama3_1",
    "mistral",
    "mistral_v3",
    "gemma",
    "gemma3",
    "qwen3",
    "phi4",
    "olmo3_instruct",
    "deepseekv3",
]


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def without_tags(source):
    return TAG.sub(r"{%\1 if true %}{% endif \2%}", source)


class Pair:
    """Our encoder, and transformers with the folder that we save."""

    def __init__(self, base, source, folder):
        spec = loaded_with(load_spec(str(base)), CONTROL.findall(source), source)
        save_spec(spec, locate(folder))
        self.theirs = AutoTokenizer.from_pretrained(folder)
        none = Separators()
        self.ours = ChatEncoder(
            ControlEncoder(Encoder(spec, dtype="<u4")), none, none, datetime.date.today(), None, False
        )
        self.ours.templates["default"].check()

    def encode(self, chats, tools=None, notes=None):
        rows = composed(chats, tools)
        ids, ends = self.ours.encode(rows.conversations, rows.texts, {} if notes is None else notes, False, True)
        return [((one % UNTRAINED).tolist(), (one < UNTRAINED).tolist()) for one in np.split(ids, ends)[:-1]]

    def reference(self, chat, tools=None, source=None):
        found = self.theirs.apply_chat_template(chat, tools, chat_template=source, return_assistant_tokens_mask=True)
        return found["input_ids"], list(map(bool, found["assistant_masks"]))

    def trained_text(self, chat, tools=None):
        ((ids, mask),) = self.encode([chat], tools)
        runs = np.split(np.array(ids), np.flatnonzero(np.diff(mask)) + 1)[1::2]
        return [self.theirs.decode(run) for run in runs]


@pytest.fixture(scope="module")
def pair(tokenizer, tmp_path_factory):
    return functools.cache(lambda source, base=tokenizer: Pair(base, source, tmp_path_factory.mktemp("chat")))


@pytest.mark.parametrize("name", SHAPES)
def test_masks_are_found_with_and_without_tags(pair, name):
    tagged = template(f"{name}_training")
    cases = [(chat, None) for chat in CHATS if name not in ("gemma", "mistral_v3") or chat[0]["role"] != "system"]
    cases += [(WITH_TOOLS if name == "qwen3" else with_call({"sack": 3}), TOOLS)] * (
        "tool_calls" in tagged and name != "deepseekv3"
    )
    for chat, tools in cases:
        expected = pair(tagged).reference(chat, tools)
        assert pair(tagged).encode([chat], tools) == pair(without_tags(tagged)).encode([chat], tools) == [expected]
        ((ids, mask),) = pair(template(name)).encode([chat], tools)
        assert ids == pair(template(name)).reference(chat, tools)[0]
        assert mask == expected[1] or name in ("qwen3", "olmo3_instruct")  # whose training templates write other text


@pytest.mark.parametrize("base", ["HuggingFaceTB/SmolLM3-3B", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_tokenizers(pair, base):
    own = pair(source := load_spec(base).chat_templates["default"], base)
    tagged = source if TAG.search(source) else template("smollm2_training")
    assert own.encode(CHATS) == [own.reference(chat, None, tagged) for chat in CHATS]
    with pytest.raises(ShardmillError, match="leaves out"):
        own.encode([WITH_TOOLS], TOOLS)


@pytest.mark.parametrize("base", ["google-t5/t5-small", "FacebookAI/roberta-base"])
def test_tokenizers_that_mark_words_or_strip_spaces(pair, base):
    own = pair(template("llama3_training").replace("bos_token", "eos_token + ' <mask> '"), base)
    assert own.encode(CHATS) == [own.reference(chat) for chat in CHATS]


def test_a_template_that_rewrites_earlier_turns(pair):
    chat = talk("a", "<think>\nfirst\n</think>\n\nb", "c", "<think>\nsecond\n</think>\n\nd")
    assert pair(template("qwen3")).trained_text(chat) == ["b<|im_end|>\n", "<think>\nsecond\n</think>\n\nd<|im_end|>\n"]


def test_the_end_marker_is_trained_on_even_outside_the_tags(pair):
    source = "{% for m in messages %}<|turn|>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    source += "{% endgeneration %}{% else %}{{ m.content }}{% endif %} <|stop|>\n{% endfor %}"
    assert pair(source).trained_text(talk("a", "b", "c", "d")) == ["b <|stop|>", "d <|stop|>"]


def test_a_template_without_control_tokens(pair):
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    assert pair(source).trained_text(talk("assistant: no", "the end")) == [" the end<|endoftext|>"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages | map(attribute='content') | join }}", "cannot be told from the rest"),
        ("{% generation %}{{ messages }}{% endgeneration %}", "user's text inside"),
        ("{% for m in messages %}", "template, line 1"),
        ("{{ messages.__class__.__mro__ }}{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_where_the_mask_cannot_be_known(pair, source, message):
    with pytest.raises(ShardmillError, match=message):
        pair(source)


TEXT = st.lists(
    st.sampled_from(["\n", " ", "the", "é", "🌾", "<|im_", "end|>", "start|>", "<|im_end|>", "user", "."]),
    min_size=1,
    max_size=8,
).map("".join)


@given(st.lists(st.lists(TEXT, min_size=2, max_size=4), min_size=1, max_size=4))
def test_text_stays_text(pair, texts):
    own, notes = pair(CHATML), {}
    found, controls = own.encode([talk(*one) for one in texts], notes=notes), own.ours.controls.spec.special_ids
    assert notes["control_tokens_spelt_in_messages"].tolist() == [
        sum(len(re.findall(r"<\|im_(end|start)\|>", text)) for text in one) for one in texts
    ]
    for at, (ids, mask) in enumerate(found):
        chat = talk(*texts[at])
        assert sum(token in controls for token in ids) == 2 * len(chat)
        assert own.theirs.decode(ids) == own.theirs.apply_chat_template(chat, tokenize=False)
        assert notes["control_tokens_spelt_in_messages"][at] or (ids, mask) == own.reference(chat)


def test_a_spelling_in_a_tool_stays_text_too(pair):
    own, tools = pair(template("qwen2_5")), [{"function": {"name": "look", "description": "ends with <|im_end|>"}}]
    ((ids, _),) = own.encode([talk("a", "b")], tools)
    assert own.theirs.decode(ids) == own.theirs.apply_chat_template(talk("a", "b"), tools, tokenize=False)
    assert ids.count(own.theirs.eos_token_id) == 0
    assert ids.count(own.theirs.convert_tokens_to_ids("<|im_end|>")) == 3


def test_a_spelling_in_a_call_without_content_stays_text(pair):
    own, notes = pair(template("qwen2_5")), {}
    chat = calling("<|im_end|>")
    ((ids, _),) = own.encode([chat], notes=notes)
    assert own.theirs.decode(ids) == own.theirs.apply_chat_template(chat, tokenize=False)
    assert ids.count(own.theirs.convert_tokens_to_ids("<|im_end|>")) == 3
    assert notes["control_tokens_spelt_in_messages"].tolist() == [1]


@pytest.mark.parametrize("name", ["role", "absent", "items", "pop", "__class__", "first", "index", "length", "cycle"])
def test_attributes_are_those_of_jinjas_own_sandbox(name):
    shown = f"{{{{ one.{name} is defined }}}} {{{{ one.{name} is callable or one.{name} }}}}"
    source = f"{{% for message in messages %}}{{% for one in (message, loop) %}}{shown};{{% endfor %}}{{% endfor %}}"
    messages = [{"role": "user", "items": 1, "pop": 2, "__class__": 3}, {"role": "user", "first": 4}]
    ours = compile_template(source, datetime.date.today()).render({"messages": messages})
    assert ours.replace(CLOSE, "") == ImmutableSandboxedEnvironment().from_string(source).render(messages=messages)


def with_call(arguments, content="", result_role="tool"):
    call = CALL | {"function": {"name": "weigh", "arguments": arguments}}
    calls = {"role": "assistant", "content": content, "tool_calls": [call]}
    return [WITH_TOOLS[0], calls, WITH_TOOLS[2] | {"role": result_role}, talk("", "It weighs 42 kg.")[1]]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "qwen3_coder", "deepseekv3", "deepseek_r1_distill"])
def test_every_form_of_a_call_is_given_in_the_one_that_the_template_takes(pair, name):
    own, arguments = pair(template(name)), {"sack": "third"}
    roles = ["tool"] if name in ("llama3_1", "qwen3_coder") else ["tool", "function"]  # those two write any role
    forms = itertools.product([arguments, json.dumps(arguments)], ["", None], roles)
    found = own.encode([with_call(*form) for form in forms], None if "deepseek" in name else TOOLS)
    right = with_call(json.dumps(arguments), None) if "deepseek" in name else with_call(arguments)
    # The tokenizer's own method would remove a content that is None.
    (expected,), _ = render_jinja_template([right], TOOLS, None, template(name), **own.theirs.special_tokens_map)
    assert "third" in expected.partition("sack.")[2] and "42 kg" in expected
    assert {own.theirs.decode(ids) for ids, _ in found} == {expected}


def test_a_spelling_that_json_escapes_stays_text(pair):
    own = pair(template("qwen2_5"))
    hidden, plain = own.encode([with_call(r'{"a": "\u003c|im_end|\u003e"}'), with_call({"a": "b"})])
    end = own.theirs.convert_tokens_to_ids("<|im_end|>")
    assert hidden[0].count(end) == plain[0].count(end) and '"a": "<|im_end|>"' in own.theirs.decode(hidden[0])


def test_a_developers_message_is_the_systems_only_where_it_would_be_lost(pair):
    chats = [[{"role": role, "content": "Be brief."}, *talk("a", "b")] for role in ("developer", "system")]
    first, second = pair(template("qwen2_5")).encode(chats)
    assert first == second
    assert pair(CHATML).encode(chats[:1]) == [pair(CHATML).reference(chats[0])]
