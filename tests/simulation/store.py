"""One store that all hosts share, and each host's connection to it, which is slow and fails on demand."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

from par_host import ALL_SCOPES, ParError, StorageChanges, StoredSession, lease_lost
from par_host.toolkit import SignalHub


@dataclass(eq=False)
class Lease:
    session_id: str
    owner: "Connection"
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class Disk:
    def __init__(self):
        self.sessions, self.records, self.due = {}, {}, {}
        self.leases = {}
        """For each id, its holder and then those who wait."""
        self.listeners, self.writes = [], 0

    def free(self, lease):
        if lease in (line := self.leases.get(lease.session_id, ())):
            line.remove(lease)
            if line:
                line[0].granted.set()
            else:
                del self.leases[lease.session_id]

    def revoke(self, owner, *, waiting_too):
        for line in list(self.leases.values()):
            for lease in reversed(list(line)) if waiting_too else [line[0]]:
                if lease.owner is owner:
                    self.free(lease)

    def has(self, text, scope):
        found = (id for id, stored in self.sessions.items() if stored.header.scope == scope)
        return [id for id in found if any(text in record for record in self.records[id])]


class Signals:
    def __init__(self, connection, deliver):
        self._world, self._disk, self._loop = connection.world, connection.disk, asyncio.get_running_loop()
        self._deliver, self._channels = deliver, set()
        self._disk.listeners.append(self)

    def send(self, channel, data):
        chance = self._world.random.random
        for each in self._disk.listeners:
            if channel in each._channels and chance() >= self._world.scenario.signal_loss:
                for _ in range(1 + (chance() < 0.05)):
                    each._loop.call_later(0.001 if chance() < 0.9 else chance(), each._deliver, channel, data)

    async def listen(self, channel):
        self._channels.add(channel)

    def unlisten(self, channel):
        self._channels.discard(channel)

    async def close(self):
        self._disk.listeners.remove(self)


class Connection(SignalHub):
    location = None

    def __init__(self, world, node):
        super().__init__(lambda deliver: Signals(self, deliver))
        self.world, self.disk, self.node = world, world.disk, node
        self.broken = {}
        """Until when each kind of fault lasts. It strikes at least once."""

    def _strikes(self, fault):
        if fault not in self.broken:
            return False
        until, has_struck = self.broken[fault]
        if has_struck and self.world.clock.now > until:
            del self.broken[fault]
            return False
        self.broken[fault] = until, True
        self.world.note(self.node, fault)
        return True

    def _fail_on(self, fault, scope=None):
        if self.broken and self._strikes(fault):
            self.world.history.storage_failed(scope)
            raise ParError("The disk is full.", code="storage_failure", retryable=True, remedy="Try again.")

    async def _travel(self):
        """Most reads of an embedded store do not yield, and those of a server take time."""
        if (luck := self.world.random.random()) < self.world.slow_reads:
            await asyncio.sleep(luck / 100)
        self._fail_on("outage")

    async def stat(self, session_id):
        await self._travel()
        return self.disk.sessions.get(session_id)

    async def read(self, session_id, start, stop):
        await self._travel()
        return self.disk.records.get(session_id, [])[start:stop]

    async def list(self, *, scope=ALL_SCOPES, kind=None, status=None, due_by=None, after=None, limit=1000):
        self._fail_on("outage")
        among = self.disk.sessions if due_by is None else self.disk.due
        found = [among[id] for id in sorted(among) if id > (after or "")]
        found = [stored for stored in found if stored.matches(scope, kind, status, due_by)][:limit]
        if found:  # The answer may be stale when it arrives.
            await self._travel()
        return found

    async def changes(self, cursor):
        return StorageChanges("all", {id: each.revision for id, each in self.disk.sessions.items()}, complete=True)

    async def acquire(self, session_id, wait):
        await self._travel()
        line = self.disk.leases.setdefault(session_id, deque())
        if line and not wait:
            return None
        line.append(lease := Lease(session_id, self))
        try:
            if line[0] is not lease:
                async with asyncio.timeout(wait):
                    await lease.granted.wait()
        except BaseException as error:
            self.disk.free(lease)
            if isinstance(error, TimeoutError):
                return None
            raise
        return lease

    async def release(self, lease):
        self.disk.free(lease)

    async def _write(self, lease, scope, change):
        luck = self.world.random.random()
        await asyncio.sleep(luck / 200 if luck < 0.98 else 0.2)
        await self.world.point(self.node, scope)
        self._fail_on("outage", scope)
        self._fail_on("failed_write", scope)
        if self.disk.leases.get(lease.session_id, [None])[0] is not lease:
            raise lease_lost(lease.session_id)
        outcome = change()
        await self.world.point(self.node, scope)
        await asyncio.sleep(0.001)
        self._fail_on("lost_ack", scope)
        return outcome

    async def append(self, lease, batch):
        disk, id = self.disk, batch.header.id

        def change():
            before = disk.sessions.get(id)
            if conflict := batch.conflict(before.seq if before else None):
                self.world.promises.conflicted(conflict)
                raise conflict
            if before and not batch.records:
                return before.revision
            (records := disk.records.setdefault(id, [])).extend(batch.records)
            disk.writes += 1
            header, facts = before.header if before else batch.header, (batch.updated_at, batch.status, batch.wake_at)
            stored = disk.sessions[id] = disk.due[id] = StoredSession(header, len(records), str(disk.writes), *facts)
            if batch.wake_at is None:
                del disk.due[id]
            self.world.stored(self.node, stored, batch.records)
            return stored.revision

        return await self._write(lease, batch.header.scope, change)

    async def delete(self, lease):
        disk, id = self.disk, lease.session_id

        def change():
            self.world.note(self.node, "deletes", id)
            if id in disk.sessions:
                self.world.history.deleted(disk.sessions[id].header)
            for table in disk.sessions, disk.records, disk.due:
                table.pop(id, None)

        await self._write(lease, disk.sessions[id].header.scope if id in disk.sessions else None, change)
