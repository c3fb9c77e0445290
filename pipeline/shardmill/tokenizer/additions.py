"""`add_special_tokens` and `chat_template`, for a tokenizer that is loaded or still to be trained."""

import json
from collections.abc import Sequence
from dataclasses import replace

from shardmill.errors import ShardmillError, first_line
from shardmill.storage import Access, locate
from shardmill.tokenizer import spec as names
from shardmill.tokenizer.documents import added_token
from shardmill.tokenizer.spec import Document, Spec, json_file
from shardmill.tokenizer.training.blueprint import Blueprint, check_special_tokens

MAX_TEMPLATE_BYTES = 1 << 20
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML = """\
{% for message in messages %}
{{ '<|im_start|>' + message['role'] + '\\n' -}}
{% if message['role'] == 'assistant' %}
{% generation %}{{ message['content'] + '<|im_end|>\\n' }}{% endgeneration %}
{% else %}
{{ message['content'] + '<|im_end|>\\n' -}}
{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""


def read_template(given: str, access: Access | None) -> str:
    """`given` is `chatml`, a file, or the template itself."""
    if given.lower() == "chatml":
        return CHATML
    if "{%" in given or "{{" in given:
        return given
    if (entry := locate(given, access).stat()) is None or entry.size > MAX_TEMPLATE_BYTES:
        raise ShardmillError(
            f"tokenizer.chat_template: {given} is no file of up to 1 MiB. Give a Jinja file, or chatml."
        )
    try:
        text = (data := entry.location.read()).decode(json.detect_encoding(data))
        text = json.loads(text)["chat_template"] if given.lower().endswith(".json") else text
    except (ValueError, KeyError, TypeError) as error:
        raise ShardmillError(f"{given} holds no chat template ({first_line(error)}). Save it as UTF-8 Jinja.") from None
    return text.replace("\r\n", "\n")


def _with_tokens(spec: Spec, tokens: Sequence[str]) -> dict[str, bytes]:
    """A token that the vocabulary has keeps its id, and the others take the next."""
    ids, free = {}, spec.size
    for token in tokens:
        ids[token], free = spec.vocabulary.get(token, free), free + (token not in spec.vocabulary)
    added = [one for one in spec.document["added_tokens"] if one["content"] not in ids]
    added += [{"id": number, **added_token(token)} for token, number in ids.items()]
    document: Document = spec.document | {"added_tokens": sorted(added, key=lambda one: one["id"])}
    files = dict(spec.files)
    if spec.library == "tiktoken":
        document["model"] = document["model"] | {"vocab": document["model"]["vocab"] | ids}
        specials = spec.ranks_notes["special_tokens"] | ids
        files[names.RANKS_NOTES] = json_file(spec.ranks_notes | {"special_tokens": specials})
    else:
        files = {name: data for name, data in files.items() if name not in (names.RANKS, names.RANKS_NOTES)}
    return files | {names.DOCUMENT: json_file(document, None)}


def loaded_with(spec: Spec, tokens: Sequence[str], template: str | None) -> Spec:
    check_special_tokens(tokens)
    if new := [token for token in dict.fromkeys(tokens) if token not in spec.special_tokens]:
        before, spec = spec.vocabulary, Spec(_with_tokens(spec, new), spec.origin)
        if len(set(spec.vocabulary.values())) - len(set(before.values())) != len(spec.vocabulary) - len(before):
            raise ShardmillError(
                f"{spec.origin} has gaps in its ids, so `tokenizers` would give an added token an old id."
            )
    if template and template != spec.chat_templates.get("default"):
        config = {key: value for key, value in spec.config.items() if key != "chat_template"}
        files = {name: data for name, data in spec.files.items() if name not in names.TEMPLATE_FILES.values()}
        spec = Spec(files | {names.CONFIG: json_file(config), names.CHAT_TEMPLATE: template.encode()}, spec.origin)
    return spec


def trained_with(blueprint: Blueprint, tokens: Sequence[str], template: str | None) -> Blueprint:
    check_special_tokens(tokens)
    wanted = dict.fromkeys([*tokens, *(CHATML_TOKENS if template == CHATML else ())])
    added = [added_token(token) for token in wanted if token not in blueprint.reserved]
    document = blueprint.document | {"added_tokens": blueprint.document["added_tokens"] + added}
    return replace(
        blueprint,
        document=document,
        settings={**blueprint.settings, **({"chat_template": template} if template else {})},
    )
