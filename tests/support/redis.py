"""A real redis-server on 127.0.0.1, for tests marked `real`. The example store's own tests define how it runs."""

import runpy

from support.packaging import ROOT


def redis_program():
    found = runpy.run_path(str(ROOT / "scripts" / "environment.py"))["find_program"]("redis-server")
    if found is None:
        raise RuntimeError("Redis is not installed. `scripts/test --all` installs it.")
    return found


def redis_server(folder):
    """`with redis_server(folder) as server:` starts one at `server.url`, which syncs every write."""
    module = runpy.run_path(str(ROOT / "examples" / "redis_store" / "tests" / "redis_server.py"))
    return module["RedisServer"](folder, redis_program())
