"""Stored sessions for `par` to find, made and read through a host."""

import asyncio
import sqlite3
from contextlib import closing

from par_host import ALL_SCOPES, Host


def with_host(work, file="compose.toml"):
    async def main():
        async with Host.from_file(file) as host:
            return await work(host)

    return asyncio.run(main())


def store(id, *texts, file="compose.toml", status=None, **header):
    """Append a message from a person for each text, to a session that is made if need be."""

    async def work(host):
        async with host.sessions.exclusive(id, create=True, **header) as session:
            for text in texts:
                session.append("user/message", {"content": text}, "append", status=status)

    with_host(work, file)


def exports(file="compose.toml"):
    """All that the store holds, by id."""

    async def work(host):
        ids = [id async for id in host.sessions.ids(scope=ALL_SCOPES)]
        return {id: [line async for line in host.sessions.export(id, scope=ALL_SCOPES)] for id in ids}

    return with_host(work, file)


def damage(text):
    """Spoil the record that holds this text, in the default store."""
    with closing(sqlite3.connect(".par/sessions.db")) as database, database:
        changed = database.execute("UPDATE events SET record = '{oops' WHERE instr(record, ?)", (text,)).rowcount
    assert changed == 1
