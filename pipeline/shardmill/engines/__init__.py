"""Engines run a stage's function over its tasks. Stages know nothing of how, and only `ray_*` import Ray."""

from shardmill.engines.base import Engine, Load
from shardmill.engines.inline import InlineEngine

__all__ = ["Engine", "InlineEngine", "Load", "make_engine"]


def make_engine(name: str, workers: int | None = None) -> Engine:
    if name == "inline":
        return InlineEngine(workers)
    if name == "processes":
        from shardmill.engines.processes import ProcessEngine

        return ProcessEngine(workers)
    from shardmill.engines.ray_engine import RayEngine

    return RayEngine(workers)
