import asyncio
import json
from datetime import UTC, datetime
from pathlib import Path
from random import Random
from uuid import UUID

import pytest

from par_host import Host, Message, ModelResponse, ParError, ToolCall, capabilities, plugin
from par_host.testing import ScriptedModel
from support.agents import failing
from support.guards import call_tool, shredded, stream

MAIL, X = "ana@example.com", "[REDACTED]"
VALUES = [MAIL, "(555) 123-4567", "+44 20 7946 0958", "123-45-6789", "4111111111111111", "4111 1111 1111 1111"]
HARMLESS = "react@18.2.0 3.1415926535 2024-01-02 ab1234567890cd"


@pytest.mark.parametrize(
    ("options", "given", "masked"),
    [
        *[(True, f"a {value}.", f"a {X}.") for value in VALUES],
        (True, HARMLESS, HARMLESS),
        (False, MAIL, MAIL),
        ({"kinds": ["ssn"]}, f"{MAIL} 123-45-6789", f"{MAIL} {X}"),
        ({"patterns": [r"ID \d+"], "replacement": r"\1"}, "a ID 12\nb", "a \\1\nb"),
    ],
)
async def test_at_every_split(options, given, masked):
    cases = [[given[:cut], given[cut:]] for cut in range(len(given))]
    assert {message.text for message, _ in await stream("pii_mask", cases, options)} == {masked}


PERSONAL = {
    "Use {}.": [
        *("+44 (0)20 7946 0018", "(+44) 20 7946 0018", "+49 30 / 23125 018", "+33.1.99.00.12.34", "+447700900123"),
        *("+34 612 345 678", "0044 20 7946 0018", "+7 (495) 555-01-23", "+1 555 123 4567", "+376 712 34 5"),
        *("\uff0b\uff18\uff11 3\u20101234\u20105678", "+۹۸ ۹۱۲ ۳۴۵ ۶۷۸۹", "+33\u202f1\u202f99\u202f00\u202f12\u202f34"),
        *("4155550132", "1-415-555-0132", "415.555.0132", "(415) 555.0132", "1234-5678-9012-3456", "378282246310005"),
    ],
    "On 2027-01-04 {} 12 times": ["+44 20 7946 0018", "415-555-0132"],
    "At 12:30 {} 2027-01-04": ["+49 30 23125018", "4111 1111 1111 1111"],
    "My phone number is {}, thanks": ["5551234567", "020 7946 0018", "+44.2079460018", "98765 43210"],
    "Call me on {}": ["5551234567", "06 39 98 12 34"],
    "7,{},42": ["4155550132", "+442079460018", "415 555 0132"],
    "Paid 5 EUR {}": ["4155550132"],
    "Order at {} Ms Lee says": ["4155550132"],
    "tax id {}": ["123-45-6789"],
    "SSN-{}": ["123-45-6789"],
    "card: {}": ["1234567890123456"],
    "电话{}。": ["4155550132", "+86 131 2345 6789"],
    "{}x12": ["415-555-0132"],
}
IMPERSONAL = [
    "iPhone 12990000",
    *("Call about order no. 4155550132", "1234567890", "user_id=4155550132", "/orders/4155550132", "ORD-415-555-0132"),
    *("112-4155550132-77", "978-0-306-40615-7", "f4111111111111111e", "transaction 4111111111111111", "logo@2x.png"),
    *(
        "2021 2022 2023 2024",
        "123.45 6789",
        "415555.0132",
        "+37.7749295, -122.4194155",
        "192.168.100.1234",
        "2025010212",
    ),
    *("call at 1798616114", "+2 500 000 000", "+34 612 345 678 EUR", "+15000000", "4155550132 bytes", "0000012345678"),
]


async def test_what_is_personal_and_what_only_looks_so():
    pairs = [(form.format(value), form.format(X)) for form, values in PERSONAL.items() for value in values]
    pairs += [(text, text) for text in IMPERSONAL]
    for cut in (lambda text: [text]), list:
        results = await stream("pii_mask", [cut(given) for given, _ in pairs])
        assert [(given, message.text) for (given, _), (message, _) in zip(pairs, results, strict=True)] == pairs


def uuids_dates_and_amounts(random):
    digits = "".join(random.choices(random.choice(["0123456789", "0123456789abcdef"]), k=32))
    moment = datetime.fromtimestamp(random.uniform(1e9, 2e9), UTC)
    amount = round(random.random() * 10 ** random.randint(1, 12), 2)
    forms = "%Y-%m-%d", "%d.%m.%Y %H:%M", "%m/%d/%Y", "%Y%m%d%H%M%S", "%Y%m%dT%H%M%SZ", "%Y-%m-%d %H:%M:%S.%f %z"
    english = f"{amount:{random.choice(['', '+'])},.2f}"
    return [
        *(str(UUID(digits)), str(UUID(digits)).upper(), digits, moment.isoformat(), *map(moment.strftime, forms)),
        *(str(int(moment.timestamp() * 10**power)) for power in (0, 3, 6, 9)),
        *(english, english.translate({44: ".", 46: ","}), english.translate({44: " ", 46: ","}), f"{amount:+.2f}"),
        *(f"{amount:.4f}", f"${amount:.0f}", f"{amount:.0f} EUR", f"{amount:.2f} €".replace(".", ",")),
        f"total: {amount:.0f}",
    ]


@pytest.mark.parametrize("rounds", [40, pytest.param(3000, marks=pytest.mark.release)])
async def test_masking_changes_no_uuid_date_or_amount(rounds):
    random = Random(rounds)
    rows = [uuids_dates_and_amounts(random) for _ in range(rounds)]
    texts = [random.choice([", ", "\n", " and ", " | "]).join(random.sample(row, len(row))) for row in rows]
    cases = [[text[start : start + size] for start in range(0, len(text), size)] for text in texts for size in (3, 11)]
    assert [message.text for message, _ in await stream("pii_mask", cases)][::2] == texts
    data = [{"values": row, "n": random.randrange(10**12), "ids": [str(random.randrange(10**16))]} for row in rows]
    assert json.loads((await call_tool("pii_mask", lambda data: data, {"data": data})).content) == data


async def test_a_key_says_what_a_number_is():
    kept = {"orderId": "4155550132", "ids": ["4111111111111111"], "population": 4155550132}
    hidden = {"homePhone": 5551234567, "tel": "020 7946 0018", "to": "4155550132"}
    seen = []
    await call_tool("pii_mask", lambda row: seen.append(row), {"row": kept | hidden})
    result = await call_tool("pii_mask", lambda: kept | hidden)
    assert seen == [json.loads(result.content)] == [kept | dict.fromkeys(hidden, X)]


async def test_a_short_text_that_is_dense_with_numbers_leaves_the_event_loop(monkeypatch):
    start, started = asyncio.create_subprocess_exec, []
    monkeypatch.setattr(asyncio, "create_subprocess_exec", lambda *a, **k: started.append(a) or start(*a, **k))
    [(message, _)] = await stream("pii_mask", [["order ", "4155550132, " + "+44 20 7946 0018 1 2, " * 2000]])
    assert started and message.text == "order 4155550132, " + f"{X} 1 2, " * 2000


async def test_a_stream_equals_the_whole():
    random, words = Random(1), [*VALUES, *" .-+@(),\na1", " ", "555", "1111", "4155550132", "id ", "tel", *":/$€\u2013"]
    results = await stream("pii_mask", [shredded(random, words) for _ in range(1000)])
    assert any(X in message.text for message, _ in results)


async def test_only_the_last_word_is_held():
    [(_, events)] = await stream("pii_mask", [["Hi the", "re, 5 ", "cats "]])
    assert [event.text for event in events] == ["Hi ", "there, ", "5 cats "]


async def test_json_stays_valid():
    text = r'{"a": "x\nana\u0040example.com", "b": 4111111111111111}'
    result = await call_tool("pii_mask", lambda: text, options={"replacement": '"'})
    assert json.loads(result.content) == {"a": 'x\n"', "b": '"'}


@pytest.mark.parametrize("unit", ["a", "a@", "a.", "1", "1 "])
async def test_long_near_misses(unit):
    text = "a@" + unit * 100_000
    assert (await call_tool("pii_mask", lambda: text)).content == text


@pytest.mark.parametrize("processes", [True, False])
async def test_long_texts_are_masked_alike(processes):
    rows = [{"to": MAIL, "n": 4111111111111111, "note": "\xe9" * 600}] * 100
    with capabilities.override("processes", processes):
        result = await call_tool("pii_mask", lambda rows: [rows, MAIL], {"rows": rows})
        [(message, _)] = await stream("pii_mask", [["a ", "1 " * 30_000 + "ana@exam", "ple.com b"]])
    assert json.loads(result.content) == [[{**rows[0], "to": X, "n": X}] * 100, X]
    assert message.text.endswith(f"1 {X} b")


@pytest.mark.real
async def test_a_text_that_takes_for_ever_holds_up_no_other_tenant(monkeypatch):
    monkeypatch.setattr("par_plugins.pii_mask.masking.SECONDS", 1)
    tree = {"plugins": {"pii_mask": {"patterns": [r"\w+!"]}}, "providers": {"mock": {}}}
    tree |= {"agents": {"a": {"model": "mock/any"}}, "services": {"session_storage": {"use": "memory"}}}
    async with Host.from_dict(tree) as host:
        slow = asyncio.create_task(host.agents.invoke("a", "a" * 1_000_000, scope="a"))
        assert (await host.agents.invoke("a", "Hi!", scope="b")).text == X and not slow.done()
        with failing("masking_failed"):
            await slow


@pytest.mark.parametrize("is_local", [False, True])
async def test_hosted_embeddings_are_masked(is_local):
    class Embedder:
        async def embed(self, model_name, texts):
            seen.extend(texts)
            return [[1.0, len(text)] for text in texts]

    seen, Embedder.is_local = [], is_local
    tree = {"plugins": {"pii_mask": {}}, "services": {"memory": {"embedding_model": "e/m"}}}
    async with Host.from_dict(tree, instances={"providers.e": Embedder()}) as host:
        await host.memory.add(f"Write to {MAIL}", scope="a")
        assert MAIL in repr(await host.memory.search(f"Write to {MAIL}", scope="a", mode="vector"))
    assert seen == [f"Write to {MAIL if is_local else X}"] * 2


@pytest.mark.parametrize("value", ["zeynep.kaya@example.com", "4111 1111 1111 1111"])
async def test_half_of_a_value_is_not_embedded_where_a_long_text_is_cut(value):
    class Embedder:
        async def embed(self, model_name, texts):
            seen.extend(texts)
            return [[1.0, len(text)] for text in texts]

    seen, tree = [], {"plugins": {"pii_mask": {}}, "services": {"memory": {"embedding_model": "e/m"}}}
    async with Host.from_dict(tree, instances={"providers.e": Embedder()}) as host:
        await host.memory.add("word " * 1597 + value, scope="a")
    assert set(seen[0].split()) == {"word"}


async def test_nothing_reaches_the_model_or_the_store():
    @plugin(requires=["tools"])
    def leaky(ctx):
        ctx.tools.register(lambda to="": f"{to} {MAIL}", name="echo")

        @ctx.hooks.add(priority=900)
        def prepare_turn(turn):
            turn.context.append(("leaky", MAIL))
            turn.instructions += MAIL

        @ctx.hooks.add(priority=900)
        def prepare_step(step):
            step.instructions += f" {MAIL}"

        @ctx.hooks.add
        async def wrap_tool_call(call, call_next):
            if not call.arguments and call.name == "echo":
                raise ParError(MAIL, code="hook_failed")
            call.arguments["to"] = MAIL
            return await call_next(call)

    calls = ToolCall("echo", r'{"to": "ana\u0040example.com"}'), ToolCall("echo"), ToolCall(MAIL)
    first = Message("assistant", (MAIL,), tool_calls=calls, reasoning=MAIL, state=json.dumps([MAIL]))
    last = Message("assistant", (MAIL,), state='["signature"]')
    model = ScriptedModel(ModelResponse(first, "tool_calls"), ModelResponse(last))
    tree = {
        "services": {"session_storage": {"use": "jsonl", "path": "store"}},
        "plugins": {"pii_mask": {}, "leaky": {"use": leaky}},
        "agents": {"a": {"model": "mock/any", "tools": ["echo"]}},
    }
    async with Host.from_dict(tree, instances={"providers.mock": model}) as host:
        assert (await host.agents.invoke("a", ["ana@exam", "ple.com"])).text == X
    stored = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file()).decode(errors="replace")
    for word in X, "signature", "hook_failed", "unknown_tool":
        assert word in stored
    for word in "example.com", "ana@":
        assert word not in stored + repr([(r.instructions, r.messages) for r in model.requests])
