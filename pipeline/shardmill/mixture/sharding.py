"""How many shards a number of tokens makes."""

from shardmill.errors import ShardmillError

DEFAULT_SHARD_TOKENS = 100_000_000
MAX_SHARDS = 1_000_000


def auto_shard_tokens(tokens: int, least: int = 1) -> int:
    """100M, or the largest power of ten that gives at least ten shards."""
    size = DEFAULT_SHARD_TOKENS
    while size > 1 and tokens <= 9 * size:
        size //= 10
    return max(size, least)


def check_shard_count(tokens: int, shard_tokens: int, earlier_shards: int = 0) -> None:
    if tokens > (MAX_SHARDS - earlier_shards) * shard_tokens:
        raise ShardmillError(
            f"{tokens:,} tokens in shards of {shard_tokens:,} make over {MAX_SHARDS:,} shards. Raise "
            "output.shard_tokens."
        )


def whole_rows(tokens: int, row: int | None) -> int:
    """Rounded down, but not to no row."""
    return max(row, tokens // row * row) if tokens and row else tokens
