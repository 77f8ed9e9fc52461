"""A naive evaluator of step trees, which shares no code with the engines."""

import json
import zlib

KINDS = ("agent", "tool", "approval", "steps", "parallel", "when", "map", "loop", "workflow")
INPUTS = {"x": 1, "xs": [0, 1, 2]}


def _digest(*values):
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def answer_of(name, tag, seen):
    """What a tool or the model gives, or None if it fails."""
    digest = _digest(tag, seen)
    if name in ("shaky", "model") and digest % (3 if name == "shaky" else 8) == 0:
        return None
    return {"vote": digest % 2, "model": f"said {digest}"}.get(name, [digest])


def approves(asked):
    return _digest(asked) % 5 > 0


class Race(Exception):
    """The outcome turns on which of two failures comes first, which nothing promises."""


class _Failure(Exception):
    def __init__(self, causes):
        self.causes = causes
        """Each (path, code) that an engine may report."""


class Expected:
    """One step after another, and every branch to its end. What an engine may leave out is marked as optional."""

    def __init__(self, tree):
        self.workflows, self.steps, self.calls, self.optional = tree.workflows, {}, {}, set()
        self.output, self.causes = None, set()
        try:
            self.output = self.workflow(tree.name, INPUTS, "")
        except _Failure as failure:
            self.causes = failure.causes

    def workflow(self, name, inputs, path):
        table = self.workflows[name]
        return self.sequence(table["steps"], {**inputs, "result": None}, path, table["on_failure"])[0]

    def sequence(self, steps, env, path, policy):
        """The last result, and the ids that were bound. A name that was not bound is null."""
        bound = {}
        for position, step in enumerate(steps):
            value, more = self.step(step, position, env | bound, path, policy)
            env, bound = env | {"result": value}, bound | more
        return value, bound

    def step(self, step, position, env, around, policy):
        path = f"{around}.{step.get('id', position)}".lstrip(".")
        kind = next(kind for kind in KINDS if kind in step)
        self.steps[path] = None  # keeps its place before those within it
        try:
            value, bound = self.bare(kind, step, env, path, policy)
            self.steps[path] = kind, "completed", value
        except _Failure as failure:
            self.steps[path] = kind, "failed", None
            own = step.get("on_failure")
            if not own and kind in ("agent", "tool", "workflow") and policy != "fail":
                codes = {code for _, code in failure.causes}
                if len(codes) > 1:
                    raise Race from None
                own = policy if codes == {"boom"} else None
            if own in (None, "fail"):
                raise
            value, bound = None if own == "continue" else self.sequence(own, env, f"{path}.on_failure", "fail")[0], {}
        return value, bound | ({step["id"]: value} if "id" in step else {})

    def bare(self, kind, step, env, path, policy):
        match kind:
            case "tool":
                args = _filled(step["args"], env)
                if step["tool"] == "guarded":
                    self.ask(args, path)
                return self.call(step["tool"], **args, path=path, tries=1 + step.get("retries", 0)), {}
            case "agent":
                return self.call("model", _text(step["prompt"], env), [], path, 1), {}
            case "approval":
                return self.ask(_text(step["approval"], env), path), {}
            case "steps":
                return self.sequence(step["steps"], env, path, policy)
            case "workflow":
                return self.workflow(step["workflow"], _filled(step["inputs"], env), path), {}
            case "when":
                key = "then" if _holds(step["when"], env) else "otherwise"
                return self.sequence(step[key], env, f"{path}.{key}", policy) if key in step else (None, {})
            case "loop":
                for number in range(1, step["max_rounds"] + 1):
                    value, bound = self.sequence(step["loop"], env | {"round": number}, f"{path}[{number}]", policy)
                    if "until" in step and _holds(step["until"], env | bound | {"round": number, "result": value}):
                        break
                    env = env | {"result": value}
                return value, bound
            case "parallel":
                branches = [(child, at, env, path, policy) for at, child in enumerate(step["parallel"])]
                found = self.at_once(self.step, branches, "collect")
                return [value for value, _ in found], {k: v for _, bound in found for k, v in bound.items()}
        items = enumerate(_filled(step["map"], env))
        branches = [(step["each"], env | {step["item"]: it, "index": at}, f"{path}[{at}]", policy) for at, it in items]
        values = [value for value, _ in self.at_once(self.sequence, branches, step["reduce"])]
        if step["reduce"] == "collect":
            return values, {}
        return max(values, key=values.count if step["reduce"] == "majority" else lambda _: 0, default=None), {}

    def at_once(self, run, branches, reduce):
        """The branches that succeed."""
        found, failures, start = [], [], len(self.steps)
        for arguments in branches:
            since, unneeded = len(self.steps), found and reduce == "first_success"
            try:
                found.append(run(*arguments))
            except _Failure as failure:
                failures.append(failure)
            if unneeded:
                self.optional.update([*self.steps][since:])
        if failures and reduce == "collect":
            self.optional.update([*self.steps][start:])
            raise _Failure({cause for failure in failures for cause in failure.causes})
        if failures and not found:
            raise failures[0]
        return found

    def call(self, name, tag, seen, path, tries):
        answer = answer_of(name, tag, seen)
        self.calls[path] = [json.dumps([tag, seen], sort_keys=True)] * (tries if answer is None else 1)
        if answer is None:
            raise _Failure({(path, "boom")})
        return answer

    def ask(self, asked, path):
        if not approves(asked):
            raise _Failure({(path, "approval_rejected")})
        return {"approved": True, "by": "rule", "reason": ""}


def _filled(value, env):
    if isinstance(value, dict):
        return {key: _filled(each, env) for key, each in value.items()}
    if isinstance(value, list):
        return [_filled(each, env) for each in value]
    return env.get(value[2:-2]) if str(value).startswith("{{") else value


def _text(template, env):
    head, name = template.removesuffix("}}").split("{{")
    value = env.get(name)
    return head + (value if isinstance(value, str) else "" if value is None else json.dumps(value))


def _holds(condition, env):
    name, operator, literal = condition.split()
    return (env.get(name) == json.loads(literal)) == (operator == "==")
