"""What the `postgres` memory does beyond the contract."""

import pytest

from par_host import Host, Memory, ParError
from par_host.testing.memory.rig import Embedder, found
from support.postgres import postgres_dsn, shared_postgres

pytestmark = pytest.mark.real


def host_on(dsn, **keys):
    store = {"use": "postgres", "dsn": dsn}
    tree = {"services": {"memory": {**store, **keys}, "session_storage": store}}
    return Host.from_dict(tree, instances={"providers.topics": Embedder()})


async def test_only_vector_search_needs_the_extension_and_any_schema_may_hold_it():
    dsn = postgres_dsn()
    async with host_on(dsn) as host:
        await host.memory.upsert("a", "cat")
        assert await found(host.memory, "cats") == ["a"]
    async with host_on(dsn, embedding_model="topics/plain") as host:
        await host.memory.reembed()
        with pytest.raises(ParError, match="CREATE EXTENSION vector") as caught:
            await host.memory.search("kitten")
        assert caught.value.code == "missing_extension"
        shared_postgres().sql('CREATE SCHEMA "Add ons"; CREATE EXTENSION vector SCHEMA "Add ons"', dsn)
        assert await found(host.memory, "kitten") == ["a"]


async def test_terms_of_another_version_are_made_again():
    dsn = postgres_dsn()
    async with host_on(dsn) as host:
        await host.memory.upsert_many(Memory(f"m{n}", "trains") for n in range(600))
    shared_postgres().sql("UPDATE par.memories SET terms = 'outdated', terms_version = '0'", dsn)
    async with host_on(dsn) as host:
        assert len(await found(host.memory, "train", limit=700)) == 600
        assert await found(host.memory, "outdated") == []


async def test_more_words_than_a_tsvector_holds_are_refused():
    async with host_on(postgres_dsn()) as host:
        await host.memory.upsert("fits", " ".join(f"w{n}" for n in range(90_000)))
        with pytest.raises(ParError, match="Split it") as caught:
            await host.memory.upsert("fits", " ".join(f"w{n}" for n in range(110_000)))
        assert caught.value.code == "memory_too_large"
        assert await found(host.memory, "w89999") == ["fits"]


async def test_a_schema_is_a_store_and_sessions_can_share_it():
    dsn = postgres_dsn()
    async with host_on(dsn) as host, host_on(dsn, schema="other") as other:
        await host.memory.upsert("a", "cat")
        assert [id async for id in host.sessions.ids()] == []
        assert await other.memory.get("a") is None
    assert shared_postgres().sql("SELECT count(*) FROM par.par_formats", dsn) == "2"
