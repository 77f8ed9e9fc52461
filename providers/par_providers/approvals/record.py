"""One approval, as its session's events tell it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

from par_host import Approval, ApprovalPolicy, ParError, RunContext, SessionEvent, SessionHeader, ToolRequest, now_ms
from par_host.toolkit.json_schema import validator_for


def id_of(call_id: str) -> str:
    """Derived, so that asking again after a crash finds the first."""
    return f"apr_{sha256(call_id.encode(errors='backslashreplace')).hexdigest()[:24]}"


def is_below_its_run(run: RunContext) -> bool:
    """Whether its session descends from the outermost one. A child may go on in a session that was there before."""
    while run.session and run.parent and (above := run.parent.session):
        header = run.session.header
        if header.id != above.id and (header.parent != above.id or header.inherited is not None):
            return False
        run = run.parent
    return True


def request_data(call: ToolRequest, policies: Sequence[ApprovalPolicy]) -> dict[str, Any]:
    """Every policy holds: each keeps its own list of roles, and the earliest deadline counts."""
    outermost, now = call.run, now_ms()
    while outermost.parent and outermost.parent.session:
        outermost = outermost.parent
    assert outermost.session
    header = outermost.session.header
    return {
        "call_id": call.id,
        "asked_in": call.run.session_id,
        "session_id": header.parent if header.kind == "step" else header.id,
        "tool": call.name,
        "arguments": call.arguments,
        "prompt": "\n".join(dict.fromkeys(policy.prompt for policy in policies if policy.prompt)),
        "role_lists": [list(roles) for roles in dict.fromkeys(tuple(p.roles) for p in policies if p.roles)],
        "confirmation": all(policy.confirmation for policy in policies),
        "created_at": now,
        "expires_at": min((now + round(p.expires_in * 1000) for p in policies if p.expires_in), default=None),
    }


@dataclass(slots=True)
class Record:
    logged: Approval
    asked_in: str
    role_lists: list[list[str]]
    """The decider needs a role from each."""
    escalations: int = 0
    announced: bool = False
    """Whether the handlers have heard of it since it was made or last escalated."""
    decision: dict[str, Any] | None = None
    parameters: dict[str, Any] | None = None
    """The tool's schema, as the model was shown it."""
    seq: int = 0
    """The length of its log when it was read."""
    first_role_lists: Sequence[list[str]] = ()
    """Before any escalation."""
    editor_roles: Sequence[str] | None = None
    """The decider's, if they changed the arguments."""

    @property
    def pending(self) -> bool:
        return self.logged.status == "pending"

    @property
    def overdue(self) -> bool:
        return self.pending and self.logged.expires_at is not None and self.logged.expires_at <= now_ms()

    @property
    def shown(self) -> Approval:
        """Expired from its deadline on, even if nobody has recorded that yet."""
        return replace(self.logged, status="expired") if self.overdue else self.logged

    def apply(self, type: str, data: dict[str, Any]) -> None:
        """Events of other types, such as a worker's, are passed over."""
        if not self.pending:
            return
        match type:
            case "approval/announced":
                self.announced |= data["heard"] and data["escalations"] == self.escalations
            case "approval/escalated":
                self.role_lists, self.announced = [data["to"]], False
                self.escalations += 1
                signed = {"by": data["by"], "reason": data["reason"]}
                self.logged = replace(self.logged, roles=tuple(data["to"]), confirmation=False, **signed)
            case "approval/decided":
                self.decision = {key: value for key, value in data.items() if key != "roles"}
                if data["arguments"] not in (None, self.logged.arguments):
                    self.editor_roles = data.get("roles", ())
                self.logged = replace(
                    self.logged,
                    status="approved" if data["approve"] else "rejected",
                    arguments=self.logged.arguments if data["arguments"] is None else data["arguments"],
                    by=data["by"],
                    reason=data["reason"],
                )
            case "approval/expired":
                self.logged = replace(self.logged, status="expired")
            case "approval/withdrawn":
                self.logged = replace(self.logged, status="withdrawn")

    def admit(self, roles: Collection[str], decision: dict[str, Any] | None = None) -> None:
        """Raise unless someone with these roles may act on it now, or repeats its decision."""
        approval = self.shown
        if any(set(needed).isdisjoint(roles) for needed in self.role_lists):
            wanted = ", and also ".join(" or ".join(map(repr, needed)) for needed in self.role_lists)
            raise ParError(
                f"The approval {approval.id!r} needs the role {wanted}.",
                category="permission_denied",
                code="role_required",
                remedy="Leave it to someone who has that role.",
            )
        if approval.status == "expired":
            remedy = "Resume the session, and have the agent ask again."
            raise ParError(f"The approval {approval.id!r} has expired.", code="approval_expired", remedy=remedy)
        if not self.pending and (decision is None or decision != self.decision):
            by = f" by {approval.by!r}" if self.decision else ""
            message = f"The approval {approval.id!r} was {approval.status}{by} already."
            raise ParError(message, code="already_decided", remedy="The first outcome stands.")

    def covers(self, policy: ApprovalPolicy) -> bool:
        """Whether the decision meets the policy of the arguments that it changed: as first asked, or by its roles."""
        needed = {*policy.roles}
        if self.editor_roles is None or not needed:
            return True
        return not needed.isdisjoint(self.editor_roles) or any(map(needed.issuperset, self.first_role_lists))

    def check_arguments(self, arguments: dict[str, Any]) -> None:
        """The first decision is final, so a slip in it must be caught before it counts."""
        try:
            errors = list(validator_for(self.parameters or {}).iter_errors(arguments))
        except ValueError:  # no usable schema; the tool path checks again anyway
            return
        if errors:
            cause = "; ".join(error.message[:200] for error in errors[:5])
            message = f"The changed arguments do not fit {self.logged.tool!r}: {cause}."
            raise ParError(message, code="invalid_arguments", remedy="Correct them; nothing was decided.")


def fold(header: SessionHeader, events: Sequence[SessionEvent]) -> Record | None:
    """None if these are not an approval's events."""
    if not events or events[0].type != "approval/requested":
        return None
    try:
        data = events[0].data
        lists = data["role_lists"]
        named = tuple(dict.fromkeys(role for roles in lists for role in roles))
        enough = tuple(role for role in named if all(role in roles for roles in lists))
        copied = ("session_id", "call_id", "tool", "arguments", "prompt", "created_at", "expires_at")
        approval = Approval(
            id=header.id,
            scope=header.scope,
            roles=enough or named,
            confirmation=data.get("confirmation", False),
            **{key: data[key] for key in copied},
        )
        record = Record(approval, data["asked_in"], lists, parameters=data.get("parameters"), seq=len(events))
        record.first_role_lists = lists
        for event in events[1:]:
            record.apply(event.type, event.data)
    except (KeyError, TypeError) as error:
        raise ParError(
            f"The approval {header.id!r} is damaged ({type(error).__name__}: {error}).",
            category="external_failure",
            code="session_corrupt",
            remedy="Restore its session from a backup, or delete it.",
        ) from error
    return record
