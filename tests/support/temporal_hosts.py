"""Hosts and `par worker` processes that share PostgreSQL and a Temporal queue, with tools that leave traces."""

import asyncio
import json
import os
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from par_host import Host, Workflow, plugin
from support.cli import par_process
from support.postgres import postgres_dsn
from support.temporal import shared_temporal


class Config(BaseModel):
    folder: Path


@plugin(requires=["tools"])
def traced(ctx, config: Config):
    def trace(what, text):
        with (config.folder / "traces").open("a") as file:
            print(what, text, os.getpid(), file=file)

    async def work(text):
        trace("began", text)
        try:
            while (config.folder / f"hold-{text}").exists():
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            trace("cut", text)
            raise
        return text

    @ctx.tools.register(idempotent=True)
    async def look(text: str) -> str:
        """May be repeated."""
        return await work(text)

    @ctx.tools.register
    async def pay(text: str) -> str:
        """Must not be repeated."""
        return await work(text)


def call(tool, text, **keys):
    return {"tool": tool, "args": {"text": text}, **keys}


def flow(*steps):
    return Workflow(name="flow", steps=steps)


async def until(condition):
    async with asyncio.timeout(30):
        while not (found := await it if asyncio.iscoroutine(it := condition()) else it):
            await asyncio.sleep(0.02)
    return found


class Cluster:
    def __init__(self, folder, dsn=None, engine=None):
        self.folder, self.dsn = folder, dsn or postgres_dsn()
        self.engine = engine or shared_temporal().engine(poll_interval=0.05, drain_timeout=0)
        (folder / "traces").touch()

    def tables(self, dsn=None, tools=True, **settings):
        return {
            "services.session_storage": {"use": "postgres", "dsn": dsn or self.dsn},
            "services.session_query": {"use": "scan"},
            "services.workflows": {**self.engine, **settings},
            "plugins.traced": {"use": f"{__name__}:traced", "folder": str(self.folder), "enabled": tools},
        }

    def file(self, **settings):
        lines = []
        for name, table in self.tables(**settings).items():
            lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
        (path := self.folder / f"compose-{len([*self.folder.glob('*.toml')])}.toml").write_text("\n".join(lines))
        return path

    def host(self, worker=False, **settings):
        return Host.from_file(self.file(**settings), overrides={"worker": worker})

    @contextmanager
    def worker_process(self, **settings):
        with par_process("-c", str(self.file(**settings)), "worker", stdout=None, stderr=None) as process:
            yield process

    @contextmanager
    def holding(self, text):
        """A tool that is given this text does not return meanwhile."""
        (path := self.folder / f"hold-{text}").touch()
        try:
            yield
        finally:
            path.unlink()

    def pids(self, what, text):
        lines = map(str.split, (self.folder / "traces").read_text().splitlines())
        return [int(line[2]) for line in lines if line[:2] == [what, text]]
