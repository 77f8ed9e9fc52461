from par_host import Host, Workflow, WorkflowStep


async def test_half_a_surrogate_pair_does_not_make_a_run_conflict_with_itself():
    done = []

    async def note(text: str) -> None:
        done.append(text)

    workflow = Workflow(name="w", steps=[WorkflowStep(id="a", tool="note", args={"text": "{{text}}"})])
    async with Host.from_dict({"services": {"session_storage": {"use": "memory"}}}) as host:
        host.tools.register(note)
        for _ in range(2):
            assert (await host.workflows.run(workflow, {"text": "cut \ud83d"}, run_id="r")).status == "completed"
    assert done == ["cut \ufffd"]
