"""The contract of the `sessions` service."""

from par_host.testing.sessions.archive import ArchiveTests
from par_host.testing.sessions.durability import DurabilityTests
from par_host.testing.sessions.events import EventTests
from par_host.testing.sessions.families import FamilyTests
from par_host.testing.sessions.files import FileTests
from par_host.testing.sessions.forks import ForkTests
from par_host.testing.sessions.leases import LeaseTests
from par_host.testing.sessions.reopening import ReopeningTests
from par_host.testing.sessions.scopes import ScopeTests
from par_host.testing.sessions.surface import SurfaceTests

__all__ = ["SessionsContract"]


class SessionsContract(
    FamilyTests,
    EventTests,
    SurfaceTests,
    LeaseTests,
    DurabilityTests,
    ReopeningTests,
    ForkTests,
    ArchiveTests,
    FileTests,
    ScopeTests,
):
    """Subclass it and supply `mount`, the `[services.sessions]` table.

    Override `storage` to run over another store than `memory`, and `impatient` if the service has no `wait` key.
    """
