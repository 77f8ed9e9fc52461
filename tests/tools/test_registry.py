import math
import subprocess
import sys

import pytest

from par_host import ParError


def noop():
    """Do nothing."""


async def test_register_is_also_a_decorator(tools):
    assert tools.register(noop) is noop
    assert tools.register(name="other-1", description="Other.", idempotent=True, timeout=math.inf)(noop) is noop
    specs = tools.list(["noop", "other-1"])
    assert [(s.name, s.description, s.idempotent) for s in specs] == [
        ("noop", "Do nothing.", False),
        ("other-1", "Other.", True),
    ]
    assert not (await tools.call("other-1")).is_error


async def test_a_name_is_taken_until_it_is_unregistered(tools):
    with pytest.raises(ParError) as raised:
        tools.register(noop, name="calculator")
    assert raised.value.code == "duplicate_tool"
    tools.unregister("calculator")
    assert not tools.list(["calc*"])
    with pytest.raises(ParError, match="no tool named"):
        tools.unregister("calculator")
    tools.register(noop, name="calculator")
    assert tools.list(["calculator"])[0].description == "Do nothing."


async def test_list_is_stable_and_follows_changes(tools):
    for name in ("fs_write", "fs_read"):
        tools.register(noop, name=name)
    listed = tools.list(["fs_*", "calculator", "fs_read", "none_*"])
    assert [spec.name for spec in listed] == ["fs_read", "fs_write", "calculator"]
    assert tools.list(["fs_*", "calculator", "fs_read", "none_*"]) is listed
    tools.register(noop, name="none_yet")
    again = tools.list(["fs_*", "calculator", "fs_read", "none_*"])
    assert again[0] is listed[0] and again[-1].name == "none_yet"
    assert not tools.list([])
    with pytest.raises(ParError, match="Did you mean 'calculator'") as raised:
        tools.list(["calculater"])
    assert raised.value.code == "unknown_tool"


def test_a_process_imports_little_and_exits_despite_a_stuck_tool():
    script = """if True:
        import asyncio, sys, threading
        from par_host import Host

        async def main():
            async with Host.from_dict({"plugins": {"basic_tools": {}}}) as host:
                host.tools.register(lambda: threading.Event().wait(), name="stuck", timeout=0.01)
                print((await host.tools.call("stuck")).code, {"docstring_parser", "jsonschema_rs"} & set(sys.modules))

        asyncio.run(main())
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("timeout set()\n", "")


async def test_a_misspelt_setting_is_named(tools):
    with pytest.raises(ParError, match="Did you mean 'timeout'"):
        tools.register(noop, timeot=1)
