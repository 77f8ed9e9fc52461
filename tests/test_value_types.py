"""The services' value types behave as plain dataclasses do."""

import dataclasses
import pickle

import pytest

from par_host import ListConversations, ListSessions, RunContext, SessionInfo, SessionStats, TextDelta, TraceLineage


def test_they_compare_by_class_and_fields():
    assert ListSessions(limit=1) == ListSessions(limit=1) != ListSessions(limit=2)
    assert ListSessions() != ListConversations()
    assert TextDelta("a") != "a"
    assert RunContext(id="r", call_id="one") == RunContext(id="r", call_id="two")


def test_only_the_frozen_have_a_hash():
    info = SessionInfo("s", "default", "conversation", "", None, None, None, 0, 0, None, None, 0, SessionStats())
    pinned = dataclasses.replace(info, metadata={"pinned": True})
    assert hash(info) == hash(pinned)
    assert len({info, pinned, pickle.loads(pickle.dumps(info))}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.title = "new"
    with pytest.raises(TypeError, match="unhashable"):
        hash(TextDelta("a"))


def test_a_repr_leaves_out_hidden_fields_and_survives_a_cycle():
    assert repr(TraceLineage("s")) == "TraceLineage(session_id='s', scope='default')"
    run = RunContext(deps="a secret")
    run.options = {"run": run}
    assert "options={'run': ...}" in repr(run)
    assert "a secret" not in repr(run)
