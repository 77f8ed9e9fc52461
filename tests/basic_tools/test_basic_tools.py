import json
import random
import re
import uuid
from datetime import UTC, datetime

import pytest

from par_host import Host


@pytest.fixture
async def call():
    async with Host.from_dict({"plugins": {"basic_tools": {}}}) as host:

        async def call(name, fails=False, **arguments):
            result = await host.tools.call(name, arguments)
            assert (result.is_error, result.code) == (fails, "invalid_arguments" if fails else None), result.content
            return result.content

        yield call


async def test_time_and_uuid(call):
    before = datetime.now(UTC).replace(microsecond=0)
    assert before <= datetime.fromisoformat(await call("get_time")) <= datetime.now(UTC)
    first = await call("generate_uuid")
    assert uuid.UUID(first).version == 4 and first != await call("generate_uuid")


async def test_texts(call):
    assert await call("echo", text=" é\n") == " é\n"
    assert await call("string_stats", text="né 😀\r\nb\n") == '{"characters":8,"words":3,"lines":2}'
    assert await call("url_encode", text="a b/é+") == "a%20b%2F%C3%A9%2B"
    assert await call("url_encode", text="a+b%2F%C3%A9%2B", decode=True) == "a b/é+"
    assert "UTF-8" in await call("url_encode", fails=True, text="%C3", decode=True)


async def test_hashes(call):
    assert json.loads(await call("hash_text", text="abc"))["hash"].startswith("ba7816bf8f01")
    for name, plain, start in [("SHA-1", "sha1", "a9993e364706"), ("md5", "md5", "900150983cd2")]:
        answer = json.loads(await call("hash_text", text="abc", algorithm=name))
        assert (answer["algorithm"], answer["hash"][:12]) == (plain, start)
    assert "'sha256', 'sha1' or 'md5'" in await call("hash_text", fails=True, text="", algorithm="crc")


async def test_passwords(call):
    state, seen = random.getstate(), set()
    for _ in range(3):
        random.setstate(state)
        seen.add(await call("generate_password"))
    assert [len(password) for password in seen] == [16] * 3
    shortest = await call("generate_password", length=4)
    assert all(re.search(kind, shortest) for kind in ("[a-z]", "[A-Z]", "[0-9]", "[!@#$%^&*]"))
    assert re.fullmatch("[A-Za-z0-9]{128}", await call("generate_password", length=128, include_symbols=False))
    assert "128" in await call("generate_password", fails=True, length=129)
    assert "4" in await call("generate_password", fails=True, length=3)


async def test_json_keeps_its_values(call):
    value = {"é": [1, {}, [], {"a": None}], 'b",:': "[ ] \\", "": True}
    formatted = await call("json_format", json=json.dumps(value, ensure_ascii=False))
    assert formatted == json.dumps(value, indent=2, ensure_ascii=False)
    assert await call("json_format", json='\ufeff{"a":1.10,"a":[ ]}') == '{\n  "a": 1.10,\n  "a": []\n}'
    assert await call("json_format", json="9" * 5000) == "9" * 5000
    bad = {"[1,\n?]": "line 2", "NaN": "null", "[" * 99 + "]" * 99: "64 deep", "[" * 10**5: "64 deep"}
    for text, hint in {**bad, " " * 1_000_001: "longer"}.items():
        assert hint in await call("json_format", fails=True, json=text)


async def test_temperatures(call):
    answer = json.loads(await call("convert_temperature", value=36.6))
    assert answer == {"value": 97.88, "unit": "F", "original_value": 36.6, "original_unit": "C"}
    for value, source, to, expected in [(-459.67, "°f", "kelvin", 0), (300, "K", "C", 26.85), (212, "F", "C", 100)]:
        assert (
            json.loads(await call("convert_temperature", value=value, to=to, **{"from": source}))["value"] == expected
        )
    assert "at least -273.15" in await call("convert_temperature", fails=True, value=-274)
    assert "'C', 'F' or 'K'" in await call("convert_temperature", fails=True, value=1, to="R")
