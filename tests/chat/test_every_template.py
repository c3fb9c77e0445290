"""What a model would learn from each template that TRL ships: every answer and where it stops, or else nothing."""

import datetime
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import trl

from shardmill import ShardmillError
from shardmill.chat.encoding import ChatEncoder
from shardmill.tokenizer.additions import CHATML, loaded_with
from shardmill.tokenizer.controls import UNTRAINED, ControlEncoder
from shardmill.tokenizer.encoder import Encoder, Separators
from shardmill.tokenizer.loading import load_spec
from support.chat import CALL, TOOLS, WITH_TOOLS, composed, talk

TEMPLATES = {file.stem: file.read_text() for file in Path(trl.__file__).with_name("chat_templates").glob("*.jinja")}
TOKEN = re.compile(
    r"<\|[\w ]+\|?>|<\w+\|>|<｜[^｜]+｜>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|assistant)>"
)
INSIDE_A_TURN = ("</think>", "</tool_call>")
BESIDE_A_CALL = [WITH_TOOLS[0], WITH_TOOLS[1] | {"content": "Let me look."}, WITH_TOOLS[2], talk("", "Heavy.")[1]]
# A conversation, its tools, and what must be trained on.
SHAPES = {
    "plain": (talk("QUESTION one", "First answer.", "QUESTION two", "Second answer."), None, ["First", "Second"]),
    "inline": (talk("QUESTION", "<think>Add them.</think>Four."), None, ["Add them.", "Four."]),
    "field": ([talk("QUESTION")[0], WITH_TOOLS[3]], None, ["The scale said so.", "It weighs"]),
    "beside": (BESIDE_A_CALL, TOOLS, ["Let me look.", "weigh", "Heavy."]),
    "two calls": (
        [WITH_TOOLS[0], WITH_TOOLS[1] | {"tool_calls": [CALL, CALL | {"function": {"name": "sift", "arguments": {}}}]}],
        TOOLS,
        ["weigh", "sift"],
    ),
}


@pytest.fixture(scope="module")
def trained(tokenizer):
    """The trained stretches of a conversation, each as its tokens' texts."""
    base = load_spec(str(tokenizer))

    def encoder_of(source):
        spec = loaded_with(base, list(dict.fromkeys(TOKEN.findall(source))), source)
        none, today = Separators(), datetime.date.today()
        encoder = ChatEncoder(ControlEncoder(Encoder(spec, dtype="<u4")), none, none, today, None, False)
        encoder.templates["default"].check()

        def stretches(chat, tools=None, notes=None):
            rows, notes = composed([chat], tools), {} if notes is None else notes
            (parts,) = encoder.render(rows.conversations, rows.texts, notes, skips_bad=False)
            ids = encoder.controls.with_library(parts).ids
            runs = np.split(ids, np.flatnonzero(np.diff(ids < UNTRAINED)) + 1)[1::2]
            return [[spec.token_bytes[one].decode(errors="replace") for one in run] for run in runs]

        stretches.specials = spec.special_tokens
        return stretches

    return encoder_of


def test_every_template_trains_each_answer_and_its_stop_or_is_refused(trained):
    accepted = {shape: set() for shape in SHAPES}
    for name, source in TEMPLATES.items():
        with suppress(ShardmillError):
            stretches = trained(source)
            for shape, (chat, tools, wanted) in SHAPES.items():
                with suppress(ShardmillError):
                    found = stretches(chat, tools)
                    text = "".join(map("".join, found))
                    assert all(one in text for one in wanted) and "QUESTION" not in text, (name, shape, text)
                    stops = [next(token for token in reversed(run) if token.strip()) for run in found]
                    assert all(one in stretches.specials and one not in INSIDE_A_TURN for one in stops), (name, shape)
                    accepted[shape].add(name)
    assert len(accepted["plain"]) > 0.9 * len(TEMPLATES), TEMPLATES.keys() - accepted["plain"]
    assert all({"qwen3", "glm4moe"} <= names for names in accepted.values())
    assert "deepseek_r1_distill" not in accepted["inline"] and "deepseek_r1_distill_training" in accepted["inline"]
    assert "gptoss" not in accepted["beside"] | accepted["two calls"]


def test_a_turn_that_only_the_next_ends_gets_that_token(trained):
    stretches = trained(TEMPLATES["glm4moe"])
    assert [run[-1] for run in stretches(talk("a", "b", "c", "d"))] == ["<|user|>"] * 2
    assert [run[-1] for run in stretches(WITH_TOOLS[:2], TOOLS)] == ["<|observation|>"]


def test_earlier_reasoning_may_go_and_is_counted(trained):
    chat = talk("a", "<think>one</think>b", "c", "<think>two</think>d", "e", "<think>three</think>f")
    found = trained(TEMPLATES["qwen3"])(chat, notes=(notes := {}))
    assert ["<think>" in run for run in found] == [False, False, True]
    assert notes["earlier_reasoning_left_out"].tolist() == [2]


def test_an_assistants_markers_are_tokens_and_all_else_stays_text(trained):
    source = CHATML + "{# <think></think> #}"
    (run,) = trained(source)(talk("<think>", "<think>a</think><|im_end|><|endoftext|>b"), notes=(notes := {}))
    assert [token for token in run if len(token) > 6 and token[0] == "<"] == ["<think>", "</think>", "<|im_end|>"]
    assert notes["control_tokens_spelt_in_messages"].tolist() == [3]


SYSTEM = {"role": "system", "content": "Be brief."}
NO_SYSTEM = CHATML.replace("in messages", "in messages if message.role in ('user', 'assistant')")


@pytest.mark.parametrize(
    ("source", "chat", "tools", "lost"),
    [
        (CHATML, WITH_TOOLS[:2], None, "a tool call"),
        (CHATML, [WITH_TOOLS[0], WITH_TOOLS[3]], None, "the reasoning of the last answer"),
        (CHATML, talk("a", "b"), TOOLS, "its list of tools"),
        (NO_SYSTEM, [SYSTEM, *talk("a", "b")], None, "its system message"),
        (TEMPLATES["gptoss"], [*talk("a", "b"), SYSTEM, *talk("a", "b")], None, "a system message that is not"),
        (TEMPLATES["llama3_1"], BESIDE_A_CALL, None, "the text beside a tool call, 'Let me look.'"),
        (
            CHATML.replace("'] + '<|im_end|>\\n' }}{%", "'][:40] + '<|im_end|>' }}{%"),
            talk("a", "b" * 50),
            None,
            "an answer",
        ),
    ],
    ids=range(7),
)
def test_a_loss_is_named(trained, source, chat, tools, lost):
    with pytest.raises(ShardmillError, match=f"leaves out {lost}"):
        trained(source)(chat, tools)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "would not learn to stop"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "loops do not end"),
        ("{% for a in range(9999) %}{% for b in range(9999) if false %}{% endfor %}{% endfor %}", "loops do not end"),
        ("{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) }}{% endmacro %}{{ f(50) }}", "loops do not end"),
        ("{% set s = 'x' * 999999 %}{% for a in range(9999) %}{{ s }}{% endfor %}", "writes over"),
        ("{{ 'x' * 10 ** 10 }}", "huge value"),
        ("{{ 9 ** (9 ** 9) }}", "huge value"),
    ],
)
def test_a_template_that_cannot_serve_is_refused_at_once(trained, source, message):
    with pytest.raises(ShardmillError, match=rf"{message}.*tokenizer\.chat_template"):
        trained(source)
