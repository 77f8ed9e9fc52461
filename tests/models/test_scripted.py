import subprocess
import sys

import pytest

from par_host import CompositionError, Message, ModelResponse, ParError, Usage
from par_host.testing import ScriptedModel
from support.model_calls import calling, user

add = ScriptedModel.call("add", a=1, tool=2)


async def test_every_kind_of_step():
    async def later(request):
        return request.messages[-1].text.upper()

    whole = ModelResponse(Message("assistant", ("cut",)), "length", Usage(1, 2))
    model = ScriptedModel(" a  b\n", add, ["Both.", add, add], whole, later, lambda _: add, ParError("No.", code="no"))
    async with calling(instances={"providers.mock": model}) as ask:
        assert (await ask(stream=True)).message.text == " a  b\n"
        assert ask.shown() == [" ", "a  ", "b\n"]
        one = await ask()
        assert (one.finish, one.message.tool_calls[0].arguments) == ("tool_calls", '{"a": 1, "tool": 2}')
        both = (await ask()).message
        assert (both.text, len({call.id for call in both.tool_calls})) == ("Both.", 2)
        assert (await ask()).usage == Usage(1, 2)
        assert (await ask(user("loud"))).message.text == "LOUD"
        assert (await ask()).finish == "tool_calls"
        assert (await ask.failure()).code == "no"
        assert len(ask.events) == 3
    assert model.requests[4].messages == (user("loud"),)
    model.assert_done()


async def test_unused_steps_and_surplus_calls_fail():
    model = ScriptedModel(7)
    with pytest.raises(AssertionError, match="got 0 call"):
        model.assert_done()
    async with calling(retry={}, instances={"providers.mock": model}) as ask:
        assert (await ask.failure()).code == "invalid_script"
        assert (await ask.failure()).code == "script_exhausted"
    with pytest.raises(AssertionError, match="got 2 call"):
        model.assert_done()


async def test_mock_plays_its_replies_once_or_in_a_cycle():
    replies = ["one", ["Adding.", {"tool": "add", "arguments": {"a": 1}}, {"tool": "now"}]]
    async with calling({"mock": {"replies": replies}}) as ask:
        assert (await ask()).message.text == "one"
        message = (await ask()).message
        assert message.text == "Adding."
        assert [(c.name, c.arguments) for c in message.tool_calls] == [("add", '{"a": 1}'), ("now", "{}")]
        assert "repeat = true" in (await ask.failure()).remedy
    async with calling({"mock": {"replies": ["a", "b"], "repeat": True}}) as ask:
        assert [(await ask()).message.text for _ in range(3)] == ["a", "b", "a"]


async def test_mock_echoes_the_person():
    async with calling({"mock": {}}) as ask:
        response = await ask(user("first"), user("last"), Message("user", ("injected",), source="skills"))
    assert response.message.text == "last"


@pytest.mark.parametrize("reply", [{"tol": "add"}, {"arguments": {}}, 5])
async def test_a_wrong_reply_is_one_fault(reply):
    with pytest.raises(CompositionError) as caught:
        async with calling({"mock": {"replies": [reply]}}):
            pass
    assert len(caught.value.faults) == 1


def test_importing_is_light():
    imports = "par_host.testing, par_providers.models.mock, par_providers.models.openai, par_plugins.retry"
    code = f"import sys, {imports}; print(*{{'pytest', 'httpx'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""
