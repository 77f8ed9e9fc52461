"""The model and the tools behind the inspector's tests. The last word of a message says what the model does."""

import asyncio
from pathlib import Path

from par_host import ParError, TextDelta, plugin
from par_host.testing import ScriptedModel


class Model:
    async def complete(self, request):
        return await ScriptedModel(self._reply).complete(request)

    async def _reply(self, request):
        last = request.messages[-1]
        if last.role == "tool":
            return f"The tool said {last.text}"
        match last.text.split()[-1]:
            case "slowly":
                request.emit(TextDelta("<b>So far</b>"))
                while not Path(last.text.split()[0]).exists():
                    await asyncio.sleep(0.02)
            case "lookup":
                return ScriptedModel.call("lookup", key=last.text)
            case "refund":
                return ScriptedModel.call("refund", order=2**60 + 1, amount=500)
            case "break":
                raise ParError("The model broke.", remedy="Mend it.")
        return f"Heard {sum(message.role == 'user' for message in request.messages)}: {last.text}"


@plugin
def model(ctx):
    return Model()


@plugin(requires=["tools"])
def tools(ctx):
    @ctx.tools.register
    async def lookup(key: str) -> str:
        """Look something up."""
        return f"Found {key}"

    @ctx.tools.register(approval=True)
    async def refund(order: int, amount: int) -> str:
        """Pay an order back."""
        return f"Sent {amount} for {order}."

    @ctx.tools.register
    async def hang() -> str:
        """Begin, and never end."""
        Path("hanging").touch()
        await asyncio.Event().wait()
