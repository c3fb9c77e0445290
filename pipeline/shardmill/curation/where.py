"""A source's `where`: an SQL condition on each row, which DuckDB evaluates with no reach outside the batch."""

import functools
import json
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from shardmill.errors import ShardmillError, first_line
from shardmill.sources.ledger import Ledger, RowFault
from shardmill.sources.values import as_arrow
from shardmill.sources.view import Documents
from shardmill.texts import integers

Node = dict[str, Any]
PLACE = "shardmill place"
QUERY = f'SELECT "{PLACE}" FROM batch WHERE (\n{{}}\n)'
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
_own = threading.local()


def _connection() -> Any:
    if not hasattr(_own, "connection"):
        import duckdb

        _own.connection = duckdb.connect(config=SETTINGS)
        _own.connection.execute("SET TimeZone = 'UTC'; SET lock_configuration = true")
    return _own.connection


def _ask(function: str, text: str) -> str:
    return _connection().execute(f"SELECT {function}(?::VARCHAR)", [text]).fetchone()[0]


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


def _problem(node: Node) -> str | None:
    if node["class"] in ("SUBQUERY", "WINDOW", "STAR", "PARAMETER", "POSITIONAL_REFERENCE"):
        return f"it has a {node['class'].lower()}, and may look only at the named columns of one row"
    name = node.get("function_name", "").lower() or ".".join(node.get("column_names", ()))
    if name in _unsteady_functions() if "function_name" in node else CLOCK_WORD.fullmatch(name):
        return f"{name} is random, or depends on when or where it runs, so the result could not be made again"
    return None


def _is_text(array: Any) -> bool:
    return array.type in (pa.string(), pa.large_string(), pa.string_view())


@dataclass(frozen=True, slots=True)
class Where:
    query: str
    names: tuple[str, ...]  # of all columns in it
    text_column: str | None
    numbers: tuple[str, ...]  # columns that it compares with numbers. If they hold text, as CSV's do, that is parsed
    ordered: tuple[tuple[str, ...], ...]  # pairs of columns that it compares by size
    rewrites: ClassVar[bool] = False

    @classmethod
    def parse(cls, condition: str, source: str, text_column: str | None) -> Self:
        what = f"The `where` of source {source}"
        try:
            tree, frame = (json.loads(_ask("json_serialize_sql", QUERY.format(one))) for one in (condition, "true"))
            if tree["error"]:
                raise ShardmillError(f"{what} is not valid SQL: {tree['error_message'].partition(chr(10))[0]}.")
            select = frame["statements"][0]["node"]
            select["where_clause"] = tree["statements"][0]["node"].get("where_clause")
            if len(tree["statements"]) > 1 or tree["statements"][0]["node"] != select:
                raise ShardmillError(f"{what} must be one condition, like `score >= 3`. Check its brackets.")
            nodes = list(_nodes(select["where_clause"]))
        except RecursionError:
            raise ShardmillError(f"{what} is nested too deeply. Simplify it.") from None
        for node in nodes:
            if problem := _problem(node):
                raise ShardmillError(f"{what} is refused: {problem}.")
            if "column_names" in node:
                node["column_names"] = [".".join(node["column_names"])]
        numbers = tuple(dict.fromkeys(name for node in nodes for name in _used_as_numbers(node)))
        pairs = (_names(_operands(node)) for node in nodes if re.match("COMPARE_(LESS|GREATER|BETWEEN)", node["type"]))
        query = _ask("json_deserialize_sql", json.dumps(frame))
        return cls(query, _names(iter(nodes)), text_column, numbers, tuple(pair for pair in pairs if len(pair) > 1))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name != self.text_column)

    @property
    def key(self) -> str:
        return f"where {self.query}"

    def _table(self, batch: Documents) -> Any:
        columns = {name: as_arrow(batch.columns[name]) for name in self.columns}
        columns |= {name: batch.texts for name in self.names if name not in columns}
        return pa.table(columns | {PLACE: integers(np.arange(len(batch.rows)))})

    def _query_for(self, table: Any, first_row: int) -> str:
        texts = {name for name in self.names if _is_text(table[name])}
        if pair := next((pair for pair in self.ordered if set(pair) <= texts - set(self.numbers)), None):
            raise RowFault(
                f"`where` compares {pair[0]} with {pair[1]}, and both hold text, in which '9' is more than '10'. Write "
                f"{pair[0]}::DOUBLE, {pair[0]}::DATE or {pair[0]}::VARCHAR.",
                first_row,
            )
        quoted = ['"' + name.replace('"', '""') + '"' for name in self.numbers if name in texts]
        casts = ", ".join(f"nullif(trim({name}), '')::DOUBLE AS {name}" for name in quoted)
        return f"WITH batch AS (SELECT * {f'REPLACE ({casts})' * bool(casts)} FROM given) {self.query}"

    def _kept(self, table: Any, query: str, rows: Any) -> Any:
        import duckdb

        connection = _connection()
        try:
            return connection.register("given", table).execute(query).fetchnumpy()[PLACE]
        except duckdb.Error as error:
            if len(table) > 1:  # halves it down to the first row at fault
                self._kept(table.slice(0, len(table) // 2), query, rows)
                self._kept(table.slice(len(table) // 2), query, rows)
            problem = (
                f"`where` fails: {first_line(error)}. Correct it; TRY_CAST gives null for a value that does not fit."
            )
            raise RowFault(problem, int(rows[table[PLACE][0].as_py()])) from None
        finally:
            connection.unregister("given")

    def __call__(self, batch: Documents, ledger: Ledger) -> Documents:
        table, gone = self._table(batch), np.ones(len(batch.rows), bool)
        gone[self._kept(table, self._query_for(table, int(batch.rows[0])), batch.rows)] = False
        return ledger.remove(batch, gone, "where")
