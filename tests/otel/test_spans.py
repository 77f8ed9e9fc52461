import asyncio
import json
from contextlib import contextmanager

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from par_host import Agent, Host, Message, ModelResponse, ParError, Usage, Workflow, plugin
from support.agents import Gate, call, cancelled, failing, running
from support.temporal_hosts import Cluster, flow
from support.temporal_hosts import call as step

EMAIL = "ana@example.com"


class Seen(SimpleSpanProcessor):
    def __init__(self):
        super().__init__(exporter := InMemorySpanExporter())
        self.spans, self.started, self.reader = exporter.get_finished_spans, 0, InMemoryMetricReader()

    def on_start(self, span, parent_context=None):
        self.started += 1

    def tree(self, parent=None, depth=0):
        lines = []
        for span in sorted(self.spans(), key=lambda span: span.start_time):
            if (span.parent and span.parent.span_id) == parent:
                code = span.attributes.get("error.type")
                assert span.status.is_ok == (code is None)
                note = code or span.attributes.get("par.status", "").replace("completed", "")
                lines += ["  " * depth + span.name + (f" [{note}]" if note else "")]
                lines += self.tree(span.context.span_id, depth + 1)
        return lines

    def of(self, name):
        return [dict(span.attributes) for span in self.spans() if span.name == name]

    def text(self):
        return "".join(span.to_json() for span in self.spans())


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    """The global providers can be set only once in a process. No test may leave a span open or invent a name."""
    seen, tracers = Seen(), TracerProvider(shutdown_on_exit=False)
    tracers.add_span_processor(seen)
    meters = MeterProvider([seen.reader], shutdown_on_exit=False)
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: tracers)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: meters)
    yield seen
    assert seen.started == len(seen.spans())
    names = {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    assert {key for span in seen.spans() for key in span.attributes if key.startswith("gen_ai.")} <= names


def traced(*steps, otel=None, plugins=None, **more):
    return running(*steps, plugins={"otel": otel or {}, "retry": {"initial_delay": 0}, **(plugins or {})}, **more)


def answer(text, usage):
    return ModelResponse(Message("assistant", (text,)), usage=usage)


def down(text="Down."):
    return ParError(text, category="external_failure", code="server_error", retryable=True)


def own(name):
    return trace.get_tracer("app").start_as_current_span(name)


async def look(text: str) -> str:
    with own(f"query {len(text)}"):
        await asyncio.sleep(0)
    return f"{text} bo@example.com"


def blocking() -> str:
    with own("in a thread"):
        return "done"


async def test_the_tree_from_the_application_to_a_sub_agents_tool(seen):
    async with traced(call("b", input="go"), call("look", text="x"), "inner", "outer", tools=[look, blocking]) as (
        host,
        _,
    ):
        host.agents.register(Agent(name="b", model="mock/small", tools=["look"], as_tool=True))
        steps = [{"id": "ask", "agent": "a", "prompt": "Hi"}, {"id": "last", "tool": "blocking"}]
        with own("request"):
            await host.workflows.run(Workflow(name="w", steps=steps), run_id="r")
    assert seen.tree() == [
        "request",
        "  invoke_workflow w",
        "    workflow_step ask",
        "      invoke_agent a",
        "        chat m",
        "        execute_tool b",
        "          invoke_agent b",
        "            chat small",
        "            execute_tool look",
        "              query 1",
        "            chat small",
        "        chat m",
        "    workflow_step last",
        "      execute_tool blocking",
        "        in a thread",
    ]
    assert seen.of("workflow_step ask")[0]["par.workflow.run_id"] == "r"


async def test_parallel_tools_and_attempts_each_have_a_span(seen):
    calls = [call("look", text="x"), call("look", text="xx"), call(EMAIL)]
    async with traced(down(), calls, "done", tools=[look]) as (host, _):
        with own("request"):
            await host.agents.invoke("a", "Hi")
    assert seen.tree() == [
        "request",
        "  invoke_agent a",
        "    chat m [server_error]",
        "    chat m",
        "    execute_tool look",
        "      query 1",
        "    execute_tool look",
        "      query 2",
        "    execute_tool (unknown) [unknown_tool]",
        "    chat m",
    ]
    assert EMAIL not in seen.text()


async def test_attributes_and_metrics(seen):
    async with traced(down(), answer("Hi", Usage(7, 2, 3)), agent={"temperature": 0.5}) as (host, _):
        await host.agents.invoke("a", "Hi", session_id="s")
    shared = {
        "gen_ai.agent.name": "a",
        "gen_ai.conversation.id": "s",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 7,
        "gen_ai.usage.output_tokens": 2,
        "gen_ai.usage.cache_read.input_tokens": 3,
    }
    labels = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": "mock", "gen_ai.request.model": "m"}
    assert seen.of("chat m")[1] == shared | labels | {"gen_ai.request.temperature": 0.5}
    assert seen.of("invoke_agent a") == [shared | {"gen_ai.operation.name": "invoke_agent", "par.status": "completed"}]
    found = seen.reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    points = {(metric.name, metric.unit): metric.data.data_points for metric in found}
    assert [(point.attributes, point.sum) for point in points["gen_ai.client.token.usage", "{token}"]] == [
        (labels | {"gen_ai.token.type": "input"}, 7),
        (labels | {"gen_ai.token.type": "output"}, 2),
    ]
    assert [(point.attributes, point.count) for point in points["gen_ai.client.operation.duration", "s"]] == [
        (labels | {"error.type": "server_error"}, 1),
        (labels, 1),
    ]


@pytest.mark.parametrize("capture", [False, True])
async def test_a_timeout_and_a_cancel_end_their_spans(seen, capture):
    gate, plugins = Gate(), {"timeout": {"seconds": 0.02}}
    steps = (lambda _: asyncio.Event().wait()), call("wait")
    async with traced(*steps, tools=[gate.wait], plugins=plugins, otel={"capture_content": capture}) as (host, _):
        turn = asyncio.create_task(host.agents.invoke("a", "Hi"))
        await gate.entered.wait()
        await cancelled(turn)
    assert seen.tree() == [
        "invoke_agent a [cancelled]",
        "  chat m [timeout]",
        "  chat m",
        "  execute_tool wait [cancelled]",
    ]


async def test_a_wait_ends_the_turns_span_and_a_resume_has_its_own(seen):
    async with traced(call("blocking"), "done") as (host, _):
        host.tools.register(blocking, approval=True)
        result = await host.agents.invoke("a", "Hi")
        assert seen.tree() == ["invoke_agent a [waiting]", "  chat m", "  execute_tool blocking [waiting]"]
        await host.approvals.decide(result.approvals[0].id, approve=True, by="ben")
        await host.agents.resume(result.session_id)
    assert seen.tree()[3:] == ["invoke_agent a", "  execute_tool blocking", "    in a thread", "  chat m"]


async def test_a_refused_turn(seen):
    @plugin
    def refuse(ctx):
        @ctx.hooks.add
        def prepare_turn(turn):
            raise ParError(f"No {turn.input}.", code="refused")

    async with traced(plugins={"refuse": {"use": refuse}}, otel={"capture_content": True}) as (host, _):
        with failing("refused"):
            await host.agents.invoke("a", EMAIL)
    assert seen.tree() == ["invoke_agent a [refused]"] and EMAIL not in seen.text()


async def test_a_handoff_stays_in_the_turns_span(seen):
    def hand_over(request):
        return call(request.tools[-1].name, task="go")

    async with traced(hand_over, "done", agent={"handoffs": ["b"]}) as (host, _):
        host.agents.register(Agent(name="b", model="mock/small"))
        await host.agents.invoke("a", "Hi")
    assert seen.tree() == ["invoke_agent a", "  chat m", "  chat small"]
    assert seen.of("chat small")[0]["gen_ai.agent.name"] == "b"


async def test_workflows_that_fail_wait_and_are_cancelled(seen):
    gate = Gate()
    async with traced(ParError(EMAIL, code="refused"), tools=[gate.wait]) as (host, _):
        with pytest.raises(ParError):
            await host.workflows.run(Workflow(name="w", steps={"id": "s", "agent": "a", "prompt": "Hi"}))
        await host.workflows.run(Workflow(name="w", steps={"id": "s", "approval": EMAIL}))
        run = await host.workflows.start(Workflow(name="w", steps={"id": "s", "tool": "wait"}))
        await gate.entered.wait()
        await host.workflows.cancel(run.run_id)
    assert seen.tree() == [
        "invoke_workflow w [refused]",
        "  workflow_step s [refused]",
        "    invoke_agent a [refused]",
        "      chat m [refused]",
        "invoke_workflow w [waiting]",
        "  workflow_step s [waiting]",
        "invoke_workflow w [cancelled]",
        "  workflow_step s [cancelled]",
        "    execute_tool wait [cancelled]",
    ]
    assert EMAIL not in seen.text()


async def converse(options=None, **more):
    steps = down(f"Bad {EMAIL}"), call("look", text=EMAIL), f"Reply {EMAIL}", ParError(f"Worse {EMAIL}")
    async with traced(*steps, tools=[look], agent={"instructions": f"Serve {EMAIL}"}, **more) as (host, _):
        await host.agents.invoke("a", f"Mail {EMAIL}", options=options)
        with failing("invalid_input"):
            await host.agents.invoke("a", "Again", options=options)


@pytest.mark.parametrize(("mounted", "asked"), [(False, False), (True, False)])
async def test_content_needs_the_composition_and_a_call_may_only_decline_it(seen, mounted, asked):
    await converse({"otel": {"capture_content": asked}}, otel={"capture_content": mounted})
    assert len(seen.of("chat m")) == 4 and "example.com" not in seen.text()


async def test_a_call_that_asks_for_capture_is_refused(seen):
    with failing("invalid_options"):
        await converse({"otel": {"capture_content": True}})
    assert "example.com" not in seen.text()


async def test_what_a_decider_wrote_is_in_no_span_and_no_log(seen, caplog):
    caplog.set_level("INFO")
    plugins = {"otel": {"capture_content": True}, "logging": {"arguments": True}, "pii_mask": {}}
    async with running(call("mail", to="ben"), "Done.", plugins=plugins) as (host, _):
        sent = []
        host.tools.register(lambda to: sent.append(to), name="mail", approval=True)
        [approval] = (await host.agents.invoke("a", "go", session_id="s")).approvals
        await host.approvals.decide(approval.id, approve=True, by="m", arguments={"to": EMAIL})
        await host.agents.resume("s")
    assert sent == [EMAIL]
    for text in seen.text(), caplog.text:
        assert "[changed]" in text and EMAIL not in text


async def test_captured_content_is_masked(seen):
    await converse(otel={"capture_content": True}, plugins={"pii_mask": {}})
    assert "example.com" not in seen.text()
    chat, [tool] = seen.of("chat m")[2], seen.of("execute_tool look")
    asked, [reply] = json.loads(chat["gen_ai.input.messages"]), json.loads(chat["gen_ai.output.messages"])
    assert [each["parts"][0]["type"] for each in asked] == ["text", "tool_call", "tool_call_response"]
    mask = asked[0]["parts"][0]["content"].removeprefix("Mail ")
    assert reply["parts"] == [{"type": "text", "content": f"Reply {mask}"}]
    assert json.loads(chat["gen_ai.system_instructions"]) == [{"type": "text", "content": f"Serve {mask}"}]
    assert json.loads(tool["gen_ai.tool.call.arguments"]) == {"text": mask}
    assert tool["gen_ai.tool.call.result"] == f"{mask} {mask}"
    assert [span.status.description for span in seen.spans() if span.status.description] == [f"Worse {mask}"]


async def test_captured_text_is_cut(seen):
    await converse(otel={"capture_content": True, "max_chars": 3})
    assert seen.of("execute_tool look")[0]["gen_ai.tool.call.result"] == "ana…"


async def test_a_call_may_switch_tracing_off(seen):
    await converse({"otel": False})
    assert seen.tree() == [f"query {len(EMAIL)}"]


async def test_the_applications_providers_come_before_the_variables(seen, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "unused")
    await converse()
    assert len(seen.of("invoke_agent a")) == 2


async def test_an_observer_can_neither_hide_a_failure_nor_undo_a_success(caplog):
    @plugin
    def meddler(ctx):
        @ctx.hooks.add
        @contextmanager
        def observe_work(work):
            try:
                yield
            except ParError:
                return
            raise OSError("Full")

    async with traced(ParError("No.", code="refused"), "Hi", plugins={"meddler": {"use": meddler}}) as (host, _):
        with failing("refused"):
            await host.agents.invoke("a", "Hi")
        assert (await host.agents.invoke("a", "Hi")).text == "Hi"
    assert "OSError: Full" in caplog.text


@pytest.mark.release
@pytest.mark.xdist_group("temporal")
@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_temporal_step_nests_on_its_runs_host_and_names_the_run_on_another(seen, tmp_path, elsewhere):
    file = Cluster(tmp_path).file()

    def host(worker):
        return Host.from_file(file, overrides={"worker": worker, "plugins.otel": {}})

    async with host(not elsewhere) as holder, host(elsewhere):
        run = await holder.workflows.run(flow(step("pay", "x", id="s")))
    indent = "" if elsewhere else "  "
    assert seen.tree() == ["invoke_workflow flow", f"{indent}workflow_step s", f"{indent}  execute_tool pay"]
    assert seen.of("workflow_step s")[0]["par.workflow.run_id"] == run.run_id
