"""A Chat Completions server on loopback that prints its port. It calls the tool `find_order`, then answers.

A streamed request gets `WORDS` words instead, one every `PACE` seconds.
"""

import asyncio
import json
from contextlib import suppress

CALL = {"id": "call_1", "type": "function", "function": {"name": "find_order", "arguments": '{"number": 1042}'}}
ANSWER = "<think>The order has left the warehouse.</think>Order 1042 has shipped, and should arrive on Friday."
WORDS, PACE = 100, 0.1


def respond(body: bytes) -> bytes:
    if json.loads(body)["messages"][-1]["role"] == "tool":
        choice = {"message": {"role": "assistant", "content": ANSWER}, "finish_reason": "stop"}
    else:
        choice = {"message": {"role": "assistant", "tool_calls": [CALL]}, "finish_reason": "tool_calls"}
    usage = {"prompt_tokens": len(body) // 4, "completion_tokens": 20}
    text = json.dumps({"choices": [{"index": 0, **choice}], "usage": usage}).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(text), text)


async def stream(writer: asyncio.StreamWriter) -> None:
    def send(data: str) -> None:
        writer.write(b"%x\r\ndata: %s\n\n\r\n" % (len(data) + 8, data.encode()))

    writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
    for number in range(WORDS):
        send(json.dumps({"choices": [{"index": 0, "delta": {"content": f"word{number} "}}]}))
        await writer.drain()
        await asyncio.sleep(PACE)
    usage = {"prompt_tokens": 10, "completion_tokens": WORDS}
    send(json.dumps({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": usage}))
    send("[DONE]")
    writer.write(b"0\r\n\r\n")


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(head.partition(b"content-length:")[2].split()[0])
            body = await reader.readexactly(length)
            if json.loads(body).get("stream"):
                await stream(writer)
            else:
                writer.write(respond(body))
    writer.close()


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
