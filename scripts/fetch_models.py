"""Download the models that the `real` tests use, and convert the local ones, unless the caches have them."""

import asyncio

from par_host import Host, Message, ModelRequest


async def main():
    composition = {
        "providers": {"local": {"threads": 1}, "onnx": {}},
        "services": {"session_storage": {"use": "memory"}},
    }
    async with Host.from_dict(composition) as host:
        await host.providers.embed("onnx/all-MiniLM-L6-v2", ["a"])
        for model in ("local/HuggingFaceTB/SmolLM2-135M-Instruct", "local/default"):
            await host.providers.complete(ModelRequest(model, [Message("user", ("a",))], settings={"max_tokens": 1}))


asyncio.run(main())
