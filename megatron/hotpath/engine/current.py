"""The engine that `hotpath.install()` has started in this process, if any."""

from megatron.hotpath.engine.installer import Engine
from megatron.hotpath.engine.patch import Status

engine: Engine | None = None


def statuses() -> list[Status]:
    return engine.statuses() if engine else []
