import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import DamagedFile
from shardmill.storage import locate
from shardmill.storage.checked import BLOCK, STORED_BLOCK, create_checked, read_array, read_footer

CONTENT = np.random.default_rng(0).bytes(4 * BLOCK)
places = st.integers(0, len(CONTENT)) | st.sampled_from([BLOCK - 1, BLOCK, 2 * BLOCK, 2 * BLOCK - 16])


@given(st.lists(places, min_size=2, max_size=5).map(sorted), st.data())
def test_any_range_reads_back_and_any_damage_is_found(tmp_path, cuts, data):
    file = locate(tmp_path / "file")
    with create_checked(file) as writer:
        for start, stop in zip([0, *cuts], cuts, strict=False):
            writer.write(CONTENT[start:stop])
        writer.footer = {"a": 1}
    assert read_footer(file, check_all=True) == {"a": 1}
    assert read_array(file, cuts[0], cuts[1] - cuts[0], np.uint8).tobytes() == CONTENT[cuts[0] : cuts[1]]

    stored = bytearray(file.read())
    at = data.draw(st.integers(0, len(stored) - 1) | st.just((len(stored) - 1) // STORED_BLOCK * STORED_BLOCK))
    file.write(stored[:at] if data.draw(st.booleans()) else stored[:at] + bytes([stored[at] ^ 4]) + stored[at + 1 :])
    with pytest.raises(DamagedFile):
        read_footer(file, check_all=True)
