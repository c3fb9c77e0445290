"""Sources given from Python. Their rows are stored in the work folder, so that each stage can read them as files."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from shardmill.sources.formats.columns import binary_at, find_columns, ids_at, values_at
from shardmill.sources.units import UNIT_BYTES
from shardmill.sources.view import View
from shardmill.storage import Entry, Location
from shardmill.texts import sizes

ROWS_PER_STEP = 1000


def stored_view(view: View) -> View:
    """For the stored files. In them, the text and the id have names of their own, which no other column may have."""
    mark = "shardmill " if view.columns else ""
    column = view.reading.column if view.composer else f"{mark}text"
    return replace(view, reading=replace(view.reading, column=column, id_column=view.reading.id_column and f"{mark}id"))


@dataclass(frozen=True)
class _Store:
    name: str
    view: View
    folder: Location

    def columns(self, table: Any) -> Any:
        paths = find_columns(table.schema, self.view, f"The dataset of source {self.name}")
        names = stored_view(self.view).reading
        ids = {names.id_column: ids_at(table, paths.id)} if paths.id else {}
        others = {name: values_at(table, path) for name, path in paths.others.items()}
        return pa.table(others | ({} if self.view.composer else {names.column: binary_at(table, paths.text)}) | ids)

    def store(self, table: Any) -> dict[str, Any]:
        """Names the file by its content, so that a resumed job knows its input."""
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table.combine_chunks(), ROWS_PER_STEP)
        data = stream.getvalue()
        file = self.folder / f"{xxh3_128_hexdigest(data)}.arrow"
        if (entry := file.stat()) is None or entry.size != data.size:
            file.write(data)
        texts = table[stored_view(self.view).reading.column].chunks
        documents = 0 if self.view.composer else sum(np.count_nonzero(sizes(chunk.drop_null())) for chunk in texts)
        return {"name": file.name, "documents": int(documents)}

    def store_block(self, table: Any) -> Any:
        return pa.Table.from_pylist([self.store(self.columns(table))] if len(table) else [])


def _from_datasets(dataset: Any, store: _Store) -> Iterator[dict[str, Any]]:
    held, size = [], 0
    for table in dataset.with_format("arrow").iter(ROWS_PER_STEP):
        held.append(store.columns(table))
        size += held[-1].nbytes
        if size >= UNIT_BYTES:
            yield store.store(pa.concat_tables(held))
            held, size = [], 0
    if held:
        yield store.store(pa.concat_tables(held))


def _from_ray(dataset: Any, store: _Store) -> Iterator[dict[str, Any]]:
    store.columns(dataset.take_batch(1, batch_format="pyarrow"))  # a wrong column fails here, not inside a task
    stored = dataset.map_batches(store.store_block, batch_format="pyarrow", batch_size=None)
    stored.context.execution_options.preserve_order = True
    return iter(stored.iter_rows())


def store_dataset(dataset: Any, name: str, view: View, folder: Location, max_documents: int | None) -> list[Entry]:
    store = _Store(name, view, folder)
    files, documents = [], 0
    for stored in (_from_ray if hasattr(dataset, "map_batches") else _from_datasets)(dataset, store):
        files.append((folder / stored["name"]).stat())
        documents += stored["documents"]
        if max_documents and documents >= max_documents:
            break
    if None in files:
        raise folder.unshared("A node that runs the dataset")
    return list(filter(None, files))
