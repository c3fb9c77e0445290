"""Files that go past the page cache hold what was written, however the disk behaves."""

import errno
import fcntl
import os
import random

import pytest

from shardmill import ShardmillError
from shardmill.storage import direct, locate


@pytest.mark.parametrize("disk", ["as it is", "slow", "refusing", "full"])
def test_what_is_written_is_read(tmp_path, monkeypatch, disk):
    write, draw, file = os.write, random.Random(0), locate(tmp_path / "file")

    def faulty(descriptor, data):
        if disk == "full" and os.fstat(descriptor).st_size > 3e6:
            raise OSError(errno.ENOSPC, "full")
        if disk == "refusing" and fcntl.fcntl(descriptor, fcntl.F_GETFL) & direct.DIRECT:
            raise OSError(errno.EINVAL, "alignment")
        return write(descriptor, data[:70_001] if disk == "refusing" else data)

    def store():
        with file.create(uncached=True) as sink:
            for chunk in chunks:
                sink.write(chunk)

    monkeypatch.setattr(os, "write", faulty)
    monkeypatch.setattr(direct, "FREE_WAIT", -0.005 if disk == "slow" else 1)
    monkeypatch.setattr(direct, "_disks", {})
    chunks = [draw.randbytes(size) for size in (0, 5, direct.BUFFER_BYTES - 5, 9_000_001, 8, 20_000_000)]
    if disk == "full":
        with pytest.raises(ShardmillError, match="disk is full"):
            store()
        assert not os.listdir(tmp_path)
        return
    store()
    data = b"".join(chunks)
    with file.lending() as borrow:
        for start in (*(draw.randrange(len(data)) for _ in range(30)), len(data) - 3, len(data) + 9000):
            stop = start + draw.choice([1_000_003, 1, 4096])
            assert borrow(start, stop) == data[start:stop]
    assert file.read() == data
