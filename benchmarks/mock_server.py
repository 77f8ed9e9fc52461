"""A Chat Completions server on loopback that prints its port. It calls the tool `find_order`, then answers."""

import asyncio
import json
from contextlib import suppress

CALL = {"id": "call_1", "type": "function", "function": {"name": "find_order", "arguments": '{"number": 1042}'}}
ANSWER = "<think>The order has left the warehouse.</think>Order 1042 has shipped, and should arrive on Friday."


def respond(body: bytes) -> bytes:
    if json.loads(body)["messages"][-1]["role"] == "tool":
        choice = {"message": {"role": "assistant", "content": ANSWER}, "finish_reason": "stop"}
    else:
        choice = {"message": {"role": "assistant", "tool_calls": [CALL]}, "finish_reason": "tool_calls"}
    usage = {"prompt_tokens": len(body) // 4, "completion_tokens": 20}
    text = json.dumps({"choices": [{"index": 0, **choice}], "usage": usage}).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(text), text)


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(head.partition(b"content-length:")[2].split()[0])
            writer.write(respond(await reader.readexactly(length)))
    writer.close()


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
