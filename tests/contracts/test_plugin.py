"""Every built-in keeps the contract of a plugin, and the contract notices a plugin that does not."""

import pytest

from par_host import installed_plugins, testing

BUILT_IN = sorted(
    (found.group.removeprefix("par_host."), found.name)
    for found in installed_plugins()
    if found.distribution == "par-host" and found.group != "par_host.commands" and found.name != "postgres"
)


class TestBuiltIns(testing.PluginContract):
    @pytest.fixture(params=BUILT_IN, ids=":".join)
    def mount(self, request):
        group, name = request.param
        self.table = group if group.startswith("services.") else f"{group}.{name}"
        return {"use": name}

    @pytest.fixture
    def composition(self):
        return {"services": {"session_storage": {"use": "memory"}}}
