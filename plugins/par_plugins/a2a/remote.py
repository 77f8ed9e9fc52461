"""A remote agent as a tool. Its session logs each step first, so a call that is made again finds its task."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from hashlib import sha256
from typing import Annotated, Any

from pydantic import Field, ValidationError

from par_host import ActiveRun, Approval, ApprovalPolicy, Context, ParError, ToolContext, ToolRequest, ToolResult
from par_plugins.a2a.client import Client, failure
from par_plugins.a2a.wire import COMPLETED, INPUT_REQUIRED, WORKING, Message, Part, Task, Wire, text_of

SENT = "a2a/sent"
"""Logged before a message is sent, and again with the `task` once that is known."""
ASKED = "a2a/asked"
"""Logged before a remote approval is mirrored. The nth of a call has the local call id `<call_id>#<n>`."""
_WAITS = (INPUT_REQUIRED, "TASK_STATE_AUTH_REQUIRED")
_UNKNOWN = "The task may have reached the remote agent: outcome unknown. Find out what it did before you ask again."


class Question(Wire):
    approval: str
    tool: str
    arguments: dict[str, Any]
    prompt: str
    roles: list[str]
    confirmation: bool
    yours: bool


class Sent(Wire):
    task: Task | None = None
    message: Any = None


class Waits:
    """No tool runs while a turn waits, so a child run stands for the remote task and is cancelled with the turn."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def advance(self, run: ActiveRun) -> None:
        if run.args:
            data, status = run.args
            run.session.append(SENT, data, status=status)

    async def abandon(self, run: ActiveRun, reason: ParError) -> None:
        [first] = await run.session.snapshot_events(0, 1)
        await _cancel(self._client, first.data["task"])
        run.session.append(SENT, first.data, status="cancelled")


async def _cancel(client: Client, task_id: str) -> None:
    with suppress(ParError, ValidationError, TimeoutError):
        async with asyncio.timeout(2):
            await client.call("CancelTask", {"id": task_id}, repeatable=False)


def tool_of(ctx: Context, name: str, client: Client) -> Callable[..., Awaitable[ToolResult]]:
    ctx.runs.register(f"a2a-{name}", Waits(client))

    async def ask(
        tool: ToolContext[Any],
        input: Annotated[str, Field(description="The task, with all that it needs to know, or an answer.")],
        task_id: Annotated[str, Field(description="Only to go on with a task that an earlier result named.")] = "",
    ) -> ToolResult:
        call = RemoteCall(ctx, name, client, tool)
        try:
            return await call.make(input, task_id)
        except (ParError, ValidationError) as error:
            fault = error if isinstance(error, ParError) else failure("answered with no valid A2A", "Check `url`.")
            if call.task_id:
                more = f"Its task may go on. To see, call again with task_id {call.task_id!r} and an empty input."
                return ToolResult(f"{fault} {more}", True, fault.code)
            if call.is_unanswered and (fault.retryable or fault is not error):
                return ToolResult(f"{fault} {_UNKNOWN}", True, "outcome_unknown")
            raise fault from None
        except asyncio.CancelledError:
            if call.task_id and not ((run := ctx.runs.current()) and run.suspended):
                await _cancel(client, call.task_id)
            raise

    return ask


class RemoteCall:
    def __init__(self, ctx: Context, name: str, client: Client, tool: ToolContext[Any]) -> None:
        self._ctx, self._name, self._client, self._tool, self._session = ctx, name, client, tool, tool.run.session
        self.task_id, self.is_unanswered = "", False
        self._mirrored: list[str] = []

    async def make(self, input: str, task_id: str) -> ToolResult:
        session, mine = self._session, self._tool.call_id
        events = (
            await session.snapshot_events(session.turn.start if session.turn and not task_id else 0) if session else ()
        )
        sent = [each.data for each in events if each.type == SENT and each.data["remote"] == self._name]
        self._mirrored = [
            each.data["approval"] for each in events if each.type == ASKED and each.data["call_id"] == mine
        ]
        # All tenants share the remote's credentials, so a task is only for the conversation that began it.
        if task_id and session and task_id not in {each.get("task") for each in sent}:
            raise ParError(f"This conversation has no task {task_id[:100]!r}.", remedy="Leave `task_id` out.")
        earlier = [each for each in sent if each["call_id"] == mine]
        if self._mirrored:  # This call answers for the task again.
            self.task_id = earlier[-1]["task"]
            await self._mark_wait("completed")
        await self._client.connect()
        if earlier and "task" in earlier[-1]:
            return await self._follow(await self._get(earlier[-1]["task"]))
        about = earlier[-1]["to"] if earlier else {}
        if earlier and not self._client.is_ours:  # A2A lets a server take a repeated message for a new one.
            if "taskId" in about:
                return await self._follow(await self._get(about["taskId"]))
            return ToolResult(_UNKNOWN, True, "outcome_unknown")
        if task_id and not earlier:
            task = await self._get(task_id)
            if not input.strip() or _is_busy(task) or (self._questions(task) and not _asks_in_words(task)):
                await self._log(SENT, remote=self._name, task=task.id)
                answer = await self._follow(task)
                note = "\n[Your input was not sent, since the task was not ready for any.]" if input.strip() else ""
                return ToolResult(answer.content + note, answer.is_error, answer.code, waiting_for=answer.waiting_for)
            about = {"contextId": task.context_id, **({"taskId": task.id} if task.status.state in _WAITS else {})}
            self.task_id = about.get("taskId", "")
        await self._log(SENT, remote=self._name, to=about)
        self.is_unanswered = True
        reply = await self._send(mine, [{"text": input}], about)
        if isinstance(reply, Message):
            return ToolResult(text_of(reply.parts))
        await self._log(SENT, remote=self._name, task=reply.id)
        return await self._follow(reply)

    async def _follow(self, task: Task) -> ToolResult:
        pause = 0.02
        while True:
            if _is_busy(task):
                await asyncio.sleep(pause := min(1.5 * pause, 2))
                task = await self._get(task.id)
                continue
            mirrors = [
                (each, own) for each in self._questions(task) if each.yours and (own := await self._mirror(each))
            ]
            if not (decided := [{"data": _decision(each, own)} for each, own in mirrors if own.status != "pending"]):
                break
            await self._send(f"{self._tool.call_id}:{decided[0]['data']['approval']}", decided, {"taskId": task.id})
            await asyncio.sleep(pause := min(1.5 * pause, 2))
            task = await self._get(task.id)
        if mirrors:
            await self._mark_wait("waiting")
            return ToolResult("The remote task waits for approval.", waiting_for=[own for _, own in mirrors])
        if self._mirrored:  # They may have been decided on the remote.
            await self._ctx.approvals.withdraw(self._tool.call_id, scope=self._tool.scope)
        return self._result(task)

    def _result(self, task: Task) -> ToolResult:
        state, said = task.status.state, text_of(_said(task))
        text = "\n".join(filter(None, [*(text_of(each.parts) for each in task.artifacts), said]))
        if state == COMPLETED:
            return ToolResult(text)
        if state not in _WAITS:
            return ToolResult(f"The remote task ended as {state}. {text}".strip(), True, "a2a_failed")
        how = (
            "your answer as the input" if not self._questions(task) or _asks_in_words(task) else "an empty input, later"
        )
        return ToolResult(
            f"The remote agent is not finished, and waits:\n{text}\nCall again with task_id {task.id!r} and {how}."
        )

    def _questions(self, task: Task) -> list[Question]:
        data = [part.data for part in _said(task)] if self._client.is_ours and task.status.state in _WAITS else []
        return [Question.model_validate(each) for each in data if isinstance(each, dict) and "approval" in each]

    async def _mirror(self, question: Question) -> Approval | None:
        """A person here decides it, under the remote's rule. The model never does."""
        if not (self._ctx.approvals and self._session):
            return None
        if question.approval not in self._mirrored:
            await self._log(ASKED, approval=question.approval)
            self._mirrored.append(question.approval)
        id = f"{self._tool.call_id}#{self._mirrored.index(question.approval) + 1}"
        request = ToolRequest(id, f"{self._name}/{question.tool}", question.arguments, self._tool.run)
        policy = ApprovalPolicy(question.roles, prompt=question.prompt, confirmation=question.confirmation)
        return await self._ctx.approvals.review(request, policy)

    async def _send(self, id: str, parts: list[dict[str, Any]], about: dict[str, str]) -> Task | Message:
        """A new task's id is wanted at once. After a reply, an early answer could still show the old question."""
        message = {"messageId": id, "role": "ROLE_USER", "parts": parts, **about}
        params = {"message": message, "configuration": {"returnImmediately": "taskId" not in about}}
        reply = Sent.model_validate(await self._client.call("SendMessage", params, repeatable=self._client.is_ours))
        self.task_id = reply.task.id if reply.task else self.task_id
        return reply.task or Message.model_validate(reply.message)

    async def _get(self, id: str) -> Task:
        self.task_id = id
        return Task.model_validate(await self._client.call("GetTask", {"id": id, "historyLength": 0}, repeatable=True))

    async def _mark_wait(self, status: str) -> None:
        assert self._session
        parent, call_id = self._session.header, self._tool.call_id
        id = f"plugin:a2a:{sha256(ascii((parent.id, call_id)).encode()).hexdigest()[:24]}"
        args = {"call_id": call_id, "remote": self._name, "task": self.task_id}, status
        await self._ctx.runs.start(f"a2a-{self._name}", id, scope=parent.scope, args=args, parent=parent)

    async def _log(self, type: str, **data: Any) -> None:
        if self._session:
            self._session.append(type, {"call_id": self._tool.call_id, **data})
            await self._ctx.sessions.flush(self._session)


def _is_busy(task: Task) -> bool:
    return task.status.state in (WORKING, "TASK_STATE_SUBMITTED")


def _said(task: Task) -> list[Part]:
    return task.status.message.parts if task.status.message else []


def _asks_in_words(task: Task) -> bool:
    return any(isinstance(part.data, dict) and "call" in part.data for part in _said(task))


def _decision(question: Question, approval: Approval) -> dict[str, Any]:
    approve = approval.status == "approved"
    changed = {"arguments": dict(approval.arguments)} if approve and approval.arguments != question.arguments else {}
    return {"approval": question.approval, "approve": approve, "reason": approval.reason, **changed}
