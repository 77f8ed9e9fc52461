"""`bash`: runs programs under policies, approval and, if asked, a sandbox."""

import asyncio
import inspect
import math
import os
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from time import monotonic
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field
from pydantic_core import to_json

from par_host import (
    BashCommand,
    BashCompleted,
    BashInvoked,
    BashPolicy,
    Context,
    ParError,
    RunContext,
    ToolContext,
    ToolRequest,
    ToolResult,
    Turn,
    capabilities,
    plugin,
)
from par_host.toolkit import Workspace, Workspaces
from par_plugins.bash.process import Processes
from par_plugins.bash.reading import read_only, rejected
from par_plugins.bash.risk import RISKS, assess, check_named_paths, coder
from par_plugins.bash.sandbox import Bubblewrap

KEPT = ("PATH", "HOME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "USER", "LOGNAME", "SHELL", "TMPDIR")
MAX_CHARACTERS = 100_000
Policy = Annotated[str, Field(pattern=r"^(coder|read_only|read_only_no_net|[\w.]+:[\w.]+)$")]


class Config(BaseModel):
    roots: list[Path] = Field([], description="The workspace's folders. By default the composition's folder.")
    shared: list[Path] = Field([], description="The roots that all tenants reach as they are.")
    policy: Policy | Annotated[list[Policy], Field(min_length=1)] = Field(
        "coder", description='"coder", "read_only", "read_only_no_net" or "module:attribute", or a list of them.'
    )
    approval: Literal["low", "medium", "high", "critical", "never"] = Field(
        "medium", description='The least risk that needs approval: "low", "medium", "high", "critical" or "never".'
    )
    pass_env: list[str] = Field([], description="Further environment variables to pass on, by name or `*` pattern.")
    sandbox: Literal["tenants", "bubblewrap", "none"] = Field(
        "tenants", description='Whose commands bubblewrap confines: "tenants", "bubblewrap" for all, or "none".'
    )
    tenant_network: bool = Field(
        False, description="Lets tenants' commands reach the network and Unix sockets from the sandbox."
    )
    prefix: str = Field(
        default="", pattern=r"^[A-Za-z0-9_-]{0,50}$", description="Names the tool `<prefix>_bash`, for a second mount."
    )

    @property
    def policies(self) -> list[str]:
        return [self.policy] if isinstance(self.policy, str) else self.policy

    @property
    def gated(self) -> Sequence[str]:
        """The risks that need approval."""
        return () if self.approval == "never" else RISKS[RISKS.index(self.approval) :]


class Shell:
    def __init__(self, ctx: Context, config: Config) -> None:
        self._ctx, self._config, self._events = ctx, config, ctx.events
        self._workspaces = Workspaces(ctx, config.roots or [ctx.root], config.shared)
        self._load = cache(partial(_load, root=ctx.root))
        self.check(config)
        self._unasked: dict[tuple[str, str], int] = {}
        """Calls that were spared approval, by scope and id, with the hash of their arguments."""
        self.processes = Processes()
        self._sandbox = cache(partial(Bubblewrap, ctx.root, self.processes))

    def check(self, own: Config) -> None:
        for name in own.policies:
            self._load(name)
        if own.roots != self._config.roots:
            self._workspaces.check(own.roots or [self._ctx.root])

    def _settings(self, run: RunContext) -> Config:
        if run.options.get(self._ctx.name) is False:
            raise ParError("Commands are switched off for this run.", category="permission_denied")
        return self._ctx.options(run.options, self._config)

    async def needs_approval(self, call: ToolRequest) -> bool:
        argv, cwd, timeout = (call.arguments[name] for name in ("argv", "cwd", "timeout"))
        self._unasked.pop(key := (call.run.scope, call.id), None)
        try:
            if (await self._plan(call.run, argv, cwd, timeout))[2] in self._settings(call.run).gated:
                return True
        except ParError:
            pass  # Nobody is asked to approve a call that will be refused.
        self._unasked[key] = hash((*argv, cwd))
        if len(self._unasked) > 100_000:  # Calls that never run would otherwise pile up.
            del self._unasked[next(iter(self._unasked))]
        return False

    async def bash(
        self,
        tool: ToolContext[Any],
        argv: Annotated[list[str], Field(min_length=1, max_length=4096)],
        cwd: str = ".",
        timeout: Annotated[float, Field(gt=0, le=600)] = 30,
    ) -> ToolResult:
        """Run one program, with no input. There is no shell, so no pipes, redirection, globs or variables.

        Args:
            argv: The program and then each argument, such as ["ls", "-l", "src"].
            cwd: The folder to run in, within the workspace.
            timeout: Seconds after which it is killed.
        """
        unasked = self._unasked.pop((tool.scope, tool.call_id), None) == hash((*argv, cwd))
        workspace, command, risk = await self._plan(tool.run, argv, cwd, timeout)
        own = self._settings(tool.run)
        if unasked and risk in own.gated:
            raise rejected("The command has come to need approval since it was checked.", "Call it again.")
        confined, handed = await self._confine(own, workspace, command, risk)
        shown = {"argv": command.argv, "cwd": str(command.cwd), "timeout": command.timeout, "risk": risk}
        self._events.publish(BashInvoked.of(tool.run, call_id=tool.call_id, **shown))
        began, outcome = monotonic(), "cancelled"
        facts: dict[str, Any] = {}
        try:
            end = await self.processes.run(confined, handed)
            outcome = "timeout" if end.timed_out else "signalled" if end.signal else "exited"
            facts = {"exit_code": end.exit_code, "signal": end.signal, "truncated": end.truncated}
        except Exception:
            outcome = "failed"
            raise
        finally:
            took = round(monotonic() - began, 3)
            done = BashCompleted.of(tool.run, call_id=tool.call_id, outcome=outcome, seconds=took, **facts)
            self._events.publish(done)
        result = {"stdout": end.stdout, "stderr": end.stderr, **facts, "timed_out": end.timed_out, "duration": took}
        return ToolResult(to_json(result).decode(), end.timed_out, "timeout" if end.timed_out else None)

    async def _confine(
        self, own: Config, workspace: Workspace, command: BashCommand, risk: str
    ) -> tuple[BashCommand, bytes]:
        if own.sandbox == "none" or (own.sandbox == "tenants" and not workspace.stand_ins):
            return command, b""
        # A service, such as a database that asks for no password, may hold other tenants' data.
        sockets = own.tenant_network or not workspace.stand_ins
        network = sockets and "read_only_no_net" not in own.policies
        writable = not {"read_only", "read_only_no_net"} & {*own.policies}
        sandbox = self._sandbox(writable=writable, network=network, sockets=sockets)
        try:
            return await sandbox.confine(workspace, command)
        except ParError:
            # With no sandbox, a tenant may run what only reads its own files, and what a person has approved.
            if own.sandbox == "tenants" and (risk == "low" or risk in own.gated):
                return command, b""
            raise

    async def _plan(
        self, run: RunContext, argv: list[str], cwd: str, timeout: float
    ) -> tuple[Workspace, BashCommand, str]:
        capabilities.require("processes", "The bash tool")
        capabilities.require("process_groups", "The bash tool")
        config = self._settings(run)
        passed = [*KEPT, *config.pass_env]
        env = {name: text for name, text in os.environ.items() if any(fnmatchcase(name, p) for p in passed)}
        # A relative entry would find programs in `cwd`.
        env["PATH"] = os.pathsep.join(filter(os.path.isabs, os.get_exec_path(env))) or os.defpath
        narrowed = config is not self._config and "roots" in run.options[self._ctx.name]
        only = (config.roots or [self._ctx.root]) if narrowed else []
        workspace = await asyncio.to_thread(self._workspaces.of, run.scope, only)
        if own := [folder for root, folder in workspace.stand_ins.items() if folder != root]:
            env["HOME"] = env["TMPDIR"] = str(own[0])
        presets: dict[str, BashPolicy] = {
            "coder": coder,
            "read_only": partial(read_only, workspace, network=True),
            "read_only_no_net": partial(read_only, workspace, network=False),
        }
        command = self._checked(workspace, BashCommand(tuple(argv), Path(cwd), timeout, env))
        for name in config.policies:
            policy = self._load(name)
            try:
                # The presets look at the disk for each argument, of which there may be thousands.
                answer = policy(command) if policy else await asyncio.to_thread(presets[name], command)
                command = self._checked(workspace, await answer if inspect.isawaitable(answer) else answer)
            except Exception as error:
                raise ParError.wrap(error, f"The policy {name}", code="policy_failed")  # noqa: B904
        command, risk = await asyncio.to_thread(assess, workspace, command)
        if risk != "low":
            await asyncio.to_thread(check_named_paths, workspace, command)
        return workspace, command, risk

    def _checked(self, workspace: Workspace, command: object) -> BashCommand:
        if not isinstance(command, BashCommand) or isinstance(command.argv, str):
            remedy = "Return a BashCommand whose argv is a tuple, or raise a ParError."
            raise ParError("A policy returned no command.", code="policy_failed", remedy=remedy)
        text = "".join(command.argv)
        if not text or "\0" in text or len(text) > MAX_CHARACTERS:
            remedy = f"Name a program, leave out NUL characters, and stay within {MAX_CHARACTERS:,} characters."
            raise ParError("`argv` is unusable.", code="invalid_arguments", remedy=remedy)
        cwd = workspace.locate(command.cwd)
        if not os.path.isdir(cwd):
            raise ParError(f"{cwd} is not a folder.", code="invalid_arguments", remedy="Set `cwd` to one that exists.")
        return replace(command, argv=tuple(command.argv), cwd=cwd)


def _load(name: str, root: Path) -> BashPolicy | None:
    """None for a preset."""
    if ":" not in name:
        return None
    if str(root) not in sys.path:
        sys.path.append(str(root))  # The module is looked for beside the composition, as a plugin's is.
    try:
        policy: BashPolicy = pkgutil.resolve_name(name)
    except Exception as error:
        raise ParError.wrap(error, f"Loading the policy {name}", code="policy_failed", quote=True)  # noqa: B904
    if not callable(policy):
        raise ParError(f"The policy {name} cannot be called.", code="policy_failed", remedy="Name a function.")
    return policy


@plugin(requires=["tools", "events"], per_run=["roots", "policy", "approval", "pass_env", "sandbox", "tenant_network"])
def bash(ctx: Context, config: Config) -> None:
    shell = Shell(ctx, config)
    ctx.on_stop(shell.processes.stop)
    ctx.on_options(shell.check)
    name = f"{config.prefix}_bash" if config.prefix else "bash"
    ctx.tools.register(shell.bash, name=name, timeout=math.inf, approval=shell.needs_approval)

    @ctx.hooks.add(always=True)
    def prepare_turn(turn: Turn) -> None:
        if turn.run.options.get(ctx.name) is False:
            turn.tools = [tool for tool in turn.tools if tool.name != name]
