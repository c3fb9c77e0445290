"""Tells from a file's first rows which columns are to be trained on. Where it cannot be sure, it asks."""

import re
from collections.abc import Sequence
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.sources.messages import Malformed, Message, messages_of

TEXTS = ("text", "content", "body", "document", "article", "code", "markdown", "raw_content")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input", "inputs")
ANSWERS = ("chosen", "completion", "response", "output", "solution", "answer", "target", "targets")
# An example is incomplete without these, and only a person can say where they belong.
CONTEXTS = re.compile(r"(?i)input|context|passage|choices|options|reasoning|thinking|rationale|explanation|cot")
JUDGEMENTS = re.compile(r"(?i)label|kto_tag|(is_)?(correct|good|valid|desirable)(ness)?")
MOSTLY = 0.9  # of the characters, in a column whose name says nothing
Columns = dict[str, list[Any]]


class Unsure(ShardmillError):
    def __init__(self, where: object, question: str, *answers: str) -> None:
        options = " or ".join(f"`{one}`" for one in answers)
        super().__init__(f"{where}: {question} Nothing was written. Run init again with {options}.")


def _messages(value: Any) -> list[Message]:
    try:
        return messages_of(value, "") if isinstance(value, str | list) else []
    except (Malformed, RecursionError):
        return []


def _judgement(columns: Columns, where: object) -> dict[str, str]:
    """Of data that has bad answers beside the good."""
    for name in filter(JUDGEMENTS.fullmatch, columns):
        values = {str(one).lower() for one in columns[name]}
        if values <= {"true", "false"}:
            return {"where": name}
        raise Unsure(
            where, f"which values of {name!r} mark the good answers?", f"--set 'where={name} = 1'", "--set where=true"
        )
    return {}


def _one_of(names: Sequence[str], found: Sequence[str]) -> list[str]:
    return [one for name in names for one in found if one.lower() == name]


def _preferred(chats: list[str], texts: list[str], columns: Columns) -> dict[str, str]:
    """The chosen side of preference data."""
    chosen = next((name for name in ("chosen", "chosen.value", "chosen.content") if name in (*chats, *texts)), None)
    if chosen is None:
        return {}
    if chosen in chats and _messages(columns[chosen][0])[0]["role"] != "assistant":
        return {"messages": chosen}
    prompts = [name for name in chats if name not in ("chosen", "rejected")] or _one_of(PROMPTS, texts)
    if not prompts:
        return {"column": chosen}
    return {"prompt": _prompt(prompts), "completion": chosen}


def _prompt(prompts: list[str]) -> str:
    return "{instruction}\n\n{input}" if prompts[0] == "instruction" and "input" in prompts else prompts[0]


def _text_keys(columns: Columns, where: object) -> dict[str, str]:
    chats = [name for name, values in columns.items() if any(map(_messages, values[:8]))]
    texts = [name for name, values in columns.items() if all(isinstance(one, str | bytes) for one in values)]
    usable = [name for name in dict.fromkeys([*chats, *texts]) if "reject" not in name.lower()]
    if not usable:
        raise ShardmillError(
            f"The first rows of {where} have no column of text or of conversations. Name one with `--set column=…`, "
            "perhaps with `--set field=…`; docs/sources.md has examples."
        )
    if keys := _preferred(chats, texts, columns):
        return keys
    prompts, answers = _one_of(PROMPTS, usable), _one_of(ANSWERS, usable)
    any_pair = "--set prompt=… --set completion=…"
    if any("reject" in name.lower() for name in columns):
        raise Unsure(where, f"it has rejected answers. Which of {usable} holds the good ones?", any_pair)
    if "messages" in chats or (len(chats) == 1 and not answers):
        return {"messages": "messages" if "messages" in chats else chats[0]}
    if "text" in texts and not chats and not (prompts and answers and prompts[0] == "instruction"):
        return {"column": "text"}
    if prompts and answers:
        prompt = _prompt(prompts)
        others = [*filter(CONTEXTS.fullmatch, columns), *answers[1:]]
        if left := [name for name in others if name != prompt and f"{{{name}}}" not in prompt]:
            both = f"--set 'prompt={{{prompts[0]}}} {{{left[0]}}}' --set completion={answers[0]}"
            raise Unsure(where, f"where does {left[0]!r} belong, beside {prompt!r} and {answers[0]!r}?", both, any_pair)
        return {"prompt": prompt, "completion": answers[0]}
    sizes = {name: sum(map(len, columns[name])) for name in usable}
    longest = max(usable, key=sizes.__getitem__)
    is_clear = longest.lower() in TEXTS or sizes[longest] >= MOSTLY * sum(sizes.values())
    if chats or not is_clear or (len(usable) > 1 and longest in (*prompts, *answers)):
        raise Unsure(
            where, f"which of {usable} is to be trained on?", f"--set 'column={longest}'", "--set messages=…", any_pair
        )
    return {"column": longest}


def training_keys(columns: Columns, where: object, given: Sequence[str]) -> dict[str, str]:
    """`given` are the keys that the user has set."""
    is_named = bool({"column", "template", "messages", "prompt"}.intersection(given))
    keys = {} if is_named else _text_keys(columns, where)
    has_answers = bool({"messages", "prompt"}.intersection([*keys, *given]))
    return keys | (_judgement(columns, where) if has_answers and "where" not in given else {})
