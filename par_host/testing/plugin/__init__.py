"""The contract of every plugin."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import pytest

from par_host import CompositionError, Context, Host, ListSessions, ParError
from par_host.testing.contract import Contract
from par_host.testing.plugin.leaks import no_leaks
from par_host.testing.plugin.neighbours import PROBE, Witness, failing, probe

__all__ = ["PluginContract"]

Table = Mapping[str, Any]

LOADS = "The promise to load (a name is found through its entry point, and the table is valid)"
LIVES = "The promise of a life cycle (it starts, works, stops, and can start again)"
STRICT = "The promise about config (an unknown key is refused)"
UNDONE = "The promise to undo (nothing stays registered once the plugin has stopped)"
DECLARED = "The promise of declarations (it touches only the services in `requires` and `optional`)"


class PluginContract(Contract):
    """What any plugin promises. Subclass it and supply `mount`, the plugin's table.

    Override `exercise` to reach the plugin's own work: the checks see only the code that runs.
    """

    table = "plugins.under_test"
    """Where it is mounted, such as "providers.acme" or "services.session_storage"."""
    grace: float = 2
    """Seconds that a task, thread, file or process may take to end after the host has stopped."""

    @pytest.fixture
    def composition(self) -> Table:
        """What else the plugin needs, in the shape of compose.toml. The defaults lie under it."""
        return {}

    async def exercise(self, host: Host) -> None:
        """Use the running host. By default: a scripted turn with a tool call, a listing, and an erasure."""
        async with host.agents.stream(PROBE, "Call your tool.", scope=PROBE) as run:
            async for _ in run:
                pass
        if any(mount.provides == "session_query" for mount in host.mounts):
            await host.session_query.query(ListSessions(scope=PROBE))
        await host.erase(PROBE)

    async def test_it_loads(self, mount: Table, composition: Table) -> None:
        with _keeping(LOADS):
            host = self._host(mount, composition)
        assert self.table in [".".join(found.key) for found in host.mounts], f"{LOADS}: [{self.table}] is switched off"

    async def test_it_refuses_an_unknown_key(self, mount: Table, composition: Table) -> None:
        faults = []
        try:
            self._host({**mount, "no_such_key": 1}, composition)
        except CompositionError as error:
            faults = [fault.key for fault in error.faults]
        assert f"{self.table}.no_such_key" in faults, f"{STRICT}: `no_such_key` was not reported"

    async def test_it_starts_stops_and_starts_again(self, mount: Table, composition: Table) -> None:
        with _keeping(LIVES):
            host = self._host(mount, composition)
            async with host:
                pass  # stopped before its first use
            for again in (host, self._host(mount, composition)):
                async with again:
                    await self.exercise(again)

    async def test_it_undoes_its_registrations(self, mount: Table, composition: Table) -> None:
        witness = Witness()
        async with self._running(mount, composition, witness) as host:
            before = await witness.registered()
            await self.exercise(host)
            the_hosts_own = await witness.registered() - before  # `exercise` may register what no plugin owns
        left = witness.left - the_hosts_own
        assert not left, f"{UNDONE}: it left {', '.join(sorted(left))}"

    async def test_it_leaks_nothing(self, mount: Table, composition: Table) -> None:
        async with no_leaks(self.grace), self._running(mount, composition) as host:
            await self.exercise(host)

    async def test_it_cleans_up_when_a_later_plugin_fails(self, mount: Table, composition: Table) -> None:
        witness = Witness()
        async with no_leaks(self.grace):
            with _keeping(LIVES):
                try:
                    await self._host(mount, composition, witness, contract_failure={"use": failing}).start()
                except ParError as error:
                    if error.code != "contract_failure":
                        raise
        assert not witness.left, f"{UNDONE}: after a failed start it left {', '.join(sorted(witness.left))}"

    async def test_it_touches_only_what_it_declared(self, mount: Table, composition: Table) -> None:
        touched, lookup = set(), Context._lookup

        def watched(ctx: Context, name: str) -> Any:
            if ".".join(ctx._mount.key) == self.table and name not in ctx._mount.uses:
                touched.add(name)  # noted here, since the plugin may swallow the error
            return lookup(ctx, name)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Context, "_lookup", watched)
            try:
                async with self._running(mount, composition) as host:
                    await self.exercise(host)
            finally:
                assert not touched, f"{DECLARED}: it used {', '.join(sorted(touched))}"

    def _host(self, mount: Table, composition: Table, witness: Witness | None = None, **later: Table) -> Host:
        section, _, name = self.table.partition(".")
        tree = {"services": {}, "plugins": {}, **composition}
        if witness:  # as a service, since those start ahead of providers and plugins
            tree["services"] = {"contract_witness": {"use": witness.plugin}, **tree["services"]}
        tree[section] = {**tree.get(section, {}), name: dict(mount)}
        tree["plugins"] = {**tree["plugins"], PROBE: {"use": probe}, **later}
        return Host.from_dict(tree)

    @asynccontextmanager
    async def _running(self, mount: Table, composition: Table, witness: Witness | None = None) -> AsyncIterator[Host]:
        with _keeping(LIVES):
            async with self._host(mount, composition, witness) as host:
                yield host


@contextmanager
def _keeping(promise: str) -> Iterator[None]:
    try:
        yield
    except ParError as error:
        raise AssertionError(f"{promise}: {error}") from error
