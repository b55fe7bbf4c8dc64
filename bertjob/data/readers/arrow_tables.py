"""Reads the rows of Parquet and Arrow files."""

from collections.abc import Iterable, Iterator
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from bertjob.data.readers.columns import SAMPLE_ROW_COUNT, Row, require_column
from bertjob.data.readers.decompression import check_expansion
from bertjob.data.readers.input_files import InputFile


def read_parquet_rows(file: InputFile) -> Iterator[Row]:
    """Yield the rows of the Parquet `file`."""
    with file.open_bytes() as stream:
        table = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        check_expansion(file.size, table.metadata.num_rows)
        text_name, sample_names, names = _select_columns(table.schema_arrow, file)
        sample_row_count = 0
        if sample_names != names:
            for batch in islice(table.iter_batches(SAMPLE_ROW_COUNT, columns=sample_names), 1):
                sample_row_count = len(batch)
                yield from _convert_batches([batch], text_name, sample_names, names)
        rows = _convert_batches(table.iter_batches(SAMPLE_ROW_COUNT, columns=names), text_name, names, names)
        yield from islice(rows, sample_row_count, None)


def read_arrow_rows(file: InputFile) -> Iterator[Row]:
    """Yield the rows of `file`, which may be in Arrow's IPC file format or its streaming format."""
    is_file_format = file.read_prefix(6) == b"ARROW1"
    with file.open_bytes() as stream:
        reader = pa.ipc.open_file(stream) if is_file_format else pa.ipc.open_stream(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file_format else reader
        slices = (
            batch.slice(start, SAMPLE_ROW_COUNT)
            for batch in batches
            for start in range(0, len(batch), SAMPLE_ROW_COUNT)
        )
        stored_byte_count = file.size
        for row in _convert_batches(slices, *_select_columns(reader.schema, file)):
            check_expansion(stored_byte_count, row.number)
            yield row


def _select_columns(schema: pa.Schema, file: InputFile) -> tuple[str, list[str], list[str]]:
    """Return the name of the text column, the columns to read for `check_text_column`, and those to read after that."""
    text_name = schema.names[require_column(schema.names, file)]
    if file.is_labeled:
        return text_name, schema.names, schema.names
    if file.source.column is not None:
        return text_name, [text_name], [text_name]
    sample_names = [field.name for field in schema if field.name == text_name or _is_text_type(field.type)]
    return text_name, [name for name in sample_names if schema.names.count(name) == 1], [text_name]


def _is_text_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a string type, or a list or dictionary of one."""
    return getattr(data_type, "value_type", data_type) in (pa.string(), pa.large_string(), pa.string_view())


def _convert_batches(
    batches: Iterable[pa.RecordBatch], text_name: str, sample_names: list[str], names: list[str]
) -> Iterator[Row]:
    """Yield the rows of `batches`: the first `SAMPLE_ROW_COUNT` with the columns `sample_names`, the rest `names`."""
    row_number = 0
    for batch in batches:
        for cells in batch.select(sample_names if row_number < SAMPLE_ROW_COUNT else names).to_pylist():
            row_number += 1
            yield Row(row_number, text_name, cells)
