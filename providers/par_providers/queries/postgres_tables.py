"""The index's tables in PostgreSQL, which any number of hosts bring up to date at once.

A host claims a session's row before it reads the log, and writes only if the row still has the stamp that it saw. So
no host undoes another's work, and none puts back a session whose row was removed after it was claimed.
"""

import asyncio
import json
from collections.abc import Collection, Sequence
from hashlib import blake2b
from typing import Any

from par_host import ALL_SCOPES, ListConversations, StorageChanges
from par_host.toolkit import PostgresDatabase
from par_host.toolkit.search_terms import snippet_of, terms_of
from par_providers.queries.reading import Found
from par_providers.queries.requests import Position, Selection
from par_providers.queries.summary import Key, Summary, labels_of
from par_providers.queries.tables import Batch, Deleted, version

_TABLES = """
-- A row for each session store and version of the index, so hosts that split words differently do not mix their rows.
-- `store` is empty for the store in this schema. `era` rises when rows go that the store may still have.
CREATE TABLE index_states (
    key int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, store text NOT NULL, version text NOT NULL, cursor text,
    era bigint NOT NULL DEFAULT 0, used_at timestamptz NOT NULL DEFAULT now(), UNIQUE (store, version));

-- A row with no summary is only a claim. An empty revision says that there is more to read.
CREATE SEQUENCE index_stamps;
CREATE TABLE index_sessions (
    key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, stamp bigint NOT NULL DEFAULT nextval('index_stamps'),
    created_at bigint, state int NOT NULL, damaged boolean, name text COLLATE "C" NOT NULL,
    revision text NOT NULL DEFAULT '', id text COLLATE "C", scope text COLLATE "C", kind text, status text,
    parent text COLLATE "C", agent bytea, summary text, UNIQUE (name, state));
CREATE INDEX index_by_id ON index_sessions (id, scope);
CREATE INDEX index_by_time ON index_sessions (created_at);
CREATE INDEX index_by_kind ON index_sessions (kind, created_at);
CREATE INDEX index_by_scope ON index_sessions (scope, created_at);
CREATE INDEX index_by_parent ON index_sessions (parent) WHERE parent IS NOT NULL;
CREATE INDEX index_damaged ON index_sessions (state) WHERE damaged;
CREATE INDEX index_unfinished ON index_sessions (state) WHERE revision = '';

-- Not a tsvector, which has a greatest size and loses the positions in a long text.
CREATE TABLE index_texts (
    session bigint REFERENCES index_sessions ON DELETE CASCADE, seq bigint, terms text COLLATE "C" NOT NULL,
    text bytea NOT NULL, PRIMARY KEY (session, seq));
CREATE FUNCTION index_words(terms text) RETURNS text[] LANGUAGE plpgsql IMMUTABLE COST 10000
    AS $$ BEGIN RETURN string_to_array(btrim(terms), ' '); END $$;
CREATE INDEX index_by_word ON index_texts USING gin (index_words(terms)) WITH (gin_pending_list_limit = 256);

-- Or samples of the text would outlive its deletion.
ALTER TABLE index_sessions ALTER summary SET STATISTICS 0;
ALTER TABLE index_texts ALTER terms SET STATISTICS 0, ALTER text SET STATISTICS 0;
ALTER INDEX index_by_word ALTER 1 SET STATISTICS 0;

CREATE FUNCTION unindex_session() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    EXECUTE format('DELETE FROM %1$I.index_sessions WHERE name = $1
        AND state IN (SELECT key FROM %1$I.index_states WHERE store = '''')', TG_TABLE_SCHEMA) USING OLD.id;
    RETURN NULL;
END $$;

-- Removes rows without asking their stores, which are therefore compared anew.
CREATE FUNCTION drop_indexed(keys bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE touched int[];
BEGIN
    WITH gone AS (DELETE FROM index_sessions WHERE key IN (
        SELECT key FROM index_sessions WHERE key = ANY (keys) ORDER BY name, state FOR UPDATE) RETURNING state, id)
    SELECT array_agg(DISTINCT state) INTO touched FROM gone WHERE id IS NOT NULL;
    UPDATE index_states SET cursor = NULL, era = era + 1
        WHERE key IN (SELECT key FROM index_states WHERE key = ANY (touched) ORDER BY key FOR UPDATE);
END $$;

CREATE FUNCTION open_index(its_store text, its_version text) RETURNS index_states LANGUAGE plpgsql AS $$
DECLARE state index_states;
BEGIN
    SELECT * INTO state FROM index_states WHERE store = its_store AND version = its_version;
    IF FOUND AND state.used_at > now() - interval '1 day' THEN RETURN state; END IF;
    IF its_store = '' THEN
        PERFORM pg_advisory_xact_lock('index_states'::regclass::int, 0);
        PERFORM FROM pg_trigger WHERE tgrelid = 'sessions'::regclass AND tgname = 'unindex';
        IF NOT FOUND THEN
            CREATE TRIGGER unindex AFTER DELETE ON sessions FOR EACH ROW EXECUTE FUNCTION unindex_session();
        END IF;
    END IF;
    INSERT INTO index_states (store, version) VALUES (its_store, its_version)
        ON CONFLICT (store, version) DO UPDATE SET used_at = now() RETURNING * INTO state;
    RETURN state;
END $$;
"""
_LISTS = """
CREATE TABLE index_lists (
    session bigint REFERENCES index_sessions ON DELETE CASCADE, label bigint, active_at bigint NOT NULL,
    PRIMARY KEY (session, label));
CREATE INDEX index_by_activity ON index_lists (label, active_at);
"""
FORMAT = PostgresDatabase.Format("session index", [_TABLES, _LISTS])

_COMPARE = """
SELECT name FROM unnest($2::text[], $3::text[]) AS listed (name, revision) WHERE NOT EXISTS (
    SELECT FROM index_sessions WHERE state = $1 AND name = listed.name COLLATE "C" AND revision = listed.revision)
UNION ALL SELECT name FROM index_sessions WHERE state = $1 AND revision = ''
UNION ALL SELECT name FROM index_sessions WHERE state = $1 AND created_at = ANY ($4)
UNION ALL SELECT name FROM index_sessions WHERE state = $1 AND damaged AND $5
UNION ALL (SELECT name FROM index_sessions WHERE state = $1 AND $6 EXCEPT SELECT unnest($2))
"""
_CLAIM = """INSERT INTO index_sessions (state, name)
    SELECT $1, name FROM unnest($2::text[]) AS name ORDER BY name COLLATE "C" ON CONFLICT DO NOTHING"""
_CLAIMED = "SELECT name, stamp, summary, revision FROM index_sessions WHERE state = $1 AND name = ANY ($2)"
# A row is removed if it is given no summary. The count makes old texts go before new ones come.
_WRITE = """
WITH given AS (
    SELECT * FROM unnest($2::text[], $3::bigint[], $4::boolean[], $5::text[], $6::text[], $7::text[], $8::text[],
        $9::text[], $10::bigint[], $11::text[], $12::text[], $13::bytea[], $14::boolean[])
    AS _ (name, stamp, anew, revision, summary, id, scope, kind, created_at, status, parent, agent, damaged)),
won AS MATERIALIZED (
    SELECT key, given.* FROM index_sessions AS old JOIN given ON (old.name, old.stamp) = (given.name, given.stamp)
    WHERE state = $1 AND old.name = ANY ($2) ORDER BY old.name FOR UPDATE OF old),
removed AS (DELETE FROM index_sessions WHERE key = ANY (ARRAY(SELECT key FROM won WHERE summary IS NULL))),
emptied AS (
    DELETE FROM index_texts WHERE session = ANY (ARRAY(SELECT key FROM won WHERE anew AND summary IS NOT NULL))
    RETURNING 1),
put AS (
    UPDATE index_sessions AS old SET stamp = nextval('index_stamps'),
        (revision, summary, id, scope, kind, created_at, status, parent, agent, damaged) = (won.revision, won.summary,
        won.id, won.scope, won.kind, won.created_at, won.status, won.parent, won.agent, won.damaged)
    FROM won WHERE old.key = won.key AND won.summary IS NOT NULL RETURNING old.name, old.stamp),
rewound AS (
    DELETE FROM index_texts USING won JOIN unnest($19::text[], $20::bigint[], $21::bigint[]) AS _ (name, low, high)
    USING (name) WHERE session = key AND seq BETWEEN low AND high AND NOT anew),
unlisted AS (
    DELETE FROM index_lists WHERE session = ANY (ARRAY(SELECT key FROM won WHERE summary IS NOT NULL)) RETURNING 1),
listed AS (
    INSERT INTO index_lists SELECT key, label, active_at
    FROM unnest($22::text[], $23::bigint[], $24::bigint[]) AS _ (name, label, active_at)
    JOIN won USING (name) WHERE (SELECT count(*) FROM unlisted) >= 0),
added AS (
    INSERT INTO index_texts SELECT key, seq, terms, text
    FROM unnest($15::text[], $16::bigint[], $17::text[], $18::bytea[]) AS _ (name, seq, terms, text)
    JOIN won USING (name) WHERE (SELECT count(*) FROM emptied) >= 0)
SELECT won.name, put.stamp FROM won LEFT JOIN put ON put.name = won.name
"""
_ADVANCE = "UPDATE index_states SET cursor = $3 WHERE key = $1 AND era = $2"
_ABANDONED = "state = ANY (ARRAY(SELECT key FROM index_states WHERE used_at < now() - interval '7 days'))"
# A claim has no scope yet, but the store's name for a session begins as its id does.
_OF_SESSIONS = """key IN (
    SELECT key FROM unnest($1::text[], $2::text[]) AS gone (scope, id) JOIN index_sessions AS old
        ON old.id = gone.id AND old.scope = coalesce(gone.scope, old.scope)
    UNION ALL SELECT key FROM unnest($2) AS gone, index_sessions
        WHERE revision = '' AND id IS NULL AND starts_with(name, left(gone, 200)))"""
_OWN = "state IN (SELECT key FROM index_states WHERE store = $3 AND version = $4)"
_DROP = "SELECT cardinality(keys), drop_indexed(keys) FROM (SELECT ARRAY({}) AS keys OFFSET 0) AS _"
_DROPPED_AT_ONCE = 200
_NEWEST = "ORDER BY created_at DESC, id DESC, scope DESC"
_ACTIVE = "ORDER BY active_at DESC, id DESC, scope DESC"
_HAS_PHRASES = "NOT EXISTS (SELECT FROM unnest($2::text[]) AS phrase WHERE strpos(terms, phrase) = 0)"
_SEARCH = f"""
WITH hits AS MATERIALIZED (
    SELECT session AS key, min(seq) AS seq FROM index_texts
    WHERE index_words(terms) @> $1 AND (cardinality($2::text[]) = 0 OR {_HAS_PHRASES}) GROUP BY session),
newest AS (SELECT key, summary, seq FROM hits JOIN index_sessions USING (key) WHERE {{where}} {_NEWEST} LIMIT $3)
SELECT summary, seq, (SELECT text FROM index_texts WHERE session = key AND seq = newest.seq) FROM newest
UNION ALL SELECT summary, NULL, NULL FROM index_sessions
    WHERE damaged AND {{where}} AND key NOT IN (SELECT key FROM newest)
"""
_FIRST_HIT = f"""SELECT seq, text FROM index_sessions JOIN index_texts ON session = key
    WHERE state = $1 AND scope = $3 AND id = $4 AND {_HAS_PHRASES} ORDER BY seq LIMIT 1"""


class PostgresTables:
    """Only one task at a time may catch up through it."""

    def __init__(self, database: PostgresDatabase, store: str) -> None:
        self._database, self._store = database, store
        self._state = self.era = 0
        self._stamps: dict[str, int] = {}
        self._has_news = False

    async def open(self) -> str | None:
        """Gives the store's cursor."""
        query = "SELECT key, era, cursor FROM open_index($1, $2)"
        [(self._state, self.era, cursor)] = await self._database.read(query, self._store, version())
        return None if cursor is None else str(cursor)

    async def compare(self, changes: StorageChanges, damaged_too: bool) -> tuple[list[str], list[str]]:
        """None is called gone unread, since another host may have indexed it after `changes` were listed."""
        listed, deleted = changes.revisions, list(changes.deleted)
        self._has_news = bool(listed or deleted or changes.complete)
        tests = deleted, damaged_too or bool(deleted), changes.complete
        rows = await self._database.read(_COMPARE, self._state, list(listed), list(listed.values()), *tests)
        return [], list(dict.fromkeys(name for (name,) in rows))

    async def indexed(self, names: Collection[str]) -> dict[str, tuple[Summary, str]]:
        await self._database.read(_CLAIM, self._state, names)
        rows = await self._database.read(_CLAIMED, self._state, names)
        self._stamps = {name: stamp for name, stamp, _, _ in rows}
        return {name: (_summary(summary), revision) for name, _, summary, revision in rows if summary}

    async def write(self, batch: Batch) -> list[str]:
        lost = []
        if names := list({*batch.removed, *batch.put}):
            # If it is repeated, it finds new stamps and does nothing.
            won = dict(await self._database.read(_WRITE, self._state, *await asyncio.to_thread(self._columns, batch)))
            self._stamps |= won
            lost = [name for name in names if name not in won]
        # Any transaction moves the cursor of a store on this server, so each query would else have to write.
        if batch.cursor is not None and self._has_news and not lost:
            await self._database.read(_ADVANCE, self._state, self.era, batch.cursor)
        return lost

    async def has_dropped(self, era: int) -> bool:
        """Whether rows have gone, since `open` found that era, which the store may still have."""
        return not await self._database.read("SELECT FROM index_states WHERE key = $1 AND era = $2", self._state, era)

    async def forget(self, deleted: Collection[Deleted]) -> list[str]:
        """Drops these from the indexes of other stores and versions, and gives the names that they have in this one.

        The caller must ask the store about those, since a session may have been made again.
        """
        arguments = *zip(*deleted, strict=True), self._store, version()
        await self._drop(f"{_OF_SESSIONS} AND NOT {_OWN}", *arguments)
        rows = await self._database.read(f"SELECT name FROM index_sessions WHERE {_OF_SESSIONS} AND {_OWN}", *arguments)
        return [name for (name,) in rows]

    async def erase(self, scope: str) -> None:
        """From the index of every store and version."""
        await self._drop("revision = '' AND id IS NULL", once=True)
        await self._drop("scope = $1", scope)

    async def drop_own(self) -> None:
        if self._state:
            await self._drop("state = $1", self._state)
            await self._database.read("DELETE FROM index_states WHERE key = $1", self._state)

    async def drop_abandoned(self) -> None:
        await self._drop(_ABANDONED)

    async def summaries(self, keys: Collection[Key]) -> dict[Key, Summary]:
        query = """SELECT summary FROM index_sessions
            WHERE state = $1 AND (scope, id) IN (SELECT * FROM unnest($2::text[], $3::text[]))"""
        rows = await self._database.read(query, self._state, *zip(*keys, strict=True))
        return {summary.key: summary for (stored,) in rows if (summary := _summary(stored))}

    async def find(
        self, selection: Selection, before: Position | None, limit: int | None, phrases: Sequence[str]
    ) -> list[Found]:
        if not phrases:
            where, values = self._where(selection, before, limit)
            query = f"SELECT summary FROM index_sessions WHERE {where} {_NEWEST} LIMIT $1"
            if isinstance(selection, ListConversations):
                source = "index_lists JOIN index_sessions ON key = session"
                query = f"SELECT summary FROM {source} WHERE {where} {_ACTIVE} LIMIT $1"
            return [Found(_summary(summary)) for (summary,) in await self._database.read(query, *values)]
        words = {word for phrase in phrases for word in phrase.split(" ")}
        words |= set() if selection.scope is ALL_SCOPES else {self._word_of(selection.scope)}
        side_by_side = [f" {phrase} " for phrase in phrases if " " in phrase]
        where, values = self._where(selection, before, list(words), side_by_side, limit)
        rows = await self._database.read(_SEARCH.format(where=where), *values)
        return await asyncio.to_thread(lambda: [Found(_summary(row[0]), _hit(row, phrases)) for row in rows])

    async def first_hit(self, key: Key, phrases: Sequence[str]) -> tuple[int, str] | None:
        rows = await self._database.read(_FIRST_HIT, self._state, [f" {phrase} " for phrase in phrases], *key)
        return await asyncio.to_thread(_hit, rows[0], phrases) if rows else None

    async def _drop(self, where: str, *arguments: Any, once: bool = False) -> None:
        """In parts, each of which fits the timeout. With `once`, rows that come meanwhile do not prolong it."""
        query = _DROP.format(
            f"SELECT key FROM index_sessions WHERE {where} LIMIT {'ALL' if once else _DROPPED_AT_ONCE}"
        )
        while (await self._database.read(query, *arguments))[0][0] == _DROPPED_AT_ONCE and not once:
            pass

    def _word_of(self, scope: str) -> str:
        """Every text has its scope as a word that no query can hold, so a search costs nothing for others' texts."""
        return f"@{blake2b(f'{self._state}:{scope}'.encode(), digest_size=8).hexdigest()}"

    def _columns(self, batch: Batch) -> list[Sequence[Any]]:
        sessions, texts, removed = list[Sequence[Any]](), list[Sequence[Any]](), set(batch.removed)
        spans, lists = list[Sequence[Any]](), list[Sequence[Any]]()
        for name in removed - batch.put.keys():
            sessions.append((name, self._stamps.get(name), True, *[None] * 10))
        for name, (it, revision, new) in batch.put.items():
            fields = it.id, it.scope, it.kind, it.created_at, it.status, it.parent, _bytes(it.agent), bool(it.damage)
            sessions.append((name, self._stamps.get(name), name in removed, revision, json.dumps(vars(it)), *fields))
            scope = self._word_of(it.scope)
            texts += (
                (name, seq, f"{scope} {terms_of(text)} ", _bytes(text)) for seq, text in new if it.is_current(seq)
            )
            spans += ((name, *span) for span in it.rewound)
            lists += ((name, label, it.active_at) for label in it.labels)
        tables = (sessions, 13), (texts, 4), (spans, 3), (lists, 3)
        return [column for rows, width in tables for column in (zip(*rows, strict=True) if rows else [()] * width)]

    def _where(self, selection: Selection, before: Position | None, *earlier: Any) -> tuple[str, list[Any]]:
        """With the statement's arguments: the `earlier` ones, then its own."""
        tests: dict[str, Any] = {
            "state = {}": self._state,
            "scope = {}": None if selection.scope is ALL_SCOPES else selection.scope,
            "kind = {}": selection.kind,
            "id = ANY ({})": selection.ids,
            "status = {}": selection.status,
            "agent = {}": _bytes(selection.agent),
            "parent = {}": selection.parent,
            "created_at >= {}": selection.created_from,
            "created_at <= {}": selection.created_to,
        }
        sql, values = ["id IS NOT NULL"], list(earlier)
        for test, value in tests.items():
            if value is not None:
                values.append(value)
                sql.append(test.format(f"${len(values)}"))
        column = "created_at"
        if isinstance(selection, ListConversations):
            column = "active_at"
            for at, label in enumerate(labels_of(selection)):
                values.append(label)
                test = f"label = ${len(values)}"
                sql.append(f"EXISTS (SELECT FROM index_lists WHERE session = key AND {test})" if at else test)
        if before:
            # A cursor's text may be anything, and no id or scope has a control character.
            values += before[0], *(text.replace("\0", "\1") for text in before[1:])
            time, id, scope = (f"${len(values) - back}" for back in (2, 1, 0))
            sql.append(f"{column} <= {time} AND ({column}, id, scope) < ({time}, {id}, {scope})")
        return " AND ".join(sql), values


def _summary(stored: str) -> Summary:
    return Summary(**json.loads(stored))


def _bytes(text: str | None) -> bytes | None:
    """The type `text` holds no NUL."""
    return None if text is None else text.encode(errors="surrogatepass")


def _hit(row: Sequence[Any], phrases: Sequence[str]) -> tuple[int, str] | None:
    *_, seq, text = row
    return None if seq is None else (seq, snippet_of(text.decode(errors="surrogatepass"), phrases))
