"""The tables, and the triggers that make each group of appends or deletions one statement.

SQLite moves rows when one grows or is deleted, and leaves copies behind that even secure_delete does not overwrite.
So names and text are kept only in `headers` and `events`, whose rows are added at the end and never change until they
are blanked. `states` and the indexes do move, and so hold digests in place of names.
"""

from functools import lru_cache
from hashlib import blake2b

from par_host import ParError, SessionHeader
from par_host.toolkit import SqliteDatabase


@lru_cache(256)
def digest(name: str | bytes) -> int:
    """Only 32 bits, so that a stray copy tells little. A lookup must therefore compare the name as well."""
    data = name.encode(errors="surrogatepass") if isinstance(name, str) else name
    return int.from_bytes(blake2b(data, digest_size=4).digest(), signed=True)


def parent_digest(scope: str, parent: str | None) -> int | None:
    return None if parent is None else digest(f"{scope}\n{parent}")


def parent_in(stored: bytes | None) -> int | None:
    try:
        header = SessionHeader.from_json((stored or b"").decode(errors="replace"))
    except ParError:
        return None
    return parent_digest(header.scope, header.parent)


_VERSION_1 = (
    "CREATE TABLE store (epoch TEXT NOT NULL, waste INTEGER NOT NULL)",
    "INSERT INTO store VALUES (hex(randomblob(12)), 0)",
    "CREATE TABLE sessions (key INTEGER PRIMARY KEY, id TEXT, scope TEXT, kind TEXT, header TEXT)",
    "CREATE UNIQUE INDEX sessions_by_id ON sessions (id) WHERE id IS NOT NULL",
    "CREATE INDEX sessions_by_scope ON sessions (scope, id) WHERE id IS NOT NULL",
    "CREATE INDEX sessions_by_kind ON sessions (kind, id) WHERE id IS NOT NULL",
    """CREATE TABLE states (key INTEGER PRIMARY KEY,
        seq INTEGER NOT NULL, revision TEXT NOT NULL, updated_at INTEGER NOT NULL, status TEXT, wake_at INTEGER)""",
    "CREATE INDEX states_due ON states (wake_at) WHERE wake_at IS NOT NULL",
    # Not WITHOUT ROWID, where every record over 1 KB would take an overflow page.
    "CREATE TABLE events (key INTEGER PRIMARY KEY, session INTEGER, seq INTEGER, record TEXT)",
    "CREATE UNIQUE INDEX events_in_order ON events (session, seq) WHERE session IS NOT NULL",
    """CREATE VIEW appends (id, start, records, revision, updated_at, status, wake_at, scope, kind, header)
        AS SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL WHERE 0""",
    """CREATE TRIGGER append INSTEAD OF INSERT ON appends BEGIN
        INSERT INTO sessions (id, scope, kind, header)
            SELECT NEW.id, NEW.scope, NEW.kind, NEW.header WHERE NEW.header IS NOT NULL;
        INSERT INTO states (key, seq, revision, updated_at)
            SELECT last_insert_rowid(), 0, '', 0 WHERE NEW.header IS NOT NULL;
        SELECT RAISE(ABORT, 'not the tail')
            WHERE NEW.start IS NOT (SELECT seq FROM sessions JOIN states USING (key) WHERE id = NEW.id);
        INSERT INTO events (session, seq, record)
            SELECT (SELECT key FROM sessions WHERE id = NEW.id), NEW.start + key, value FROM json_each(NEW.records);
        UPDATE states SET seq = seq + json_array_length(NEW.records), revision = NEW.revision,
            updated_at = NEW.updated_at, status = NEW.status WHERE key = (SELECT key FROM sessions WHERE id = NEW.id);
        UPDATE states SET wake_at = NEW.wake_at -- apart, so that a page of its index is written only on a change
            WHERE key = (SELECT key FROM sessions WHERE id = NEW.id) AND wake_at IS NOT NEW.wake_at;
    END""",
    """CREATE TRIGGER erase AFTER UPDATE OF id ON sessions WHEN NEW.id IS NULL BEGIN
        UPDATE store SET epoch = hex(randomblob(12)),
            waste = waste + length(OLD.header) + (SELECT total(length(record)) FROM events WHERE session = OLD.key);
        DELETE FROM states WHERE key = OLD.key;
        UPDATE events SET session = NULL, seq = NULL, record = NULL WHERE session = OLD.key;
    END""",
)


def _recycling(table: str, live: str) -> tuple[str, str]:
    """Free the pages of blanked rows for new ones, a few at each deletion.

    While over half of the rows after `swept` are blank, each newly blanked row moves `swept` on by four. A live row
    that it passes is blanked too, and a `keep` trigger adds it again at the end. Deleting a row rearranges up to three
    pages, so `margin` blank rows, more than three pages can hold, stay between the deleted rows and the live ones.
    """
    last, passed = f"(SELECT max(key) FROM {table})", "key > OLD.swept AND key <= NEW.swept"
    margin = "(SELECT margin FROM store)"
    return (
        f"""CREATE TRIGGER count_{table} AFTER UPDATE OF blanked ON space
        WHEN NEW.name = '{table}' AND 2 * (NEW.blanked - NEW.reclaimed) > max({last} - NEW.swept, {margin}) BEGIN
            UPDATE space SET swept = min(swept + 4 * (NEW.blanked - OLD.blanked), {last}) WHERE name = NEW.name;
        END""",
        f"""CREATE TRIGGER sweep_{table} AFTER UPDATE OF swept ON space WHEN NEW.name = '{table}' BEGIN
            UPDATE space SET reclaimed = reclaimed + (SELECT count(*) FROM {table} WHERE {passed} AND {live} IS NULL)
                WHERE name = NEW.name;
            UPDATE {table} SET {_BLANK[table]} WHERE {passed} AND {live} IS NOT NULL;
            DELETE FROM {table} WHERE key <= NEW.swept - {margin};
        END""",
    )


_BLANK = {
    "headers": "id = NULL, scope = NULL, kind = NULL, header = NULL",
    "events": "session = NULL, seq = NULL, record = NULL",
}
LIVE = "states CROSS JOIN headers ON headers.key = place"
_KEY = f"(SELECT states.key FROM {LIVE} WHERE id_digest = NEW.id_digest AND id = NEW.id)"


def _batches(*more: str) -> tuple[str, str]:
    """Inserting into this view makes a whole commit, tail checks included, one statement. `more` go to `states`."""
    column, value = ("".join(f", {prefix}{name}" for name in more) for prefix in ("", "NEW."))
    return (
        f"""CREATE VIEW batches
        (id, start, records, id_digest, revision, updated_at, status, wake_at,
        scope, scope_digest, kind, header{column})
        AS SELECT NULL{", NULL" * (11 + len(more))} WHERE 0""",
        f"""CREATE TRIGGER append INSTEAD OF INSERT ON batches BEGIN
        SELECT RAISE(ABORT, 'not the tail') WHERE CASE WHEN NEW.header IS NULL
            THEN NEW.start IS NOT (SELECT seq FROM {LIVE} WHERE id_digest = NEW.id_digest AND id = NEW.id)
            ELSE NEW.start != 0 OR {_KEY} IS NOT NULL END;
        INSERT INTO headers (id, scope, kind, header)
            SELECT NEW.id, NEW.scope, NEW.kind, NEW.header WHERE NEW.header IS NOT NULL;
        INSERT INTO states (key, place, id_digest, scope_digest, kind, seq, revision, updated_at{column})
            SELECT last_insert_rowid(), last_insert_rowid(), NEW.id_digest, NEW.scope_digest, NEW.kind, 0, '', 0{value}
            WHERE NEW.header IS NOT NULL;
        INSERT INTO events (session, seq, record) SELECT {_KEY}, NEW.start + key, value FROM json_each(NEW.records);
        UPDATE states SET seq = seq + json_array_length(NEW.records), revision = NEW.revision,
            updated_at = NEW.updated_at, status = NEW.status WHERE key = {_KEY};
        -- This comes apart, so that a page of its index is written only on a change.
        UPDATE states SET wake_at = NEW.wake_at WHERE key = {_KEY} AND wake_at IS NOT NEW.wake_at;
    END""",
    )


_VERSION_2 = (
    # A process of version 1 that is still running finds neither `sessions` nor `appends`, and so can do nothing.
    "DROP VIEW appends",
    "DROP TRIGGER erase",
    "DROP INDEX sessions_by_id",
    "DROP INDEX sessions_by_scope",
    "DROP INDEX sessions_by_kind",
    "ALTER TABLE sessions RENAME TO headers",
    # A session keeps its `key`. Its `place` is the key of its row in `headers`, which is the same at first.
    *(f"ALTER TABLE states ADD COLUMN {column} INTEGER" for column in ("place", "id_digest", "scope_digest")),
    "ALTER TABLE states ADD COLUMN kind TEXT",
    """UPDATE states SET place = key, (id_digest, scope_digest, kind) = (
        SELECT digest(CAST(id AS BLOB)), digest(CAST(ifnull(scope, '') AS BLOB)), kind FROM headers
        WHERE headers.key = states.key AND id IS NOT NULL)""",
    "CREATE INDEX states_by_place ON states (place)",
    "CREATE INDEX states_by_id ON states (id_digest)",
    "CREATE INDEX states_by_scope ON states (scope_digest)",
    "CREATE INDEX states_by_kind ON states (kind)",
    # The epoch names the store, and is drawn anew whenever `deletions` is emptied. All keys only grow.
    "DROP TABLE store",
    "CREATE TABLE store (epoch TEXT NOT NULL, margin INTEGER NOT NULL)",
    "INSERT INTO store SELECT hex(randomblob(12)), page_size * 3 / 8 FROM pragma_page_size",
    "CREATE TABLE deletions (key INTEGER PRIMARY KEY, created_at INTEGER)",
    """CREATE TRIGGER forget AFTER INSERT ON deletions WHEN NEW.key >= 10000 OR NEW.created_at IS NULL BEGIN
        DELETE FROM deletions;
        UPDATE store SET epoch = hex(randomblob(12));
    END""",
    "CREATE TABLE space (name TEXT, blanked INTEGER, reclaimed INTEGER, swept INTEGER)",
    """INSERT INTO space SELECT 'headers', count(*), 0, 0 FROM headers WHERE id IS NULL
        UNION ALL SELECT 'events', count(*), 0, 0 FROM events WHERE session IS NULL""",
    *_recycling("headers", "id"),
    *_recycling("events", "session"),
    """CREATE TRIGGER keep_header AFTER UPDATE OF id ON headers
    WHEN NEW.id IS NULL AND EXISTS (SELECT 1 FROM states WHERE place = OLD.key) BEGIN
        INSERT INTO headers (id, scope, kind, header) VALUES (OLD.id, OLD.scope, OLD.kind, OLD.header);
        UPDATE states SET place = last_insert_rowid() WHERE place = OLD.key;
    END""",
    """CREATE TRIGGER keep_event AFTER UPDATE OF session ON events
    WHEN NEW.session IS NULL AND EXISTS (SELECT 1 FROM states WHERE key = OLD.session) BEGIN
        INSERT INTO events (session, seq, record) VALUES (OLD.session, OLD.seq, OLD.record);
    END""",
    *_batches(),
    f"""CREATE TRIGGER erase AFTER DELETE ON states BEGIN
        INSERT INTO deletions (created_at) SELECT CASE WHEN json_valid(header) THEN
            CASE WHEN json_extract(header, '$.id') = id THEN json_extract(header, '$.created_at') END END
            FROM headers WHERE key = OLD.place;
        UPDATE headers SET {_BLANK["headers"]} WHERE key = OLD.place;
        UPDATE events SET {_BLANK["events"]} WHERE session = OLD.key;
        UPDATE space SET blanked = blanked + CASE name WHEN 'events' THEN OLD.seq ELSE 1 END;
    END""",
)
_VERSION_3 = (
    "ALTER TABLE states ADD COLUMN parent_digest INTEGER",
    "UPDATE states SET parent_digest = (SELECT parent_in(CAST(header AS BLOB)) FROM headers WHERE key = place)",
    "CREATE INDEX states_by_parent ON states (parent_digest) WHERE parent_digest IS NOT NULL",
    "DROP VIEW batches",
    *_batches("parent_digest"),
)
SCHEMA = SqliteDatabase.Schema(
    "session store",
    int.from_bytes(b"parS"),
    [_VERSION_1, _VERSION_2, _VERSION_3],
    "session_corrupt",
    functions=[digest, parent_in],
)
