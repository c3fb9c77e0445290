"""SQL expressions over one row, which DuckDB evaluates with no reach outside the batch."""

import functools
import json
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardmill.curation.shapes import Shape, arrow_type, fitted, merged, shape_of
from shardmill.errors import ShardmillError, first_line
from shardmill.sources.ledger import RowFault
from shardmill.sources.nested import holds_json
from shardmill.sources.values import Column, IfPresent, as_python
from shardmill.sources.view import ONLY_FOR_WORK, Documents
from shardmill.texts import integers, take

Node = dict[str, Any]
PLACE = "shardmill place"
QUERY = f'SELECT "{PLACE}" FROM batch WHERE (\n{{}}\n)'
VALUES = f'SELECT "{PLACE}", CAST(1 AS {{}}) AS value FROM batch'
SETTINGS: dict[str, Any] = {
    "threads": 1,
    "enable_external_access": False,
    "python_enable_replacements": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
}
# DuckDB marks what is random as volatile. It does not tell these from arithmetic on dates.
UNSTEADY = re.compile(
    r"(get_)?current_\w+|local(time|timestamp)|now|today|age|transaction_timestamp|txid_current|version"
)
CLOCK_WORD = re.compile(r"current_(date|time|timestamp)|local(time|timestamp)", re.IGNORECASE)
ARITHMETIC = {"+", "-", "*", "/", "//", "%", "**", "^", "abs", "round", "floor", "ceil", "ln", "log", "sqrt", "pow"}
FIX = "Correct it; TRY_CAST gives null for a value that does not fit."
_own = threading.local()


def _connection() -> Any:
    if not hasattr(_own, "connection"):
        import duckdb

        _own.connection = duckdb.connect(config=SETTINGS)
        _own.connection.execute("SET TimeZone = 'UTC'; SET lock_configuration = true")
    return _own.connection


def _ask(function: str, text: str) -> str:
    return _connection().execute(f"SELECT {function}(?::VARCHAR)", [text]).fetchall()[0][0]


@functools.cache
def _unsteady_functions() -> set[str]:
    listed = (
        _connection().execute("SELECT function_name, stability, macro_definition FROM duckdb_functions()").fetchall()
    )
    names = {name for name, stability, _ in listed if stability == "VOLATILE" or UNSTEADY.fullmatch(name)} - {"error"}
    macros = [(name, set(re.findall(r"\w+", macro.lower()))) for name, _, macro in listed if macro]
    for _ in range(3):  # macros that use them, and macros that use those
        names |= {name for name, words in macros if words & names or any(map(CLOCK_WORD.fullmatch, words))}
    return names


def _operands(node: Any) -> Iterator[Node]:
    for value in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        if isinstance(value, dict) and "class" in value:
            yield value
        else:
            yield from _operands(value)


def _nodes(node: Node, bound: frozenset[str] = frozenset()) -> Iterator[Node]:
    """All but those that name a lambda's parameters."""
    if node["class"] == "LAMBDA" and node.get("syntax_type") == "LAMBDA_KEYWORD":
        bound |= {one["column_names"][0] for one in _nodes(node["lhs"]) if "column_names" in one}
    if node.get("column_names", [None])[0] not in bound:
        yield node
    for operand in _operands(node):
        yield from _nodes(operand, bound)


def _is_number(node: Node) -> bool:
    return node.get("literal", {}).get("kind") in ("INTEGER", "NUMERIC") or node.get("function_name") in ARITHMETIC


def _names(nodes: Iterator[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node["column_names"][0] for node in nodes if "column_names" in node))


def _used_as_numbers(node: Node) -> tuple[str, ...]:
    is_comparison = node["type"].startswith("COMPARE_") and any(map(_is_number, _operands(node)))
    return _names(_operands(node)) if is_comparison or node.get("function_name") in ARITHMETIC else ()


def _is_string(node: Node) -> bool:
    return node.get("literal", {}).get("kind") == "STRING"


def _used_as_texts(node: Node) -> tuple[str, ...]:
    is_equality = node["type"] in ("COMPARE_EQUAL", "COMPARE_NOTEQUAL", "COMPARE_IN", "COMPARE_NOT_IN")
    is_pattern = "~~" in node.get("function_name", "")
    return _names(_operands(node)) if (is_equality or is_pattern) and any(map(_is_string, _operands(node))) else ()


def _find_shapes(node: Node, shape: Shape, found: dict[str, Shape]) -> None:
    """Notes the lists and keys that each column must have, for the node to have that shape."""
    operands, function = list(_operands(node)), node.get("function_name", "")
    if "column_names" in node:
        name, *keys = node["column_names"]  # only a lambda's parameter still has keys here
        for key in reversed(keys):
            shape = dict, ((key, shape),)
        found[name] = merged(found.get(name), shape)
    elif node["type"] in ("STRUCT_EXTRACT", "ARRAY_EXTRACT") or function == "struct_extract":
        whole, key = operands[0], operands[-1]
        _find_shapes(whole, (dict, ((key["literal"]["text"], shape),)) if _is_string(key) else (list, shape), found)
        _find_shapes(key, None, found)
    elif len(operands) == 2 and operands[1]["class"] == "LAMBDA":
        (parameter, *_), inside = _names(_all_nodes(operands[1]["lhs"])), dict[str, Shape]()
        _find_shapes(operands[1]["expr"], None, inside)
        items = list, inside.pop(parameter, None)
        found |= {name: merged(found.get(name), one) for name, one in inside.items()}
        _find_shapes(operands[0], merged(items, shape if "filter" in function else None), found)
    else:
        for operand in operands:
            _find_shapes(operand, None, found)


def _all_nodes(node: Node) -> Iterator[Node]:
    yield node
    for operand in _operands(node):
        yield from _all_nodes(operand)


def _without_nan(node: Node) -> None:
    """DuckDB takes NaN for the greatest number. So where one may arise, it is made null."""
    kind = node.get("type_expr", {}).get("type_name", "").lower()
    if node.get("function_name") == "/" or kind in ("double", "float", "real"):
        tree = json.loads(_ask("json_serialize_sql", QUERY.format("nullif(1, 'nan'::FLOAT)")))
        wrapper = tree["statements"][0]["node"]["where_clause"]
        first = next(_operands(wrapper))
        first.clear()
        first.update(node)
        node.clear()
        node.update(wrapper)


def _problem(node: Node) -> str | None:
    if node["class"] in ("SUBQUERY", "WINDOW", "STAR", "PARAMETER", "POSITIONAL_REFERENCE"):
        return f"it has a {node['class'].lower()}, and may look only at the named columns of one row"
    name = node.get("function_name", "").lower() or ".".join(node.get("column_names", ()))
    if name in _unsteady_functions() if "function_name" in node else CLOCK_WORD.fullmatch(name):
        return f"{name} is random, or depends on when or where it runs, so the result could not be made again"
    return None


def _numbered(column: int) -> str:
    return f"shardmill_{column}"


def _number(value: Any, name: str, row: int, setting: str) -> Any:
    if not isinstance(value, str):
        return value
    if not (text := value.strip()):
        return None
    try:
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    except ValueError:
        raise RowFault(f"`{setting}` fails: {name} is {value[:60]!r}, which is no number. {FIX}", row) from None


def _is_text(array: Any) -> bool:
    return array.type in (pa.string(), pa.large_string(), pa.string_view())


@dataclass(frozen=True, slots=True)
class Expression:
    setting: str  # the config's key that gives it
    key: str
    query: str  # in which the columns are numbered, since SQL would not tell `id` from `ID`
    names: tuple[str, ...]  # of all columns in it
    text_column: str | None
    numbers: tuple[str, ...]  # columns that it compares with numbers. If they hold text, as CSV's do, that is parsed
    texts: tuple[str, ...]  # and those that it compares with texts, in which a number is spelt
    truths: tuple[str, ...]  # and those that are a condition by themselves
    shapes: tuple[Shape, ...]  # that it expects of each
    ordered: tuple[tuple[str, ...], ...]  # pairs of columns that it compares by size

    @classmethod
    def parse(cls, setting: str, sql: str, source: str, text_column: str | None, kind: str | None = None) -> Self:
        """`kind` is the SQL type of its value. Without one, it is a condition."""
        what = f"The `{setting}` of source {source}"
        try:
            tree, frame = (json.loads(_ask("json_serialize_sql", QUERY.format(one))) for one in (sql, "true"))
            if tree["error"]:
                raise ShardmillError(f"{what} is not valid SQL: {tree['error_message'].partition(chr(10))[0]}.")
            select = frame["statements"][0]["node"]
            select["where_clause"] = tree["statements"][0]["node"].get("where_clause")
            if len(tree["statements"]) > 1 or tree["statements"][0]["node"] != select:
                shape = "expression" if kind else "condition, like `score >= 3`"
                raise ShardmillError(f"{what} must be one {shape}. Check its brackets.")
            nodes = list(_nodes(select["where_clause"]))
        except RecursionError:
            raise ShardmillError(f"{what} is nested too deeply. Simplify it.") from None
        for node in nodes:
            if problem := _problem(node):
                raise ShardmillError(f"{what} is refused: {problem}.")
            if "column_names" in node:
                node["column_names"] = [".".join(node["column_names"])]
        key = f"{setting} {_ask('json_deserialize_sql', json.dumps(frame))}{ONLY_FOR_WORK}2"
        names, every = _names(iter(nodes)), list(_all_nodes(select["where_clause"]))
        logic = [one for node in nodes if re.match("CONJUNCTION|OPERATOR_NOT", node["type"]) for one in _operands(node)]
        pairs = (_names(_operands(node)) for node in nodes if re.match("COMPARE_(LESS|GREATER|BETWEEN)", node["type"]))
        _find_shapes(select["where_clause"], None, shapes := dict[str, Shape]())
        whole = [select["where_clause"]]
        numbers = [name for node in nodes for name in _used_as_numbers(node)]
        uses = (
            (*numbers, *_names(iter(whole if kind == "DOUBLE" else []))),
            tuple(name for node in nodes for name in _used_as_texts(node)),
            _names(iter(logic if kind else whole + logic)),
            tuple(map(shapes.get, names)),
            tuple(pair for pair in pairs if len(pair) > 1),
        )
        for node in (node for node in nodes if "column_names" in node):
            node["column_names"] = [_numbered(names.index(node["column_names"][0]))]
        for node in every:
            _without_nan(node)
        if kind:
            frame = json.loads(_ask("json_serialize_sql", VALUES.format(kind)))
            frame["statements"][0]["node"]["select_list"][1]["child"] = select["where_clause"]
        return cls(setting, key, _ask("json_deserialize_sql", json.dumps(frame)), names, text_column, *uses)

    @property
    def columns(self) -> tuple[str, ...]:
        """A file that lacks one has nulls there."""
        return tuple(IfPresent(name) for name in self.names if name != self.text_column)

    def _column(self, batch: Documents, name: str) -> Column:
        """An Arrow array if its type is that of each of its values, and else a list."""
        import pyarrow.compute as pc

        column = batch.texts if name == self.text_column else batch.columns.get(name, pa.nulls(len(batch.rows)))
        if not isinstance(column, np.ndarray):
            column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
            if pa.types.is_floating(column.type):
                return pc.if_else(pc.is_nan(column), None, column)
            is_nested = (column.type.num_fields or holds_json(column.type)) and "map<" not in str(column.type)
            if not (is_nested or (_is_text(column) and name in (*self.numbers, *self.truths))):
                return column
        values = as_python(column)
        if name in self.numbers:
            return [_number(one, name, row, self.setting) for one, row in zip(values, batch.rows.tolist(), strict=True)]
        if name in self.texts:
            is_mixed = isinstance(column, np.ndarray) or holds_json(column.type)
            kinds = (int, list, dict) if is_mixed and self.shapes[self.names.index(name)] is None else (int,)
            return [json.dumps(one, default=str) if type(one) in kinds else one for one in values]
        return [None if one == "" else one for one in values] if name in self.truths else values

    def _tables(self, batch: Documents) -> Iterator[Any]:
        """One for the rows of each shape."""
        columns = [self._column(batch, name) for name in self.names]
        untyped = [at for at, column in enumerate(columns) if isinstance(column, list)]
        groups: dict[tuple[Any, ...], list[int]] = defaultdict(list) if untyped else {(): list(range(len(batch.rows)))}
        for place, shapes in enumerate(
            zip(*([shape_of(one, self.shapes[at]) for one in columns[at]] for at in untyped), strict=True)
        ):
            groups[shapes].append(place)
        for shapes, places in groups.items():
            arrays = {
                at: pa.array([fitted(columns[at][place], shape) for place in places], arrow_type(shape))
                for at, shape in zip(untyped, shapes, strict=True)
            }
            chosen = integers(np.array(places))
            own = {
                _numbered(at): arrays[at] if at in arrays else one.take(chosen) if untyped else one
                for at, one in enumerate(columns)
            }
            yield pa.table(own | {PLACE: chosen})

    def _check_order(self, table: Any, row: int) -> None:
        texts = {name for at, name in enumerate(self.names) if _is_text(table[at])}
        if pair := next((pair for pair in self.ordered if set(pair) <= texts - set(self.numbers)), None):
            raise RowFault(
                f"`{self.setting}` compares {pair[0]} with {pair[1]}, and both hold text, in which '9' is more than "
                f"'10'. Write {pair[0]}::DOUBLE, {pair[0]}::DATE or {pair[0]}::VARCHAR.",
                row,
            )

    def _run(self, table: Any, rows: Any) -> Any:
        import duckdb

        connection = _connection()
        try:
            return connection.register("batch", table).sql(self.query).to_arrow_table()
        except duckdb.Error as error:
            if half := len(table) // 2:  # down to the first row at fault
                return pa.concat_tables([self._run(table.slice(0, half), rows), self._run(table.slice(half), rows)])
            problem = re.sub(r"shardmill_(\d+)", lambda found: self.names[int(found[1])], first_line(error))
            raise RowFault(f"`{self.setting}` fails: {problem}. {FIX}", int(rows[table[PLACE][0].as_py()])) from None
        finally:
            connection.unregister("batch")

    def _result(self, batch: Documents) -> Any:
        found = []
        for table in self._tables(batch):
            self._check_order(table, int(batch.rows[table[PLACE][0].as_py()]))
            found.append(self._run(table, batch.rows))
        return pa.concat_tables(found)

    def places(self, batch: Documents) -> Any:
        """Of the documents that meet a condition."""
        return self._result(batch)[PLACE].to_numpy()

    def values(self, batch: Documents) -> Any:
        result = self._result(batch)
        return take(result["value"].combine_chunks(), np.argsort(result[PLACE].to_numpy()))
