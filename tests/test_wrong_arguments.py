"""Each method of each service on the host, given each wrong value for each parameter, raises only `ParError`."""

import asyncio
import inspect
from contextlib import AbstractAsyncContextManager, suppress

import pytest

from par_host import File, Host, Image, ParError, toolkit
from par_host.services import PROTOCOLS, RESTRICTED

WRONG = [None, 7, -1, 2**70, float("nan"), True, "", "\0\ud800", b"x", object(), [object()], {1: object()}]
TREE = {
    "services": {"session_storage": {"use": "memory"}},
    "providers": {"mock": {}},
    "agents": {"a": {"model": "mock/echo"}},
}


async def finish(made):
    if inspect.isawaitable(made):
        await made
    elif isinstance(made, AbstractAsyncContextManager):
        async with made:
            pass
    elif hasattr(made, "__anext__"):
        await anext(made, None)


@pytest.mark.real
async def test_only_a_par_error_leaves_a_service():
    leaks = {}
    async with Host.from_dict(TREE) as host:
        for service in sorted(PROTOCOLS.keys() - RESTRICTED.keys()):
            for name, declared in inspect.getmembers(PROTOCOLS[service], inspect.isfunction):
                if name[0] == "_":
                    continue
                parameters = [*inspect.signature(declared).parameters.values()][1:]
                parameters = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
                sound = {each.name: "a" for each in parameters if each.default is each.empty}
                for parameter in parameters:
                    for value in WRONG:
                        given = {**sound, parameter.name: value}
                        first = [given.pop(each.name) for each in parameters if each.kind is each.POSITIONAL_ONLY]
                        try:
                            with suppress(ParError, TimeoutError):
                                async with asyncio.timeout(0.01):
                                    await finish(getattr(host.get(service), name)(*first, **given))
                        except Exception as error:
                            leaks.setdefault(f"{service}.{name}", {}).setdefault(
                                parameter.name, f"{value!r:.8} {error!r:.60}"
                            )
    assert not leaks, "\n".join(map(str, leaks.items()))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (Host.from_file, [7]),
        (lambda value: Host.from_dict({}, overrides=value), [7]),
        (File.from_path, [None]),
        (File.from_base64, [None, "text/plain"]),
        (Image.from_bytes, ["text", "image/png"]),
        (toolkit.decode_text, [None]),
        (toolkit.html_to_text, [None]),
    ],
)
def test_a_constructor_names_an_argument_of_the_wrong_type(function, arguments):
    with pytest.raises(ParError, match="cannot take this"):
        function(*arguments)
