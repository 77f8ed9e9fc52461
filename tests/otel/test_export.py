"""`par run` against a collector on loopback."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from par_host import Host, ParError
from support.cli import STAGE, par_child


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts[self.path] = self.headers, self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.stalls:
            self.server.over.wait()
            return
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.stalls, server.over = {}, False, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.over.set()
        server.shutdown()


def run(table="", **env):
    Path("compose.toml").write_text(f"{STAGE}\n[plugins.otel]\n{table}")
    outcome = par_child("run", "tool", env=env)
    assert outcome.code == 0 and "It said hello" in outcome.out, outcome.err
    return outcome


def traces(body):
    [found] = ExportTraceServiceRequest.FromString(body).resource_spans
    [service] = [each.value.string_value for each in found.resource.attributes if each.key == "service.name"]
    spans = found.scope_spans[0].spans
    names = {span.span_id: span.name for span in spans}
    return service, [(span.name, names.get(span.parent_span_id)) for span in spans]


@pytest.mark.real
def test_par_run_exports_to_the_endpoint(collector):
    run(f'endpoint = "{collector.url}/otlp/"\nservice_name = "desk"\nheaders.x-key = "k"')
    headers, body = collector.posts["/otlp/v1/traces"]
    turn = "invoke_agent assistant"
    spans = [("chat model", turn), ("execute_tool say", turn), ("chat model", turn), (turn, None)]
    assert traces(body) == ("desk", spans)
    assert headers["x-key"] == "k" and b"hello" not in body
    [found] = ExportMetricsServiceRequest.FromString(collector.posts["/otlp/v1/metrics"][1]).resource_metrics
    assert [metric.name for metric in found.scope_metrics[0].metrics] == ["gen_ai.client.operation.duration"]


@pytest.mark.real
def test_the_variables_choose_where_and_what(collector):
    run(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, OTEL_METRICS_EXPORTER="none")
    assert list(collector.posts) == ["/v1/traces"]
    assert traces(collector.posts["/v1/traces"][1])[0] == "par-host"


@pytest.mark.real
def test_a_collector_that_never_answers_does_not_hold_up_the_exit(collector):
    collector.stalls = True
    outcome = run(f'endpoint = "{collector.url}"\nflush_timeout = 0.2', OTEL_EXPORTER_OTLP_TIMEOUT="600")
    assert "flush_timeout" in outcome.err


async def test_no_exporter_is_made_unless_one_is_configured(monkeypatch):
    for module in ("trace_exporter", "metric_exporter"):
        monkeypatch.setitem(sys.modules, f"opentelemetry.exporter.otlp.proto.http.{module}", None)
    composition = {"providers": {"mock": {}}, "agents": {"a": {"model": "mock/m"}}}
    async with Host.from_dict(composition | {"plugins": {"otel": {"endpoint": ""}}}) as host:
        assert (await host.agents.invoke("a", "Hi")).status == "completed"
    with pytest.raises(ParError, match=r"\.\[otel\]"):
        async with Host.from_dict({"plugins": {"otel": {"endpoint": "http://collector.invalid"}}}):
            pass


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"endpoint": "collector.invalid:4318"}, "http"),
        ({"endpoint": "http://collector.invalid/v1/traces"}, "base URL"),
        ({"endpoint": "http://ana@collector.invalid"}, "headers"),
        ({"headers": {"key": "hush\nhush"}}, "one line"),
    ],
)
async def test_a_bad_setting_is_refused(table, said):
    with pytest.raises(ParError, match=said) as caught:
        async with Host.from_dict({"plugins": {"otel": table}}):
            pass
    assert "hush" not in str(caught.value)


async def test_grpc_is_refused(monkeypatch, collector):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with pytest.raises(ParError, match="http/protobuf"):
        async with Host.from_dict({"plugins": {"otel": {}}}):
            pass
