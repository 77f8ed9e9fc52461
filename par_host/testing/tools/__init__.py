"""The contract of the `tools` service."""

from par_host.testing.tools.calls import CallTests
from par_host.testing.tools.functions import FunctionTests
from par_host.testing.tools.records import RecordTests
from par_host.testing.tools.registry import RegistryTests

__all__ = ["ToolsContract"]


class ToolsContract(RegistryTests, CallTests, RecordTests, FunctionTests):
    """Subclass it and supply `mount`, the `[services.tools]` table."""

    service = "tools"
