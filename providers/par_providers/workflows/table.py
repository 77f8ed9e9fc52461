"""What an engine declares as its `entries`, so that a faulty table is reported with its file before anything starts."""

from pydantic import ValidationError, model_validator
from pydantic_core import InitErrorDetails

from par_host import ParError, Workflow


class WorkflowTable(Workflow):
    """A workflow. Its output is its last step's result."""

    @model_validator(mode="after")  # type: ignore[misc]
    def _is_sound(self) -> Workflow:
        from par_providers.workflows.checking import definition_faults  # only a host with a workflow loads it

        if faults := definition_faults(self):
            raise ValidationError.from_exception_data("Workflow", [_as_line(fault) for fault in faults])
        return Workflow.model_construct(self.model_fields_set, **dict(self))  # equal to its like in Python


def _as_line(fault: ParError) -> InitErrorDetails:
    key = "on_failure" if fault.details["step"].startswith("on_failure.") else "steps"
    return InitErrorDetails(type="value_error", loc=(key,), input=None, ctx={"error": str(fault)})
