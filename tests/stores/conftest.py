import functools
import uuid

import pytest

from support.postgres import postgres_dsn

POSTGRES = pytest.param("postgres", marks=pytest.mark.real)
_database = functools.cache(postgres_dsn)


def _empty(use):
    name = f"s{uuid.uuid4().hex}"
    if use == "postgres":
        return {"use": use, "dsn": _database(), "schema": name}
    return {"use": use} if use == "memory" else {"use": use, "path": name}


@pytest.fixture(params=["memory", "sqlite", "jsonl", POSTGRES])
def new_store(request):
    """Each call gives the [services.session_storage] table of an empty store."""
    return functools.partial(_empty, request.param)


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.fixture(params=["sqlite", "jsonl", POSTGRES])
def durable(request):
    return _empty(request.param)
