"""The SDK's results, in this host's terms."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from par_host import Image, ToolResult

MAX_PAGES = 1000


async def pages(fetch: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
    items, cursor = [], None
    for _ in range(MAX_PAGES):
        page = await fetch(cursor=cursor)
        items += getattr(page, field)
        if not page.next_cursor or page.next_cursor == cursor:
            return items
        cursor = page.next_cursor
    raise ValueError(f"its list of {field} is over the limit of {MAX_PAGES} pages")


def tool_result(result: Any) -> ToolResult:
    texts = [_text(block) for block in result.content]
    if result.structured_content is not None and not any(block.type == "text" for block in result.content):
        texts.append(json.dumps(result.structured_content, ensure_ascii=False, separators=(",", ":")))
    return ToolResult("\n".join(texts), result.is_error, "tool_failed" if result.is_error else None)


def part(block: Any) -> str | Image:
    return Image(f"data:{block.mime_type};base64,{block.data}") if block.type == "image" else _text(block)


def _text(block: Any) -> str:
    if block.type == "resource_link":
        return f"[Resource {block.name}: {block.uri}]"
    inner = block.resource if block.type == "resource" else block
    text = getattr(inner, "text", None)
    return text if isinstance(text, str) else f"[{inner.mime_type or 'Binary'} content is not shown.]"
