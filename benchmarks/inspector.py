"""How long the inspector takes to show the newest page of a long session, in Chromium. It needs Playwright."""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

from par_host import Host

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.browser import chromium, served

RUNS = 5
SENTENCE = "The parcel left the depot on Monday and should arrive within three working days. "
PAINTED = """async (last) => {
    const frame = () => new Promise(requestAnimationFrame);
    while (!document.querySelector(`[data-seq="${last}"]`)) await frame();
    await frame();
    return performance.now();
}"""
"""Milliseconds from the start of the navigation to the frame after the one that has the last event."""


async def fill(folder: Path, events: int) -> int:
    async with Host.from_file(folder / "compose.toml") as host, host.sessions.exclusive("long", create=True) as session:
        while session.seq < events:
            id, cost = f"call{session.seq}", {"usage": {"input_tokens": 900, "output_tokens": 60}, "ms": 800}
            call = {"id": id, "name": "track", "arguments": '{"order": 7}'}
            session.append("turn/start", {"agent": "assistant"})
            session.append("user/message", {"content": "Where is order 7?"}, "append")
            session.append("assistant/message", {"content": "", "tool_calls": [call], **cost}, "append")
            session.append("tool/call", {"call_id": id, "name": "track", "arguments": {"order": 7}})
            session.append("tool/result", {"call_id": id, "content": SENTENCE * 10, "ms": 40}, "append")
            session.append("assistant/message", {"content": SENTENCE * 4, **cost}, "append")
            session.append("turn/end", {"status": "completed"}, status="completed")
        return session.seq


def main(events: int, folder: Path) -> None:
    (folder / "compose.toml").write_text('[providers.mock]\n[agents.assistant]\nmodel = "mock/echo"\n')
    events = asyncio.run(fill(folder, events))
    with chromium() as browser, served(folder) as url:
        time.sleep(1)  # for the browser's own start
        times = []
        for _ in range(1 + RUNS):
            with browser.new_context() as context:  # with an empty cache
                page = context.new_page()
                page.goto(f"{url}/#/sessions/long", wait_until="commit")
                times.append(page.evaluate(PAINTED, events - 1))
    print(f"{events:,} events. First visit to a new server: {times[0]:.0f} ms.")
    print(f"Median of the next {RUNS}: {statistics.median(times[1:]):.0f} ms.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10_000)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().events, Path(folder))
