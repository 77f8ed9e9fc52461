"""Kill, cancel and double up on one session; print what the model is sent afterwards, as JSON lines.

Exits with 1 unless every scenario leaves par sound.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from contenders import FIELD, interpreters
from harness import HERE, Json, Server, model_server, process, result_of

TIMEOUT_S = 60


def wait_until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@dataclass
class Stage:
    name: str
    python: str
    server: Server
    folder: Path

    def start(self, *steps: str) -> AbstractContextManager["subprocess.Popen[str]"]:
        script = str(HERE / "stress_worker.py")
        return process([self.python, script, self.name, self.server.url, str(self.folder), *steps], cwd=self.folder)

    def play(self, *steps: str) -> Json:
        with self.start(*steps) as worker:
            return dict(result_of(worker, TIMEOUT_S))

    def effects(self) -> list[str]:
        path = self.folder / "effects"
        return path.read_text().split() if path.exists() else []

    def await_tool(self, text: str) -> None:
        if not wait_until(lambda: text in self.effects(), TIMEOUT_S):
            raise RuntimeError(f"the tool never ran for {text}")
        time.sleep(0.5)  # let background writes land

    def release(self, text: str) -> None:
        (self.folder / f"release-{text}").touch()

    def kill_in_tool(self) -> None:
        with self.start("say:first", "hold:killed") as worker:
            self.await_tool("killed")
            worker.kill()


def kill(stage: Stage) -> Json:
    """SIGKILL after the tool's side effect; a new process sends two new messages."""
    stage.kill_in_tool()
    return stage.play("say:next", "say:again")


def kill_resume(stage: Stage) -> Json:
    """The same, but the new process first asks the runtime to finish the interrupted run."""
    stage.kill_in_tool()
    return stage.play("resume:resumed", "say:next")


def cancel(stage: Stage) -> Json:
    """Cancel the task after the tool's side effect; the same process goes on."""
    return stage.play("say:first", "cancel:cancelled", "say:next", "say:again")


def overlap(stage: Stage) -> Json:
    """Two processes: A enters its tool, B enters its tool, A finishes, B finishes. Then one more turn."""
    with stage.start("say:first", "hold:A") as a:
        stage.await_tool("A")
        with stage.start("hold:B") as b:
            wait_until(lambda: "B" in stage.effects() or b.poll() is not None, 20)  # B may fail, or queue
            stage.release("A")
            outcomes: Json = result_of(a, TIMEOUT_S)
            stage.release("B")
            outcomes |= result_of(b, TIMEOUT_S)
    return outcomes | stage.play("say:next")


def hammer(stage: Stage) -> Json:
    """Two processes run 20 turns each, unsynchronised after a common start. Then one more turn."""
    stage.play("say:first")
    with (
        stage.start("wait:A", *(f"say:A{n}" for n in range(20))) as a,
        stage.start("wait:B", *(f"say:B{n}" for n in range(20))) as b,
    ):
        wait_until(lambda: all((stage.folder / f"ready-{side}").exists() for side in "AB"), TIMEOUT_S)
        stage.release("A")
        stage.release("B")
        outcomes = result_of(a, TIMEOUT_S) | result_of(b, TIMEOUT_S)
    turns = {step.removeprefix("say:"): outcome for step, outcome in outcomes.items() if step.startswith("say:")}
    after = stage.play("say:next")
    kept = {message["content"] for message in stage.server.get("/last") if message["role"] == "user"}
    return {
        "turns": Counter(outcome.split(":")[0] for outcome in turns.values()),
        "ok_but_missing": sum(outcome == "ok" and text not in kept for text, outcome in turns.items()),
        **after,
    }


SCENARIOS = {scenario.__name__: scenario for scenario in (kill, kill_resume, cancel, overlap, hammer)}


def sketch(message: Json) -> str:
    if message["role"] == "assistant":
        return "+".join(word for key, word in (("content", "answer"), ("tool_calls", "call")) if message.get(key))
    return f"{message['role']}:{str(message['content'])[:90]}"


def is_sound(report: Json) -> bool:
    """The session goes on, every history was valid, no call ran twice and no finished turn was lost."""
    outcomes = report.get("outcomes", {})
    return (
        outcomes.get("say:next") == outcomes.get("say:again", "ok") == "ok"
        and not report["http_400s"]
        and report["tool_runs"] <= report["calls_issued"]
        and not outcomes.get("ok_but_missing")
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--contenders", nargs="+", choices=[*FIELD, "floor"], default=FIELD)
    parser.add_argument("-s", "--scenarios", nargs="+", choices=list(SCENARIOS), default=list(SCENARIOS))
    parser.add_argument("--python", action="append", default=[], metavar="NAME=PATH")
    args = parser.parse_args()
    status = 0
    for name, python in interpreters(args.contenders, args.python).items():
        for scenario in args.scenarios:
            with tempfile.TemporaryDirectory() as folder, model_server(4 * TIMEOUT_S) as server:
                stage = Stage(name, python, server, Path(folder))
                report: Json = {"contender": name, "scenario": scenario}
                try:
                    report["outcomes"] = SCENARIOS[scenario](stage)
                except (RuntimeError, subprocess.TimeoutExpired) as error:
                    report["failed"] = str(error)
                stats = server.get("/stats")
                report["http_400s"] = stats["rejected"]
                report["calls_issued"] = stats["tool_calls"]
                report["tool_runs"] = len(stage.effects())  # above calls_issued: one call ran twice
                report["last_request"] = " | ".join(map(sketch, server.get("/last")))
                report["sound"] = is_sound(report)
                status |= name == "par" and not report["sound"]
                print(json.dumps(report), flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
