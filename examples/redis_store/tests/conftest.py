import uuid

import pytest
from redis_server import RedisServer


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def table(server, tmp_path, monkeypatch):
    """The [services.session_storage] table of an empty store."""
    monkeypatch.chdir(tmp_path)
    return {"use": "redis", "url": server.url, "prefix": uuid.uuid4().hex, "lease": 3}
