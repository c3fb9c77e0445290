"""Numbers as people write them: 10B, 100M, 1e8, 4GB, 1,000,000."""

import re
from decimal import Decimal
from typing import Any

SIZE = re.compile(r"(\d{1,3}(?:,\d{3})+|[\d_]{0,30}\.?\d{1,30}(?:e\+?\d\d?)?)\s*(b|[kmgtp]i?b?)?")
POWERS = {"k": 1, "m": 2, "b": 3, "g": 3, "t": 4, "p": 5}
LARGEST = 1 << 62


def parse_size(value: Any) -> int:
    """A lone B is a billion. KB, MB and GB are powers of 1000, and KiB, MiB and GiB of 1024."""
    found = None if isinstance(value, bool) else SIZE.fullmatch(str(value).strip().lower())
    if found:
        unit = found[2] or ""
        number = Decimal(re.sub("[,_]", "", found[1])) * (1024 if "i" in unit else 1000) ** POWERS.get(unit[:1], 0)
        if number == int(number) and number <= LARGEST:
            return int(number)
    raise ValueError(f"{value!r} is not a whole number from 0 up. Write it like 5000, 100M, 10B, 1e8 or 4GB")
