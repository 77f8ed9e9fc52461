import asyncio
import gc
import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.cli import par, par_process
from support.serving import SERVED, TOKENS, client_of, eventually, frames, served
from support.teller import ledger

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("empty_directory")]


@contextmanager
def serving(*words):
    with par_process("serve", "--port", "0", *words) as process:
        line = process.stdout.readline().decode()
        assert line.startswith("Serving on http://127.0.0.1:"), process.stderr.read()
        yield process, line.split()[-1]


async def test_a_stream_resumes_after_a_kill_and_sigterm_lets_it_finish():
    Path("compose.toml").write_text(f"worker = true\n{SERVED}")
    with serving() as (_, url):
        async with client_of(url) as client:
            await client.post(
                "/api/runs", json={"agent": "assistant", "input": "slow:go", "session_id": "s", "wait": False}
            )
            await eventually(lambda: asyncio.sleep(0, ledger()))
            text = ""
            async with client.stream("GET", "/api/sessions/s/stream") as reply:
                async for chunk in reply.aiter_text():
                    if "assistant/message" in (text := text + chunk) and text.endswith("\n\n"):
                        break
    first = [id for _, id, _ in frames(text) if id is not None]
    with serving() as (process, url):
        await eventually(lambda: asyncio.sleep(0, ledger() == ["began", "began"]))
        headers = {"last-event-id": str(first[-1])}
        async with client_of(url) as client, client.stream("GET", "/api/sessions/s/stream", headers=headers) as reply:
            process.terminate()
            assert b"Finishing" in process.stderr.readline()
            await asyncio.sleep(0.6)
            Path("go").touch()
            rest = frames((await reply.aread()).decode())
        assert process.wait(timeout=30) == 0
        assert process.stderr.read() == b"[serve] Stopped.\n"
    assert first + [id for _, id, _ in rest if id is not None] == list(range(rest[-1][2]["cursor"]))
    assert rest[-1][2]["result"]["text"] == "Results: ended"


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        Path("compose.toml").write_text(f"[plugins.server]\nport = {taken.getsockname()[1]}")
        outcome = par("serve", "--json")
    assert outcome.code != 0
    assert outcome.json["error"]["code"] == "listen_failed"


@pytest.mark.release
async def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_schema():
    async with served(tokens=TOKENS) as (host, client):
        [approval] = (await host.agents.invoke("assistant", "pay:1", session_id="s", scope="a")).approvals
        await host.workflows.run("payout", {"what": "x"}, run_id="r", scope="a")
        # Most generated ids name nothing, so some calls are given real ones.
        ids = {"sessions": "s", "approvals": approval.id, "workflow-runs": "r"}
        document = (await client.get("/openapi.json")).json()
        for path, operations in document["paths"].items():
            for method, operation in operations.items():
                for parameter in operation["parameters"]:
                    known = {"id": ids.get(path.split("/")[2]), "name": "payout", "seq": 3}.get(parameter["name"])
                    if known and method != "delete":
                        parameter["schema"] = {"anyOf": [{"const": known}, parameter["schema"]]}
                        parameter["example"] = known
        document["components"]["schemas"]["NewRun"]["properties"]["agent"] = {"enum": ["assistant", "nobody"]}
        Path("openapi.json").write_text(json.dumps(document))
        # Ids taken from earlier answers are random, and would make the run differ each time despite its seed.
        Path("schemathesis.toml").write_text("[phases.fuzzing.extra-data-sources]\nresponses = false")
        command = [
            *(Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", "--url", str(client.base_url)),
            *("--header", "Authorization: Bearer ana", "--seed", "1", "--max-examples", "20"),
            *("--phases", "examples,fuzzing", "--generation-database", "none", "--no-color"),
            *("--checks", "not_a_server_error,content_type_conformance,response_schema_conformance"),
        ]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Tested: {sum(map(len, document['paths'].values()))}" in done.stdout


@pytest.mark.parametrize(("own", "while_serving"), [(700, 50_000), (5000, 5000), (0, 0)])
async def test_serving_collects_garbage_less_often_unless_the_program_has_chosen(own, while_serving):
    before = gc.get_threshold()
    gc.set_threshold(own)
    try:
        async with served():
            assert gc.get_threshold()[0] == while_serving
        assert gc.get_threshold()[0] == own
    finally:
        gc.set_threshold(*before)
