import asyncio
import random
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, field_validator

from par_host import Host, Image, Message, ModelResponse, ParError, Replace, Usage, plugin
from par_host.testing import Recording, ScriptedModel, rerun
from par_host.toolkit import rebuild_request
from par_providers.react import templates
from support.cli import par

call = ScriptedModel.call
COMPOSE = """
[providers.mock]
[plugins.basic_tools]
[plugins.memory_tools]
inject = true
[plugins.compaction]
strategy = "summarize"
threshold = 100000
max_result_chars = 1000
[agents.desk]
model = "mock/m"
instructions = "Help {{name}}. It is {{current_time}}. Sale ends 2020-01-01."
variables = {name = "all"}
tools = ["look", "pay", "expert"]
handoffs = ["billing", {agent = "fresh", context = false}]
[agents.billing]
model = "mock/m"
[agents.fresh]
model = "mock/m"
[agents.expert]
model = "mock/m"
as_tool = true
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("compose.toml").write_text(COMPOSE)


@pytest.fixture
def ticking(monkeypatch):
    """Each step has a second of its own. On the real clock, chance decides which steps log their time."""
    start, seconds = datetime.now(UTC) - timedelta(minutes=10), count()
    monkeypatch.setattr(templates, "datetime", SimpleNamespace(now=lambda _: start + timedelta(seconds=next(seconds))))


def tools(host):
    @host.tools.register
    async def look(size: int = 5, ticks: int = 0) -> str:
        """Look it up."""
        await asyncio.sleep(ticks / 500)
        return "found " * size

    @host.tools.register(approval=True)
    async def pay() -> str:
        Path("paid").write_text("")
        return "paid"


def record(talk, *steps, overrides=None):
    async def recording():
        async with Host.from_file(instances={"providers.mock": ScriptedModel(*steps)}, overrides=overrides) as host:
            tools(host)
            await talk(host)
            Path("s.jsonl").write_text("\n".join([line.strip() async for line in host.sessions.export("s")]))

    asyncio.run(recording())


def ask(host, text="Hi", **more):
    return host.agents.invoke("desk", text, session_id="s", **more)


def replayed(overrides, setup):
    async def replaying():
        return await rerun(await Recording.exported(Path("s.jsonl")), [Path("compose.toml")], overrides, setup)

    return asyncio.run(replaying())


def matches(requests, *words):
    outcome = par("replay", "s", "--json", *words)
    report = outcome.json
    assert (report["difference"], report["matched"], report["requests"], outcome.code) == (None, requests, requests, 0)
    return report


def differs(*words):
    outcome = par("replay", "s", "--json", *words)
    assert outcome.code == 1
    return outcome.json["difference"]


@pytest.mark.real
@pytest.mark.parametrize("seed", range(3))
def test_a_rebuilt_request_is_what_the_model_received(seed):
    dice, received, small = random.Random(seed), [], {"plugins.compaction.threshold": 900}

    def reply(request):
        if request.messages is not request.run.session.surface.messages:
            return "In short."
        received.append((request.run.session_id, request.run.session.seq, request))
        if not request.tools or (roll := dice.random()) < 0.35:
            return "Done. " * 30
        if roll < 0.45:
            return call(dice.choice(["transfer_to_billing", "transfer_to_fresh"]), task="Go on.")
        return [call("look", size=dice.choice([3, 60, 400]), ticks=ticks) for ticks in dice.sample(range(3), 3)]

    async def talk(host):
        for number in range(8):
            id = "trunk" if number < 4 else "s"
            if number == 4:
                await host.sessions.close(await host.sessions.fork("trunk", None, "s"))
            await host.agents.invoke("desk", f"Question {number}", session_id=id)
        for id, seq, sent in received:
            built = await rebuild_request(host.session_query, "s", seq, scope="default")
            for name in "model", "instructions", "messages", "settings", "output_schema":
                assert getattr(built, name) == getattr(sent, name), (id, seq)
            assert [(t.name, t.parameters) for t in built.tools] == [(t.name, t.parameters) for t in sent.tools]
        for seq in -1, 0, 1, 10**6:
            with pytest.raises(ParError, match="no model call"):
                await rebuild_request(host.session_query, "s", seq, scope="default")

    record(talk, *[reply] * 300, overrides=small)
    assert "In short." in Path("s.jsonl").read_text()
    matches(len(received), "--set", "plugins.compaction.threshold=900")
    assert "messages" in differs()["parts"]


@pytest.mark.parametrize(
    ("change", "part", "shown"),
    [
        ("model=mock/n", "model", "+mock/n"),
        ("instructions=Help {{name}}. It is {{current_time}}. Sale ends 2020-01-02.", "instructions", "2020-01-02"),
        ('tools=["look"]', "tools", "-pay:"),
        ("temperature=0.5", "settings", "+temperature = 0.5"),
        ("max_iterations=1", "course", "had not finished"),
    ],
)
def test_the_first_difference_is_named(change, part, shown):
    record(ask, call("look"), "Done")
    found = differs("--set", f"agents.desk.{change}")
    assert (found["turn"], found["step"], found["parts"]) == (1, 2 if part == "course" else 1, [part])
    assert shown in found["diff"]


def test_an_old_export_matches_in_any_encoding_and_its_text_cannot_drive_a_terminal():
    record(lambda host: ask(host, ["Hi", Image("https://example.com/a.png")], variables={"name": "Ana"}), "Done")
    text = Path("s.jsonl").read_text()
    stamp = text.partition("It is ")[2][:25]
    for encoding in "utf-8-sig", "utf-16":
        Path("old.jsonl").write_text(text.replace(stamp, "2021-02-03T04:05:06+00:00"), encoding, newline="\r\n")
        outcome = par("replay", "old.jsonl")
        assert (outcome.code, outcome.out) == (0, "No difference in 1 request.\n")
        assert "no tool 'look'" in outcome.err
    outcome = par("replay", "old.jsonl", "--set", "agents.desk.instructions=\x1b[2J")
    assert outcome.out.startswith("Turn 1, step 1 differs in instructions.") and "+\\x1b[2J" in outcome.out


def test_approvals_sub_agents_and_retrieval_come_from_the_log_and_nothing_is_touched():
    async def talk(host):
        await host.memory.add("Ana likes green tea.")
        waiting = await ask(host, "Which tea?", deps=object())
        await host.approvals.decide(waiting.approvals[0].id, approve=True, by="ana")
        await host.agents.resume("s", deps=object())

    record(talk, [call("pay"), call("expert", input="Why?")], "Because.", "Done")
    Path("paid").unlink()
    Path("compose.toml").write_text(
        COMPOSE.replace("[providers.mock]", '[providers.mock]\nuse = "openai"\napi_key = "${UNSET}"')
    )
    stored = {path: path.read_bytes() for path in Path(".par").rglob("*") if path.is_file()}
    assert par("replay", "s.jsonl", "--set", "services.memory.embedding_model=mock/e").code == 0
    assert stored == {path: path.read_bytes() for path in Path(".par").rglob("*") if path.is_file()}
    assert "What 'memory_tools' retrieved was taken from the log." in matches(2)["notes"]
    assert not Path("paid").exists()
    assert "green tea" in differs("--set", "plugins.memory_tools.inject=false")["diff"]


def test_steering_follow_ups_failures_and_resumes():
    runs = []

    def steered(request):
        runs[0].steer("Quickly.")
        runs[0].follow_up("And then?")
        return call("look")

    async def talk(host):
        async with host.agents.stream("desk", "Hi", session_id="s") as run:
            runs.append(run)
            run.steer("At once.")
            await run.result()
        for _ in range(2):
            with pytest.raises(ParError):
                await ask(host, "Again")
        await host.agents.resume("s")
        await host.agents.generate("desk", "Write", session_id="s", options={"retry": False})

    record(talk, steered, "One", "Two", call("look"), ParError("Down."), ParError("Down."), "Three", "Four")
    matches(6)


def test_a_turn_that_was_cancelled_in_a_tool():
    async def talk(host):
        async with host.agents.stream("desk", "Hi", session_id="s") as run:
            async for event in run:
                if event.type == "tool_started":
                    run.cancel()
        await ask(host, "Never mind.")

    record(talk, call("look", ticks=5000), "Fine.")
    matches(2)


def test_a_typed_output_that_its_own_validator_sent_back():
    class Even(BaseModel):
        number: int

        @field_validator("number")
        @classmethod
        def even(cls, number):
            assert number % 2 == 0
            return number

    record(lambda host: ask(host, output_type=Even), '{"number": 1}', '{"number": 2}')
    matches(2)


def test_a_loaded_skill_still_narrows_the_tools():
    Path(".par/skills/tea").mkdir(parents=True)
    Path(".par/skills/tea/SKILL.md").write_text(
        "---\nname: tea\ndescription: Tea.\ntool_filter: Only [look]\n---\nBrew it."
    )
    Path("compose.toml").write_text(COMPOSE + "[plugins.skills]\n")
    record(ask, call("load_skill", id="tea"), "Done")
    assert "skills/loaded" in Path("s.jsonl").read_text()
    matches(2)


def test_bad_sources():
    record(ask, "Done")
    Path("cut.jsonl").write_text("\n".join(Path("s.jsonl").read_text().splitlines()[:-1]))
    Path("binary").write_bytes(b"ab\xff\xfe\xfa")
    for words, code in [
        (["nobody"], "session_not_found"),
        (["s", "--scope", "other"], "session_not_found"),
        (["s.jsonl", "--scope", "other"], "session_not_found"),
        (["cut.jsonl"], "invalid_export"),
        (["binary"], "invalid_export"),
        (["gone.jsonl"], "invalid_input"),
    ]:
        outcome = par("replay", *words, "--json")
        assert outcome.code and outcome.json["error"]["code"] == code


@pytest.mark.parametrize("source", [{"file": "s.jsonl"}, {"session": "s"}])
def test_the_provider_answers_until_a_request_differs(source):
    record(ask, call("look"), "Done")

    async def again():
        overrides = {"providers.replay": source, "agents.desk.model": "replay/any"}
        async with Host.from_file(overrides=overrides) as host:
            tools(host)
            assert (await host.agents.invoke("desk", "Hi", session_id="t")).text == "Done"
            with pytest.raises(ParError, match="asks again"):
                await host.agents.invoke("desk", "More", session_id="t")
            with pytest.raises(ParError, match=r"(?s)step 1 differs in messages.*-  Hi\n\+  Ho") as caught:
                await host.agents.invoke("desk", "Ho")
            assert caught.value.code == "replay_differs"

    asyncio.run(again())


def test_the_fixture(request, monkeypatch, tmp_path):
    record(ask, call("look"), "Done")
    getini = request.config.getini
    monkeypatch.setattr(
        request.config, "getini", lambda n: [tmp_path / "compose.toml"] if n == "par_compose" else getini(n)
    )
    par_replay, file = request.getfixturevalue("par_replay"), tmp_path / "s.jsonl"
    par_replay(file)
    par_replay(file, setup=tools)

    def changed(host):
        tools(host)
        host.tools.unregister("look")
        host.tools.register(lambda: "", name="look", description="Peek.")

    with pytest.raises(pytest.fail.Exception, match=r"(?s)differs in tools.*\+look: Peek"):
        par_replay(file, setup=changed)
    with pytest.raises(pytest.fail.Exception, match="no tool named 'look'"):
        par_replay(file, setup=lambda host: None)
    with pytest.raises(pytest.fail.Exception, match="differs in settings"):
        par_replay(file, overrides={"agents.desk.top_p": 0.5})
    with pytest.raises(pytest.fail.Exception, match="differs in output_schema"):
        par_replay(file, output_type=list[int])

    @plugin
    def greeter(ctx):
        @ctx.hooks.add
        async def prepare_turn(turn):
            turn.instructions += turn.run.deps

    with pytest.raises(pytest.fail.Exception, match="From deps"):
        par_replay(file, overrides={"plugins.greeter.use": greeter}, deps="From deps.")


def test_a_calls_model_and_settings_and_a_note_of_the_time_replay():
    async def talk(host):
        await host.agents.invoke("desk", "Hi", session_id="s", model="mock/other", settings={"temperature": 0})
        await asyncio.sleep(1)
        waiting = await host.agents.invoke("desk", "Pay.", session_id="s")
        await host.approvals.decide(waiting.approvals[0].id, approve=True, by="manager")
        await host.agents.resume("s", settings={"max_tokens": 9})
        assert any("It is now" in str(event.data) for event in await host.sessions.read("s"))

    record(talk, ModelResponse(Message("assistant", ("Hello.",), state="signed")), call("pay"), "Paid.")
    assert par("replay", "s", "--json").json["matched"] == 3


def counting(applied):
    """A setup that notes the type of each event that a session is given."""

    class Counting:
        def initial(self, header):
            return None

        def apply(self, state, event):
            applied.append(event.type)

    def setup(host):
        tools(host)
        host.sessions.register_projection_port(Counting())

    return setup


def test_a_long_conversation_is_not_copied_for_each_turn(ticking):
    small, applied = {"plugins.compaction.threshold": 900}, []

    def reply(request):
        if request.messages is not request.run.session.surface.messages:
            return ModelResponse(Message("assistant", ("In short.",)), usage=Usage(50, 5))
        return "Done. " * 30 if request.messages[-1].role == "tool" else [call("look", ticks=2), call("look", size=400)]

    async def talk(host):
        for number in range(12):
            await ask(host, f"Question {number}")
            await host.conversations.update("s", title=f"Title {number}")

    record(talk, *[reply] * 100, overrides=small)
    assert "turn/usage" in Path("s.jsonl").read_text()
    assert replayed(small, counting(applied)).matched == 24
    assert (applied.count("turn/start"), applied.count("session/title")) == (12, 11)


@pytest.mark.parametrize("wait", ["one", "two", "sub-agent", "client", "cancelled"])
def test_a_conversation_is_not_copied_for_each_wait(wait, ticking):
    applied, expert = [], {"agents.expert.tools": ["pay"]}
    pick = {"name": "pick", "description": "Ask.", "parameters": {"type": "object", "properties": {}}}
    steps = {
        "one": [[call("look"), call("pay")], "Done"],
        "two": [[call("pay"), call("pay")], call("pay"), "Done"],
        "sub-agent": [call("expert", input="Pay."), call("pay"), "Paid", "Done"],
        "client": [[call("pick"), call("pay")], "Done"],
        "cancelled": [call("pay")],
    }[wait]

    async def talk(host):
        for number in range(4):
            result = await ask(host, f"Question {number}", client_tools=[pick])
            if wait == "cancelled":
                await host.agents.cancel("s")
                continue
            while result.status == "waiting":
                await host.approvals.decide(result.approvals[0].id, approve=bool(number), by="ana")
                results = {each.id: f"Picked {number}" for each in result.client_calls}
                result = await host.agents.resume("s", tool_results=results)

    record(talk, *steps * 4, overrides=expert)
    report = replayed(expert, counting(applied))
    assert (report.difference, report.matched, applied.count("turn/start")) == (None, report.requests, 4)


def test_a_conversation_is_not_copied_for_each_note_of_the_time(ticking):
    async def talk(host):
        for number in range(4):
            await ask(host, f"Question {number}")

    record(talk, *[ModelResponse(Message("assistant", ("Hello.",), state="signed"))] * 4)
    assert Path("s.jsonl").read_text().count("It is now") == 3
    assert replayed({}, counting(applied := [])).matched == 4
    assert applied.count("turn/start") == 4


def test_what_a_plugin_logs_today_is_no_part_of_the_next_turns_history():
    found = []

    @plugin
    def diarist(ctx):
        @ctx.hooks.add
        async def prepare_step(step):
            found.append(
                [event.data["day"] for event in await step.session.snapshot_events() if event.type == "diary/entry"]
            )
            step.session.append("diary/entry", {"day": day})

    async def talk(host):
        for _ in range(2):
            for approval in (await ask(host)).approvals:
                await host.approvals.decide(approval.id, approve=True, by="ana")
                await host.agents.resume("s")

    day, mounted = "then", {"plugins.diarist.use": diarist}
    record(talk, "One", call("pay"), "Three", overrides=mounted)
    day = "today"
    assert replayed(mounted, tools).matched == 3
    assert found[3:] == [[], ["then"], ["then", "then"]]


def test_a_change_to_an_early_message_shows_after_later_ones_have_matched():
    @plugin
    def editor(ctx):
        @ctx.hooks.add
        async def prepare_step(step):
            if step.session.turn.number == 3:
                first = step.session.surface.seqs[0]
                step.session.append("user/message", {"content": "Edited"}, Replace(first, first))

    async def talk(host):
        for text in "First", "Second", "Third":
            await ask(host, text)

    record(talk, "One", "Two", "Three")
    difference = replayed({"plugins.editor.use": editor}, tools).difference
    assert difference.turn == 3 and "-  First\n+  Edited" in difference.diff
