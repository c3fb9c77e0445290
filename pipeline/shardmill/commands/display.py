"""Results as text for people. Everything that came from a user's data goes through `printable`."""

import io
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.table import Column, Table
from rich.text import Text

from shardmill.log import printable
from shardmill.progress import brief, brief_bytes, duration
from shardmill.sources.ledger import BYTES_CUT

SHADES = ("\x1b[30;48;5;153m", "\x1b[30;48;5;223m", "\x1b[30;48;5;157m")
FOCUS, DIM, RESET = "\x1b[1;97;41m", "\x1b[2m", "\x1b[0m"

SHOWN_GROUPS, SHOWN_VALUES = 20, 100
UNSHOWN = ("shard", "offset", "length", "start", "files", "taken_down", "fills_a_gap")  # of an index's row
SHOWN_REASONS = 3  # of a filter. The manifest has them all


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], left: Sequence[int] = (0,)) -> str:
    """Columns stand to the right, but for those in `left`. No line is wrapped, and no cell is read as markup."""
    columns = [Column(name, justify="left" if at in left else "right") for at, name in enumerate(header)]
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else printable(str(cell))) for cell in row))
    Console(file=(text := io.StringIO()), width=1 << 16, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _commonest(counts: dict[str, int]) -> dict[str, int]:
    shown = dict(Counter(counts).most_common(SHOWN_REASONS))
    others = sum(counts.values()) - sum(shown.values())
    return shown | ({"others": others} if others else {})


def _reasons(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())


def _separators(tokenizer: dict[str, Any], has_masks: bool) -> str:
    def named(side: str) -> str:
        number, text = tokenizer[f"{side}_token"], tokenizer.get(f"{side}_text")
        return "nothing" if number is None else f"{printable(text)} (id {number})" if text else f"the id {number}"

    kind = "plain document" if has_masks else "document"  # a conversation is framed by its template
    return f"Each {kind} begins with {named('begin')} and ends with {named('end')}."


def _phases(phases: Sequence[dict[str, Any]]) -> list[str]:
    """Each has a name, tokens, shards, and tokens by source."""
    rows = [
        (
            one["name"],
            one["tokens"],
            one["shards"],
            f"{one['first_shard']:,}",
            ", ".join(
                f"{name} {tokens / max(1, one['tokens']):.1%}"
                for name, tokens in list(one["sources"].items())[:SHOWN_GROUPS]
            ),
        )
        for one in phases
    ]
    return [table(("phase", "tokens", "shards", "from shard", "shares"), rows, left=(0, 4)), ""] if rows else []


def group_rows(summary: dict[str, Any]) -> list[tuple[str, int, float]]:
    """The largest first, each with its share of its source."""
    return [
        (f"{name}/{group}", tokens, tokens / one["tokens"])
        for name, one in summary["sources"].items()
        for group, tokens in Counter(one.get("groups", {})).most_common()
    ]


def _groups(summary: dict[str, Any]) -> list[str]:
    rows = [(name, tokens, f"{share:.1%}") for name, tokens, share in group_rows(summary)]
    more = [f"The manifest has {len(rows) - SHOWN_GROUPS:,} more."] if len(rows) > SHOWN_GROUPS else []
    return [table(("group", "tokens", "of its source"), rows[:SHOWN_GROUPS]), *more, ""] if rows else []


def _not_removed(source: dict[str, Any]) -> dict[str, int]:
    steps = source.get("funnel", {})
    return {reason: count for reason, count in source["skipped"].items() if reason.partition(":")[0] not in steps}


def _curation(summary: dict[str, Any]) -> list[str]:
    rows = [
        (name, one["step"], one["removed"], one["left"], f"{one['share']:.1%}", _reasons(one["reasons"]))
        for name, source in summary["sources"].items()
        for one in funnel_rows(source)
    ]
    lines = [table(("source", "step", "removed", "left", "share", "reasons"), rows, left=(0, 1, 5)), ""] if rows else []
    sets = [
        (name, one["items"], one["too_short"], one["found"], one.get("without_text", 0))
        for name, one in summary.get("curation", {}).get("evaluations", {}).items()
    ]
    return lines + (
        [table(("evaluation set", "items", "too short", "found", "rows without text"), sets), ""] if sets else []
    )


def funnel_rows(source: dict[str, Any]) -> Iterator[dict[str, Any]]:
    funnel = source.get("funnel", {})
    for before, (step, left) in zip([funnel.get("read"), *funnel.values()], funnel.items(), strict=False):
        reasons = {
            key.partition(":")[2]: count for key, count in source["skipped"].items() if key.startswith(f"{step}:")
        }
        yield {
            "step": step,
            "removed": before - left,
            "left": left,
            "share": left / max(1, funnel["read"]),
            "reasons": _commonest(reasons)
            | ({"bytes cut": cut} if (cut := source["mended"].get(BYTES_CUT + step)) else {}),
        }


def _notes(sources: dict[str, Any]) -> Iterator[str]:
    for name, one in sources.items():
        if notes := _reasons(
            one["mended"] | one.get("altered", {}) | ({"repeats": one["repeats"]} if one["repeats"] else {})
        ):
            yield f"{printable(name)}: {notes}."


def curated(result: dict[str, Any]) -> str:
    sources = result["sources"]
    rows = [(name, one["documents"], one["bytes"], _reasons(_not_removed(one))) for name, one in sources.items()]
    closing = f"The kept documents are in {len(result.get('documents', [])):,} parquet file(s) under documents/."
    kept = table(("source", "documents", "bytes", "skipped"), rows, left=(0, 3))
    return "\n".join([*_curation(result), kept, "", closing, *_notes(sources)])


def _origin(one: dict[str, Any], prefix: str = "") -> str:
    source, file, row, name = (one[prefix + key] for key in ("source", "file", "row", "id"))
    return printable(f"{source}: {file}, row {row}" + (f", id {name}" if name else ""))


def _example(one: dict[str, Any], prefix: str = "") -> list[str]:
    text = one[prefix + "text"]
    shown = "(it is not shown, or its input cannot be read again)" if text is None else printable(text)
    return [f"  {'matches ' * bool(prefix)}{_origin(one, prefix)}", f"    {shown}"]


def removed(result: dict[str, Any]) -> str:
    lines = [table(("reason", "documents"), result["reasons"].items())]
    lines += ["", table(("step", "bytes cut"), result["bytes_cut"].items())] if result["bytes_cut"] else []
    for one in result["examples"]:
        lines += [
            "",
            printable(one["reason"]) + ("" if one["score"] is None else f", score {one['score']:g}"),
            *_example(one),
        ]
        lines += _example(one, "matched_") if one["matched_source"] else []
    return "\n".join(lines)


def output(summary: dict[str, Any]) -> str:
    sources, total = summary["sources"], summary["tokens"]
    rows = [
        (name, one["documents"], one["bytes"], one["tokens"], f"{one['share']:.1%}", _reasons(_not_removed(one)))
        for name, one in sources.items()
    ]
    size = sum(one["bytes"] for one in sources.values())
    rows.append(("total", summary["documents"], size, total - summary.get("padding_tokens", 0), "", ""))
    splits, tokenizer = summary["splits"], summary["tokenizer"]
    lines = [
        *_curation(summary),
        table(("source", "documents", "bytes", "tokens", "share", "skipped"), rows, left=(0, 5)),
        "",
        *_groups(summary),
        *_phases(summary["phases"]),
        f"{splits['train']['shards']:,} train and {splits['val']['shards']:,} validation shard(s) of "
        f"{summary['shard_tokens']:,} {summary['dtype']} tokens, in the {summary['format']} format; "
        f"{tokenizer['vocab_size']:,} ids.",
        _separators(tokenizer, summary.get("trained_tokens") is not None),
    ]
    lines += _notes(sources)
    if pack := summary.get("pack"):
        padding = summary.get("padding_tokens", 0)
        lines.append(
            f"{total // pack:,} rows of {pack:,} tokens, of which {padding:,} ({padding / total:.2%}) are padding."
        )
    if (trained := summary.get("trained_tokens")) is not None:
        lines.append(f"{trained:,} tokens ({trained / total:.1%}) are trained on.")
    if summary["dropped_tokens"]:
        lines.append(f"{summary['dropped_tokens']:,} tokens that did not fill a last shard were dropped.")
    if summary["cut_documents"]:
        lines.append(f"{summary['cut_documents']:,} document(s) at the end of the job or of a phase are cut.")
    pasted = [*([""] if summary["lines_to_paste"] else []), *map(printable, summary["lines_to_paste"])]
    return "\n".join([*lines, *_words(tokenizer["training"] or {}), *pasted])


def _words(report: dict[str, Any]) -> list[str]:
    if not (words := report.get("words")):
        return []
    spread = ", ".join(f"{key} {words[key]:,}" for key in ("mean", "median", "deviation", "minimum", "maximum"))
    rows = [(*most, *least) for most, least in zip(words["most_frequent"], words["least_frequent"], strict=True)]
    return [
        "",
        f"{words['distinct']:,} distinct words, {words['seen_once']:,} of them seen once. Counts: {spread}.",
        table(("most frequent", "count", "least frequent", "count"), rows, left=(0, 2)),
    ]


def training(result: dict[str, Any]) -> str:
    rows = [(name, one["documents"], f"{one['bytes'] / 1e9:.4f}") for name, one in result["sources"].items()]
    closing = f"A tokenizer of {result['vocab_size']:,} ids is in {printable(result['path'])}."
    return "\n".join([table(("sample", "documents", "GB"), rows), *_words(result), "", closing])


def plan(result: dict[str, Any]) -> str:
    rows = [
        (
            name,
            one["files"],
            brief_bytes(one["stored_bytes"]),
            brief_bytes(one["bytes"]),
            brief(one["documents"]),
            f"{brief(one['tokens'])} ± {one['uncertainty']:.1%}",
            brief(one["used_tokens"]),
            f"{one['epochs']:.2f}",
        )
        for name, one in result["sources"].items()
    ]
    lines = [
        table(("source", "files", "stored", "text", "documents", "tokens", "used", "epochs"), rows),
        "",
        *_groups(result),
        *_phases(result["phases"]),
        f"About {brief(result['tokens'])} tokens, in {result['shards']:,} shard(s) of {brief(result['shard_tokens'])}.",
        f"Storage: {brief_bytes(result['output_bytes'])}, and at most {brief_bytes(result['work_bytes'])} "
        "more while the job "
        "runs.",
        f"Time: roughly {duration(result['seconds'])} on {result['workers']:,} core(s), if transfers keep up.",
    ]
    for name, one in result["sources"].items():
        if funnel := one["funnel"]:
            left = ", ".join(f"{share:.1%} after {step}" for step, share in funnel.items())
            lines.append(f"Of the documents of {printable(name)}, about {left}.")
    if result["stand_in_tokenizer"]:
        lines.append("Tokens were counted with a stand-in for the tokenizer, trained on a small sample.")
    return "\n".join([*lines, *(f"Warning: {printable(warning)}" for warning in result["warnings"])])


def verdict(result: dict[str, Any]) -> str:
    if not result["ok"]:
        return "\n".join(printable(f"{one['file']}: {one['problem']}") for one in result["problems"])
    count = result["compared_with_source"]
    compared = f" {count:,} documents or pieces match their sources." if count else ""
    totals = (f"{result['tokens']:,} tokens in " if result["tokens"] else "") + f"{result['documents']:,} documents"
    phases = "".join(f"\nPhase {printable(name)}: {tokens:,} tokens." for name, tokens in result["phases"].items())
    return f"All {result['files']:,} files are intact: {totals}.{compared}{phases}"


def comparison(result: dict[str, Any]) -> str:
    seen = {True: "held out", False: "seen in training", None: ""}
    rows = [
        (
            source,
            name,
            result["vocab_sizes"][name],
            f"{one['bytes_per_token']:.3f}",
            f"{one['vocabulary_used']:.1%}",
            f"{one['round_trip_failures']:,} of {sample['documents']:,}",
            seen[sample["held_out"]],
        )
        for source, sample in result["sources"].items()
        for name, one in sample["tokenizers"].items()
    ]
    rows += [
        (
            "mixture",
            name,
            result["vocab_sizes"][name],
            f"{one['bytes_per_token']:.3f} ± {one['uncertainty']:.3f}",
            "",
            "",
            "",
        )
        for name, one in result["total"].items()
    ]
    return table(
        ("source", "tokenizer", "ids", "bytes/token", "ids used", "round-trip failures", "documents"), rows, (0, 1, 6)
    )


def _tokens(place: dict[str, Any]) -> str:
    coloured = (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR"))) and not os.environ.get("NO_COLOR")
    focus = next((at for at in range(place["focus"], len(place["tokens"])) if place["tokens"][at]), place["focus"])
    trained = [True, *place["trained"], True]
    shown = [(at, printable(text)) for at, text in enumerate(place["tokens"]) if text]
    if not coloured:
        shown = [
            (
                at,
                ("⟦" if trained[at] > trained[at + 1] else "")
                + text
                + ("⟧" if trained[at + 1] < trained[at + 2] else ""),
            )
            for at, text in shown
        ]
    marked = [
        f"{FOCUS if at == focus else SHADES[number % len(SHADES)] if trained[at + 1] else DIM}{text}{RESET}"
        if coloured
        else f"»{text}«"
        if at == focus
        else text
        for number, (at, text) in enumerate(shown)
    ]
    breaks = ["\n" if "\n" in place["tokens"][at] else "" if coloured else "│" for at, _ in shown]
    return "".join(text + end for text, end in zip(marked, breaks, strict=True)).rstrip("\n│")


def _in_document(place: dict[str, Any]) -> str:
    offset, document = place["offset_in_document"], place["document"]
    if place["is_padding"]:
        return "none: this is the padding after"
    return f"token {offset:,}" + (
        f", in a piece of {document['length']:,}" if "start" in document else f" of its {document['length']:,}"
    )


def places(result: dict[str, Any]) -> str:
    blocks = []
    for place in result["places"]:
        document = place["document"]
        facts = {
            "position": f"{place['position']:,} of the split {place['split']}",
            **({"phase": place["phase"]} if place["phase"] else {}),
            "shard": f"{place['shard_file']}, offset {place['offset']:,}",
            "document": _in_document(place),
            **({} if all(place["trained"]) else {"loss": "what is dim, or in ⟦ ⟧, is not trained on"}),
            **({"gap": "a document was taken down here"} if document.get("taken_down") else {}),
            **{key: value for key, value in document.items() if key not in UNSHOWN and value is not None},
        }
        blocks.append(
            "\n".join([*(printable(f"{key:<8} {value}") for key, value in facts.items()), "", _tokens(place)])
        )
    for one in result.get("removed", ()):
        twin = f", in favour of {_origin(one, 'matched_')}" if one.get("matched_source") else ""
        blocks.append(printable(f"{one['id']} was removed: {one['reason']}") + twin)
    blocks += [
        printable(f"{name} is not there: it may have been skipped or not needed") for name in result.get("unknown", ())
    ]
    return "\n\n".join(blocks)


def totals(result: dict[str, Any]) -> str:
    every, whole = result["totals"], max(1, sum(one["tokens"] for one in result["totals"]))
    rows = [
        (
            "(none)" if one["value"] is None else str(one["value"]),
            one["documents"],
            one["tokens"],
            f"{one['tokens'] / whole:.1%}",
        )
        for one in every[:SHOWN_VALUES]
    ]
    more = f"\n--json gives {len(every) - SHOWN_VALUES:,} more." if len(every) > SHOWN_VALUES else ""
    return table((escape(printable(result["by"])), "documents", "tokens", "share"), rows) + more


def step(result: dict[str, Any]) -> str:
    rows = [(one["window"], one["position"], one["tokens"], _origin(one)) for one in result["documents"]]
    return f"Step {result['step']:,}\n" + table(("window", "its position", "tokens", "document"), rows, left=(3,))


def matches(result: dict[str, Any]) -> str:
    lines = [f"{result['count']:,} match(es) in {result['documents']:,} document(s)."]
    for kind in ("source", "phase") if result["count"] else ():
        lines += ["", table((kind, "matches"), result[f"{kind}s"].items())]
    for one in result["matches"]:
        passage = printable(f"{one['before']}»{one['match']}«{one['after']}")
        lines += ["", f"Position {one['position']:,} of {one['split']}; {_origin(one)}", f"  {passage}"]
    return "\n".join(lines)


def items(result: dict[str, Any]) -> str:
    rows = [(f"{one['item_file']}, row {one['item_row']}", one["documents"], _origin(one)) for one in result["matches"]]
    found = f"{result['count']:,} of the {result['items']:,} items are in {result['documents']:,} document(s)"
    lines = [table(("item", "documents", "the first"), rows, left=(0, 2)), ""] if rows else []
    return "\n".join([*lines, f"{found}; {result['too_short']:,} are too short or too common to be found."])


def takedown(result: dict[str, Any]) -> str:
    lines = [printable(f"{name} matches no document in the shards.") for name in result["unmatched"]]
    lines += [f"{count:,} id(s) had been removed before."] if (count := len(result["removed_before"])) else []
    done = f"{result['documents']:,} document(s) of {result['tokens']:,} tokens"
    return "\n".join([*lines, f"Removed {done}, from {result['shards']:,} shard(s). Later runs keep every id out."])
