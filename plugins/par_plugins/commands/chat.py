"""Talk with an agent, a line a turn.

Ctrl-C stops the turn, and Ctrl-D ends the chat.
"""

import asyncio
import signal
import sys
from argparse import ArgumentParser
from contextlib import redirect_stdout
from types import FrameType

from par_host import ALL_SCOPES, Host, Invocation, ParError, Run
from par_plugins.support import standard_input
from par_plugins.support.terminal import note
from par_plugins.support.turns import TurnView, add_turn_options, choose_agent


def configure(parser: ArgumentParser) -> None:
    add_turn_options(parser)


async def run(invocation: Invocation) -> int:
    with redirect_stdout(sys.stderr):  # what a plugin or a tool prints is no part of an answer
        async with invocation.host() as host:
            return await _Chat(invocation, host).talk()


class _Chat:
    def __init__(self, invocation: Invocation, host: Host) -> None:
        self._invocation, self._host = invocation, host
        self._agent = choose_agent(host, invocation.args.agent)
        self._session_id: str | None = invocation.args.session
        self._interactive = standard_input.is_terminal()
        self._turn: Run | None = None

    async def talk(self) -> int:
        loop = asyncio.get_running_loop()

        def on_interrupt(number: int, frame: FrameType | None) -> None:
            if self._interactive or self._turn:
                loop.call_soon_threadsafe(self._interrupt)
            elif callable(shell_handler):  # with no keyboard there is no Ctrl-D to leave by
                shell_handler(number, frame)

        shell_handler = signal.signal(signal.SIGINT, on_interrupt)
        try:
            all_answered = await self._take_turns()
        finally:
            if signal.getsignal(signal.SIGINT) is on_interrupt:
                signal.signal(signal.SIGINT, shell_handler)
            if self._session_id:
                note(f"[session] {self._session_id}")
        return 0 if all_answered or self._interactive else 1

    async def _take_turns(self) -> bool:
        lines, all_answered = standard_input.Lines(), True
        self._tell(f"Talking with {self._agent}. Ctrl-C stops a turn, and Ctrl-D ends the chat.\n")
        while True:
            self._tell("> ")
            try:
                line = await lines.next()
            except standard_input.NotText as error:
                if not self._interactive:
                    raise
                self._invocation.report(error)
                continue
            if line is None:
                self._tell("\n")
                return all_answered
            if line.strip():
                all_answered &= await self._answer(line)

    async def _answer(self, line: str) -> bool:
        try:
            async with self._host.agents.stream(
                self._agent, line, session_id=self._session_id, scope=ALL_SCOPES
            ) as self._turn:
                self._session_id = self._turn.session_id
                await TurnView(self._invocation.stdout).follow(self._turn)
        except ParError as error:
            if error.category == "cancelled":
                note("[stopped]")
            else:
                self._invocation.report(error)
            return False
        finally:
            self._turn = None
        return True

    def _interrupt(self) -> None:
        if self._turn:
            self._turn.cancel()
        else:
            self._tell("\n(Ctrl-D ends the chat.)\n> ")

    def _tell(self, text: str) -> None:
        if self._interactive:
            print(text, end="", file=sys.stderr, flush=True)
