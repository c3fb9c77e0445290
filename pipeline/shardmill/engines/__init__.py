"""Engines run a stage's function over its tasks. Stages know nothing of how, and only `ray_engine` imports Ray."""

from shardmill.engines.base import Engine, Load
from shardmill.engines.inline import InlineEngine

__all__ = ["Engine", "InlineEngine", "Load", "make_engine"]


def make_engine(name: str, workers: int | None = None) -> Engine:
    if name == "inline":
        return InlineEngine(workers)
    from shardmill.engines.ray_engine import RayEngine

    return RayEngine(workers)
