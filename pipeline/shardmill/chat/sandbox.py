"""Compiles a chat template as transformers does, with marks in its output around the assistant's turns.

A template with `generation` tags says where those are. In any other, a turn is what one round of a loop over the
messages writes. That is read off the one rendering, so it holds for templates that rewrite earlier turns.
"""

import datetime
import itertools
import json
import operator
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

OPEN, CLOSE = "\udbf0", "\udbf1"  # no valid text has a lone surrogate
CAPTURING = (nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.CallBlock)
DICT_ATTRIBUTES = frozenset(dir(dict))
LOOP_NUMBERS = frozenset(("first", "last", "index", "index0", "length"))
STEPS = "shardmill_steps"  # the variable that holds a rendering's remaining rounds of loops and calls of macros
LEAST_STEPS, STEPS_PER_PAIR = 250_000, 20  # the second is for each pair of messages
MAX_CHARACTERS = 1 << 29
MAX_REPEATED, MAX_POWER_BITS = 1 << 20, 1 << 12


def _mark(name: str, value: nodes.Expr | None = None) -> nodes.Output:
    return nodes.Output([nodes.Filter(value or nodes.Name("messages", "load"), name, [], [], None, None)])


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([_mark("shardmill_open"), *body, _mark("shardmill_close")]).set_lineno(line)


def _outer_loops(node: nodes.Node) -> Iterator[tuple[list[nodes.Node], nodes.For]]:
    """Those that write straight to the output, each with the list that holds it."""
    for _, children in node.iter_fields():
        for child in list(children) if isinstance(children, list) else ():
            if isinstance(child, nodes.For):
                yield children, child
            elif isinstance(child, nodes.Stmt) and not isinstance(child, CAPTURING):
                yield from _outer_loops(child)


def _turn(item: Any) -> str:
    return CLOSE + OPEN if type(item) is dict and item.get("role") == "assistant" else CLOSE


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _dict(*items: Any, **named: Any) -> dict[Any, Any]:
    """In place of the class, whose methods could change any dict."""
    return dict(*items, **named)


_dict.fromkeys = dict.fromkeys  # type: ignore[attr-defined]


class _Namespace(jinja2.utils.Namespace):
    def __init__(*arguments: Any, **named: Any) -> None:
        jinja2.utils.Namespace.__init__(arguments[0])
        for name, value in dict(*arguments[1:], **named).items():
            arguments[0][name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):  # Python itself looks such names up
            raise jinja2.exceptions.SecurityError(f"a namespace cannot hold {name!r}")
        if isinstance(value, Sized) and len(value) > MAX_CHARACTERS:
            _refuse(f"it makes a value of over {MAX_CHARACTERS:,} characters or items")
        super().__setitem__(name, value)


def _size(value: Any) -> int:
    return len(value) if isinstance(value, Sized) else value.bit_length() if isinstance(value, int) else 1


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        self._verdicts: dict[tuple[type, str], bool] = {}

    def call_binop(self, context: Context, symbol: str, left: Any, right: Any) -> Any:
        if symbol == "**":
            is_huge = _size(left) * right > MAX_POWER_BITS
        elif isinstance(left, Sized) or isinstance(right, Sized):
            is_huge = (
                operator.mul(*(len(one) if isinstance(one, Sized) else one for one in (left, right))) > MAX_REPEATED
            )
        else:
            is_huge = _size(left) + _size(right) > MAX_POWER_BITS
        if is_huge:
            _refuse(f"it makes a huge value with {symbol}")
        return super().call_binop(context, symbol, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Gives what Jinja would for `message.role` and `loop.first`, without its exception and its checks."""
        if type(obj) is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in LOOP_NUMBERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's verdict depends only on the type and the name, and takes longer than the rest of a turn."""
        if (verdict := self._verdicts.get((type(obj), attr))) is None:
            verdict = self._verdicts[type(obj), attr] = super().is_safe_attribute(obj, attr, value)
        return verdict


class Compiled(NamedTuple):
    template: jinja2.Template
    has_tags: bool

    def render(self, names: dict[str, Any]) -> str:
        """`names` are all of the template's variables, its globals too."""
        most = LEAST_STEPS + STEPS_PER_PAIR * len(names["messages"]) ** 2
        names[STEPS] = itertools.chain(range(1, most), map(_refuse, [f"its loops do not end within {most:,} rounds"]))
        pieces = self.template.root_render_func(Context(self.template.environment, names, None, self.template.blocks))
        texts, size = [], 0
        while some := list(itertools.islice(pieces, 1024)):
            if (size := size + sum(map(len, some))) > MAX_CHARACTERS:
                _refuse(f"it writes over {MAX_CHARACTERS:,} characters")
            texts.append("".join(some))
        return "".join(texts)


def compile_template(source: str, date: datetime.date) -> Compiled:
    environment = _Sandbox()
    environment.filters |= {"tojson": _to_json, "shardmill_turn": _turn, "shardmill_step": next}
    environment.filters |= {"shardmill_open": lambda _: OPEN, "shardmill_close": lambda _: CLOSE}
    now = datetime.datetime.combine(date, datetime.time())
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: now.strftime(form),
        "dict": _dict,
        "namespace": _Namespace,
    }
    del environment.globals["lipsum"], environment.filters["random"]
    tree = environment.parse(source)
    has_tags = any(node.name == "shardmill_open" for node in tree.find_all(nodes.Filter))
    for siblings, loop in () if has_tags else list(_outer_loops(tree)):
        if isinstance(loop.target, nodes.Name):
            loop.body.insert(0, _mark("shardmill_turn", nodes.Name(loop.target.name, "load")))
            siblings.insert(next(at for at, one in enumerate(siblings) if one is loop) + 1, _mark("shardmill_close"))
    for node in list(tree.find_all((nodes.For, nodes.Macro))):
        step = nodes.Filter(nodes.Name(STEPS, "load"), "shardmill_step", [], [], None, None)
        if isinstance(node, nodes.For) and node.test:  # a round that the test passes over counts too
            node.test = nodes.And(step, node.test)
        node.body.insert(0, nodes.ExprStmt(step))  # type: ignore[attr-defined]
    tree.set_environment(environment).set_lineno(1)
    return Compiled(environment.from_string(tree), has_tags)
