"""Each method of each service on the host, given each wrong value for each parameter, raises only `ParError`."""

import asyncio
import inspect
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from functools import partial

import pytest

from par_host import File, Host, Image, ParError, Usage, UsageRow, printable, toolkit
from par_host.services import PROTOCOLS, RESTRICTED

WRONG = [None, 7, -1, 2**70, float("nan"), True, "", "\0\ud800", b"x", object(), [object()], {1: object()}]
VENDOR = toolkit.Vendor("http://127.0.0.1:9/v1", "ACME_API_KEY")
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
        (lambda value: Host.from_dict({}, overrides=value), [{1: 2}]),
        (File.digest_of, ["text"]),
        (Usage.from_counts, [None]),
        (Usage.from_counts, [{"cost_nano": "1"}]),
        (UsageRow.to_csv, [[7]]),
        (printable, [b"x"]),
        (toolkit.compatible_provider, ["openai"]),
        (lambda value: toolkit.compatible_provider(VENDOR, by_host=value), [VENDOR]),
        (partial(toolkit.classify_http_error, provider="p", secrets=()), ["429", {}, {}]),
        (partial(toolkit.classify_http_error, provider="p", secrets=()), [429, {}, None]),
        (partial(toolkit.classify_http_error, provider="p", secrets=()), [429, {}, {"x-should-retry": True}]),
        (partial(toolkit.wire_ids, own=True), [["id"]]),
    ],
)
def test_a_constructor_names_an_argument_of_the_wrong_type(function, arguments):
    with pytest.raises(ParError, match="cannot take this"):
        function(*arguments)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: toolkit.html_to_text("<p>a", without="[["), "`without` cannot be used"),
        (lambda: toolkit.html_to_text("<p>a", without="p,"), "`without` cannot be used"),
        (lambda: File.from_part({"image": "a"}), "no file"),
        (lambda: File.from_part("text"), "no file"),
        (lambda: toolkit.compatible_provider(replace(VENDOR, defaults={"typo": 1})), "'typo'"),
        (lambda: toolkit.compatible_provider(VENDOR, by_host=[replace(VENDOR, defaults={"typo": 1})]), "'typo'"),
    ],
)
def test_a_helper_names_a_wrong_value(call, cause):
    with pytest.raises(ParError, match=cause):
        call()
