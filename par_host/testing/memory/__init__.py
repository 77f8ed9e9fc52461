"""The contract of the `memory` service."""

from par_host.testing.memory.archive import ArchiveTests
from par_host.testing.memory.keywords import KeywordTests
from par_host.testing.memory.records import RecordTests
from par_host.testing.memory.sharing import SharingTests
from par_host.testing.memory.vectors import VectorTests

__all__ = ["MemoryContract"]


class MemoryContract(RecordTests, SharingTests, KeywordTests, VectorTests, ArchiveTests):
    """Subclass it and supply `mount`, the `[services.memory]` table of an empty store with no embedding model.

    Hosts that mount the table must share the store. Override `model_key` if the embedding model has another key.
    """
