"""Arrow's arrays as NumPy's."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from shardmill.texts import as_numpy


@given(
    st.lists(st.lists(st.integers(0, 100), max_size=20), max_size=3),
    st.integers(0, 12),
    st.sampled_from([pa.bool_(), pa.int32(), pa.uint32(), pa.int64(), pa.uint64()]),
)
def test_as_numpy_gives_what_arrow_does(chunks, skipped, kind):
    values = pa.chunked_array(chunks, pa.int64()).cast(kind)[skipped:]
    for one in (values, *values.chunks):
        found, expected = as_numpy(one), one.to_numpy(zero_copy_only=False)
        assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())
