"""A task's work as a workflow run."""

from typing import Any

from par_host import Context, ParError, Task, Workflow, WorkflowService, WorkflowStep


def workflows_of(ctx: Context) -> WorkflowService:
    if ctx.workflows is None:
        message = "Tasks cannot run without the workflows service."
        raise ParError(message, category="unsupported", remedy="Enable [services.workflows].")
    return ctx.workflows


def plan(workflows: WorkflowService, task: Task) -> tuple[Workflow, dict[str, Any]]:
    """A definition and its inputs. The task's text travels in these, where nothing is taken for a template."""
    if task.workflow is not None:
        workflow = workflows.get(task.workflow)
        if task.timeout is not None:
            workflow = workflow.model_copy(update={"timeout": min(task.timeout, workflow.timeout or task.timeout)})
        return workflow, task.inputs
    keys: dict[str, Any] = task.model_dump(include={"agent", "tool", "roles", "timeout"}, exclude_defaults=True)
    inputs: dict[str, Any]
    if task.approval is not None:
        keys["approval"], inputs = "{{question}}", {"question": task.approval}
    elif task.agent is not None:
        keys["prompt"], inputs = "{{prompt}}", {"prompt": task.prompt}
    else:
        keys["args"] = {name: f"{{{{arg{number}}}}}" for number, name in enumerate(sorted(task.args))}
        inputs = {f"arg{number}": task.args[name] for number, name in enumerate(sorted(task.args))}
    if task.retries:
        keys |= {"retries": task.retries, "retry_delay": task.retry_delay}
    return Workflow(name="task", steps=[WorkflowStep(id=task.kind, **keys)]), inputs


async def check(workflows: WorkflowService, task: Task) -> None:
    """Raise what would keep this host from starting it."""
    workflow = plan(workflows, task)[0]
    if task.workflow is not None:  # as a sub-workflow, so that the names of its inputs are checked too
        step = WorkflowStep(id="workflow", workflow=task.workflow, inputs=dict.fromkeys(task.inputs, ""))
        workflow = Workflow(name=f"task-{task.workflow}"[:64], steps=[step])
    if faults := await workflows.check(workflow):
        fault, ours = faults[0], f"Workflow {workflow.name!r}, step {task.kind!r}: "
        raise ParError(fault.message.removeprefix(ours), category=fault.category, code=fault.code, remedy=fault.remedy)
