"""Buckets of joined documents, which the view reads from the work folder."""

from collections.abc import Iterator

from shardmill.sources.units import Rows, Unit


def cut(whole: Unit, target: int) -> list[Unit]:
    return [whole]


def read(unit: Unit) -> Iterator[Rows]:
    assert unit.view.joined is not None
    return unit.view.joined.rows(unit.start)
