"""The index's SQL. Every function blocks, and is given a connection that nobody else is using."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from sqlite3 import Connection
from typing import Any

from par_host import ALL_SCOPES, LOG_VERSION, ListConversations, StorageChanges
from par_host.toolkit.search_terms import FTS5_TOKENIZER, fts5_query, snippet_of, terms_of, terms_version
from par_providers.queries.reading import Found, Texts
from par_providers.queries.requests import Position, Selection
from par_providers.queries.summary import Key, Summary, labels_of

Deleted = tuple[str | None, str]
"""A scope, unless damage hid it, and an id."""
VERSION = 4
"""Raise it when the tables or a summary's meaning change."""
UNFINISHED = ""
"""The revision of a session that is only partly indexed."""
COMMON = 1500
"""From this many matching texts on, it is quicker to try the newest sessions than to sort every match."""
TRIES = 8
"""How many sessions to try for each one that is wanted."""

# A text's rowid is its session's key, then its seq in 32 bits. `residue` says that removed text may be in the file.
_SCHEMA = f"""
    CREATE TABLE state (version TEXT NOT NULL, cursor TEXT, residue INTEGER NOT NULL);
    CREATE TABLE sessions (
        key INTEGER PRIMARY KEY, stored_as TEXT NOT NULL UNIQUE, id TEXT, scope TEXT, kind TEXT, created_at INTEGER,
        status TEXT, agent TEXT, parent TEXT, damaged INTEGER, revision TEXT, summary TEXT);
    CREATE INDEX by_id ON sessions (id, scope);
    CREATE INDEX by_time ON sessions (created_at, id, scope);
    CREATE INDEX by_kind ON sessions (kind, created_at, id, scope);
    CREATE INDEX by_scope ON sessions (scope, created_at, id);
    CREATE INDEX by_status ON sessions (status, scope, created_at, id);
    CREATE INDEX by_parent ON sessions (parent) WHERE parent IS NOT NULL;
    CREATE INDEX damaged ON sessions (key) WHERE damaged;
    CREATE INDEX unfinished ON sessions (key) WHERE revision = '';
    CREATE TABLE lists (key INTEGER, label INTEGER, active_at INTEGER, PRIMARY KEY (key, label)) WITHOUT ROWID;
    CREATE INDEX by_activity ON lists (label, active_at);
    CREATE VIRTUAL TABLE texts USING fts5(terms, text UNINDEXED, columnsize = 0, tokenize = "{FTS5_TOKENIZER}");
"""
_PUT = """INSERT OR REPLACE INTO sessions VALUES ((SELECT key FROM sessions WHERE stored_as = :stored_as),
    :stored_as, :id, :scope, :kind, :created_at, :status, :agent, :parent, :damage IS NOT NULL, :revision, :summary)"""
_OWN_TEXTS = "texts.rowid BETWEEN sessions.key << 32 AND (sessions.key << 32) + 0xffffffff"
_FIRST_HIT = f"(SELECT rowid FROM texts WHERE texts MATCH :query AND {_OWN_TEXTS} ORDER BY rowid LIMIT 1)"
_HITS = "SELECT rowid >> 32 AS key, min(rowid) AS hit FROM texts WHERE texts MATCH :query"
_NEWEST = "ORDER BY created_at DESC, id DESC, scope DESC"
_LISTED = "lists INDEXED BY by_activity CROSS JOIN sessions USING (key)"
_ACTIVE = "ORDER BY active_at DESC, id DESC, scope DESC"
_IN_IDS = "IN (SELECT value FROM json_each(:ids))"


class Unusable(Exception):
    """The index is damaged, or of another version."""


@dataclass
class Batch:
    """One transaction, by the store's names: sessions to remove, then those to put, with revision and new texts."""

    removed: list[str] = field(default_factory=list)
    put: dict[str, tuple[Summary, str, Texts]] = field(default_factory=dict)
    cursor: str | None = None


def version() -> str:
    return f"{VERSION}/{LOG_VERSION}/{terms_version()}"


def prepare(db: Connection) -> str | None:
    """Make or check the tables, and give the store's cursor."""
    if not db.execute("SELECT 1 FROM sqlite_master").fetchall():
        db.executescript(f"BEGIN; {_SCHEMA} INSERT INTO state VALUES ('{version()}', NULL, 0); COMMIT;")
    [(found, cursor)] = db.execute("SELECT version, cursor FROM state")
    if found != version():
        raise Unusable(f"it has version {found}")
    return None if cursor is None else str(cursor)


def compare(db: Connection, changes: StorageChanges, damaged_too: bool) -> tuple[list[str], list[str]]:
    """The sessions that are gone, and those to read."""
    sql, ids = "SELECT stored_as, revision FROM sessions", list(changes.revisions)
    known = dict(db.execute(sql if changes.complete else f"{sql} WHERE stored_as {_IN_IDS}", {"ids": json.dumps(ids)}))
    gone = known.keys() - changes.revisions.keys()
    stale = {id: None for id, revision in changes.revisions.items() if known.get(id) != revision}
    for created_at in set(changes.deleted):
        stale.update(db.execute("SELECT stored_as, NULL FROM sessions WHERE created_at = ?", [created_at]).fetchall())
    for test in ("revision = ''", "damaged")[: 1 + (damaged_too or bool(changes.deleted))]:
        stale.update(db.execute(f"SELECT stored_as, NULL FROM sessions WHERE {test}").fetchall())
    return list(gone), [id for id in stale if id not in gone]


def indexed(db: Connection, names: Collection[str]) -> dict[str, tuple[Summary, str]]:
    """Each with its revision."""
    sql = f"SELECT stored_as, summary, revision FROM sessions WHERE stored_as {_IN_IDS}"
    rows = db.execute(sql, {"ids": json.dumps(list(names))})
    return {name: (_summary(summary), revision) for name, summary, revision in rows.fetchall()}


def summaries(db: Connection, keys: Collection[Key]) -> dict[Key, Summary]:
    rows = (row for key in keys for row in db.execute("SELECT summary FROM sessions WHERE scope = ? AND id = ?", key))
    return {summary.key: summary for (stored,) in rows if (summary := _summary(stored))}


def write(db: Connection, batch: Batch) -> None:
    with _transaction(db):
        _remove(db, batch.removed)
        for name, (summary, revision, texts) in batch.put.items():
            row = {**vars(summary), "revision": revision, "summary": json.dumps(vars(summary), ensure_ascii=False)}
            first = (key := db.execute(_PUT, row | {"stored_as": name}).lastrowid or 0) << 32
            db.execute("DELETE FROM lists WHERE key = ?", [key])
            db.executemany(
                "INSERT INTO lists VALUES (?, ?, ?)", [(key, it, summary.active_at) for it in summary.labels]
            )
            for start, end in summary.rewound:
                db.execute("DELETE FROM texts WHERE rowid BETWEEN ? AND ?", [first + start, first + end])
            rows = ((first + seq, terms_of(text), text) for seq, text in texts if summary.is_current(seq))
            db.executemany("INSERT INTO texts (rowid, terms, text) VALUES (?, ?, ?)", rows)
        if batch.cursor is not None:
            db.execute("UPDATE state SET cursor = ?", [batch.cursor])


def drop(db: Connection, deleted: Collection[Deleted], scope: str | None = None, *, recheck: bool = True) -> None:
    """These sessions, and this scope's. With `recheck`, any that the store still has will be indexed again."""
    with _transaction(db):
        rows = db.execute("SELECT stored_as FROM sessions WHERE scope = ?", [scope]).fetchall()
        for key in deleted:
            rows += db.execute("SELECT stored_as FROM sessions WHERE scope = ifnull(?, scope) AND id = ?", key)
        if _remove(db, [name for (name,) in rows]) and recheck:
            db.execute("UPDATE state SET cursor = NULL")


def scrub(db: Connection) -> None:
    """FTS5 records a deletion by writing the terms again, and merging its segments does not always drop them."""
    if db.execute("SELECT 1 FROM state WHERE residue").fetchall():
        db.execute("INSERT INTO texts (texts) VALUES ('rebuild')")
        db.execute("VACUUM")
        db.execute("UPDATE state SET residue = 0")


def find(
    db: Connection, selection: Selection, before: Position | None, limit: int | None, phrases: Sequence[str]
) -> list[Found]:
    where, values = _where(selection, before)
    values |= {"limit": limit or 2**40, "query": fts5_query(phrases)}
    if not phrases:
        source, order = (_LISTED, _ACTIVE) if isinstance(selection, ListConversations) else ("sessions", _NEWEST)
        rows = db.execute(f"SELECT summary FROM {source} WHERE {where} {order} LIMIT :limit", values)
        return [Found(_summary(summary)) for (summary,) in rows.fetchall()]
    damaged = db.execute(f"SELECT key, NULL FROM sessions INDEXED BY damaged WHERE damaged AND {where}", values)
    found = []
    for key, hit in (dict(damaged) | _hits(db, where, values)).items():
        [(summary,)] = db.execute("SELECT summary FROM sessions WHERE key = ?", [key])
        found.append(Found(_summary(summary), _hit(db, hit, phrases)))
    return found


def first_hit(db: Connection, key: Key, phrases: Sequence[str]) -> tuple[int, str] | None:
    values = {"scope": key[0], "id": key[1], "query": fts5_query(phrases)}
    [(hit,)] = db.execute(f"SELECT {_FIRST_HIT} FROM sessions WHERE scope = :scope AND id = :id LIMIT 1", values)
    return _hit(db, hit, phrases)


def _hits(db: Connection, where: str, values: dict[str, Any]) -> dict[int, int]:
    """The rowid of the first match of each of the newest sessions that have one, by key."""
    limit = values["limit"]
    if db.execute(f"SELECT 1 FROM texts WHERE texts MATCH :query LIMIT 1 OFFSET {COMMON}", values).fetchall():
        rows = db.execute(f"SELECT key FROM sessions WHERE {where} {_NEWEST} LIMIT {TRIES} * :limit", values)
        if not (keys := [key for (key,) in rows]):
            return {}
        # Keys mostly follow creation, so their span spares most of the matches.
        among = f"rowid BETWEEN {min(keys) << 32} AND {(max(keys) + 1 << 32) - 1} AND rowid >> 32 {_IN_IDS}"
        first = dict(db.execute(f"{_HITS} AND {among} GROUP BY 1", {**values, "ids": json.dumps(keys)}))
        if len(first) >= limit or len(keys) < TRIES * limit:
            return {key: first[key] for key in [key for key in keys if key in first][:limit]}
    joined = f"({_HITS} GROUP BY 1) CROSS JOIN sessions USING (key)"
    return dict(db.execute(f"SELECT key, hit FROM {joined} WHERE {where} {_NEWEST} LIMIT :limit", values))


def _hit(db: Connection, rowid: int | None, phrases: Sequence[str]) -> tuple[int, str] | None:
    if rowid is None:
        return None
    [(text,)] = db.execute("SELECT text FROM texts WHERE rowid = ?", [rowid])
    return rowid & 0xFFFFFFFF, snippet_of(text, phrases)


def _where(selection: Selection, before: Position | None) -> tuple[str, dict[str, Any]]:
    values = {**vars(selection), "ids": None if selection.ids is None else json.dumps(selection.ids)}
    values["scope"] = None if selection.scope is ALL_SCOPES else selection.scope
    values["time"], values["id"], values["its_scope"] = before or (None, None, None)
    few = selection.ids is not None or selection.parent is not None  # a plus leaves the narrower index to win
    tests = {
        "scope": f"{'+' * few}scope = :scope",
        "kind": f"{'+' * (few or selection.scope is not ALL_SCOPES)}kind = :kind",
        "ids": f"id {_IN_IDS}",
        "status": f"{'+' * (few or selection.scope is ALL_SCOPES)}status = :status",
        "agent": "agent = :agent",
        "parent": "parent = :parent",
        "created_from": "created_at >= :created_from",
        "created_to": "created_at <= :created_to",
        "time": "(created_at, id, scope) < (:time, :id, :its_scope)",
    }
    if isinstance(selection, ListConversations):
        tests["time"] = "active_at <= :time AND (active_at, id, scope) < (:time, :id, :its_scope)"
        for at, label in enumerate(labels_of(selection)):
            values[name := f"label{at}"] = label
            also = f"EXISTS (SELECT 1 FROM lists AS other WHERE other.key = lists.key AND other.label = :{name})"
            tests[name] = also if at else f"label = :{name}"
    return " AND ".join(test for name, test in tests.items() if values[name] is not None) or "1", values


def _remove(db: Connection, names: Sequence[str]) -> bool:
    sql = f"SELECT key FROM sessions WHERE stored_as {_IN_IDS} ORDER BY key"
    keys = db.execute(sql, {"ids": json.dumps(names)}).fetchall()
    if keys:
        db.executemany("DELETE FROM texts WHERE rowid BETWEEN ? AND ?", [(k << 32, (k + 1 << 32) - 1) for (k,) in keys])
        db.executemany("DELETE FROM sessions WHERE key = ?", keys)
        db.executemany("DELETE FROM lists WHERE key = ?", keys)
        db.execute("UPDATE state SET residue = 1")
    return bool(keys)


def _summary(stored: str) -> Summary:
    return Summary(**json.loads(stored))


@contextmanager
def _transaction(db: Connection) -> Iterator[None]:
    with db:
        db.execute("BEGIN")
        yield
