"""A `WantedReply` in the ways in which servers word Chat Completions, for `ModelProviderContract`."""

import json
from dataclasses import replace
from html import escape
from itertools import chain, zip_longest

from support import model_server as wire

RICH = {"state", "citations", "cache_write_tokens"}
FILES = {"pdf", "audio"}
LABELS = {"provider_code", "param", "insufficient_quota", "tool_use_failed"}
DIALECTS = {
    "": {"web_search"},
    "openrouter": set(),
    "gemini": {*RICH, *(LABELS - {"tool_use_failed"}), "web_search", "second_image", "status", "error_words"},
    "deepseek": {*RICH, *FILES, "web_search"},
    "mistral": {*RICH, "reasoning_echo", "web_search"},
    "interleaved": {"web_search", "provider_code", "status"},
    "repetitive": {"web_search", "call_ids", *LABELS},
    "bare": {"web_search", "call_ids", "late_errors", *LABELS},
    "one_event": {"web_search", "text_deltas", "late_errors", *LABELS},
}
"""What each lacks. The last four are no vendor's, and gather the habits of small servers and proxies."""
# One dialect is enough for what the status and the headers say.
DIALECTS |= {
    name: {*lacks, "retry_headers", "conflict", "redirect", "no_path"} for name, lacks in DIALECTS.items() if name
}
VENDORS = "openrouter", "gemini", "deepseek", "mistral"
AS_FINISH = {("gemini", "tool_use_failed"): "function_call_filter: MALFORMED_FUNCTION_CALL"}
AS_FINISH |= {("gemini", "server_error"): "error"}
USUAL_LABELS = {"rate_limit": "rate_limit_error", "unauthorized": "invalid_api_key", "server_error": "api_error"}


def chat_answer(reply, body):
    """A dict for a plain request, and a list of events for a streamed one."""
    if "response_format" in body and not body["response_format"]["json_schema"].get("strict"):
        reply = replace(reply, text="A model need not obey a schema that is not strict.")
    message, usage = _message(reply), _usage(reply)
    choice = {"index": 0, "message": message, "finish_reason": _finish(reply)}
    whole = {"choices": [] if reply.failure == "no_answer" else [choice], "usage": usage}
    if not body.get("stream"):
        return whole
    if reply.failure == "no_answer":
        return ["[DONE]"]
    if reply.dialect == "one_event" and not reply.failure:
        return [whole]
    events = [wire.delta(**each) for each in _deltas(reply, message)] + [wire.finish(_finish(reply))]
    if reply.dialect == "repetitive" and _finish(reply) == "stop":
        events.pop()
    if reply.dialect == "interleaved":  # It also sends a second answer, and ends each once more.
        events[1:1] = [{"choices": [{"index": 1, "delta": {"content": "Another answer."}}]}]
        events += [wire.finish("stop")]
    if reply.dialect == "mistral" or body.get("stream_options", {}).get("include_usage"):
        events += [{"choices": [], "usage": usage}]
    return events if reply.dialect == "bare" else [*events, "[DONE]"]


def _finish(reply):
    if reply.failure == "unknown_finish":
        return "bored"
    if (reply.dialect, reply.failure) in AS_FINISH:
        return AS_FINISH[reply.dialect, reply.failure]
    if reply.finish == "refusal":
        return "content_filter" if reply.dialect else "stop"
    own = {("gemini", "tool_calls"): "STOP", ("mistral", "length"): "model_length", ("bare", "stop"): "eos"}
    return own.get((reply.dialect, reply.finish), reply.finish)


def _usage(reply):
    usage = reply.usage
    if not usage.total_tokens:
        return {} if reply.dialect else {"prompt_tokens": None, "completion_tokens": None}
    counts = {"prompt_tokens": usage.input_tokens, "completion_tokens": usage.output_tokens}
    if not all(counts.values()):
        return {name: count for name, count in counts.items() if count}
    counts |= {} if reply.dialect == "bare" else {"total_tokens": usage.total_tokens}
    if reply.dialect == "gemini":
        counts["completion_tokens"] -= usage.reasoning_tokens
    else:
        counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    if reply.dialect == "deepseek":
        return counts | {"prompt_cache_hit_tokens": usage.cache_read_tokens}
    cached = {"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return counts | {"prompt_tokens_details": cached}


def _message(reply):
    is_refusal = reply.finish == "refusal" and not reply.dialect
    message = {"role": "assistant", "refusal" if is_refusal else "content": reply.text, **_thought(reply)}
    if reply.dialect == "mistral":
        message["content"] = [_thinking(reply.reasoning), {"type": "text", "text": reply.text}]
    for cited in reply.citations:
        start = reply.text.index(cited.text)
        source = {"url": cited.url, "title": cited.title, "start_index": start, "end_index": start + len(cited.text)}
        message.setdefault("annotations", []).append({"type": "url_citation", "url_citation": source})
    for number, call in enumerate(reply.tool_calls):
        arguments = call.arguments
        if arguments == "{}":
            arguments = {"": "", "mistral": None, "deepseek": "null"}.get(reply.dialect, arguments)
        elif reply.dialect == "mistral" and arguments.endswith("}"):
            arguments = json.loads(arguments)
        made = wire.call(
            call.name, arguments, {"bare": None, "repetitive": "same"}.get(reply.dialect, call.provider_id)
        )
        message.setdefault("tool_calls", []).append(made | _signed(reply, number))
    return message


def _thought(reply):
    if not reply.reasoning or reply.dialect == "mistral":
        return {}
    if reply.dialect != "openrouter":
        return {"reasoning" if reply.dialect == "one_event" else "reasoning_content": reply.reasoning}
    first = {"type": "reasoning.text", "index": 0, "text": reply.reasoning, "signature": reply.state}
    others = {"type": "reasoning.text", "index": 1, "text": "So."}, {"type": "reasoning.encrypted", "index": 1}
    return {"reasoning": reply.reasoning, "reasoning_details": [first, *others]}


def _signed(reply, number):
    is_signed = reply.state and number == 1 and reply.dialect != "openrouter"
    return {"extra_content": {"signature": reply.state}} if is_signed else {}


def _thinking(text):
    return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}


def _halves(text):
    return [text[:5], text[5:]]


def _deltas(reply, message):
    yield {"role": "assistant"}
    if reply.dialect == "mistral":
        yield from ({"content": [_thinking(piece)]} for piece in _halves(reply.reasoning))
        message = {**message, "content": reply.text}
    for key in "reasoning_content", "reasoning", "refusal", "content":
        text = message.get(key, "")
        yield from ({key: piece} for piece in [*text[:3], text[3:]] if piece)
    if details := message.get("reasoning_details"):
        head = {"type": "reasoning.text", "index": 0}
        pieces = [{**head, "text": piece, "signature": ""} for piece in ("", *_halves(reply.reasoning))]
        yield from (
            {"reasoning_details": [each]} for each in [*pieces, {**head, "signature": reply.state}, *details[1:]]
        )
    yield from ({"annotations": [each]} for each in message.get("annotations", ()))
    calls = [_fragments(reply.dialect, *each) for each in enumerate(message.get("tool_calls", ()))]
    for fragment in filter(None, chain(*(zip_longest(*calls) if reply.dialect == "interleaved" else calls))):
        yield {"tool_calls": [fragment]}


def _fragments(dialect, index, call):
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if dialect in ("gemini", "mistral") or arguments in (None, "null"):
        return [call]

    def named(name, arguments):
        return {**call, "function": {"name": name, "arguments": arguments}}

    rest = [{"function": {"arguments": piece}} for piece in _halves(arguments)]
    if dialect == "repetitive":
        return [{"index": 0, **named(name, piece)} for piece in _halves(arguments)]
    if dialect == "bare":
        return [named(name, ""), *rest]
    if dialect == "deepseek":
        return [{"index": index, **named(name, "")}, *[{"id": call["id"], **each} for each in rest]]
    heads = [named(name[:4], ""), {"function": {"name": name[4:]}}] if dialect == "interleaved" else [named(name, "")]
    return [{"index": index, **each} for each in (*heads, *rest)]


def _refusal(reply):
    """The body of an error, as JSON data or as text."""
    error = reply.error["error"]
    words, label, param = error["message"], error["type"], error.get("param")
    words = words.replace("max_tokens", "max_completion_tokens") if not reply.dialect else words
    match reply.dialect:
        case "gemini":
            return [{"error": {"code": reply.status, "message": words, "status": "FAILED"}}]
        case "mistral":
            return {"object": "error", "message": words, "type": label, "param": param, "status": reply.status}
        case "openrouter":
            inner = {"code": label, "message": words, "param": param, "status": reply.status}
            return {"choices": [{"error": inner}]} if reply.late else {"error": inner}
        case "deepseek":
            return {"error": {"details": {"error_code": label}, "detail": words, "param": param, "type": reply.status}}
        case "interleaved":
            usual = USUAL_LABELS.get(label, "invalid_request_error") if reply.late else label
            words = f"Bad image input. {words}" if label == "image" else words
            return {"error": {"type": usual, "message": words, "param": param}}
        case "repetitive":
            return {"type": "error", "error": words, "code": reply.status}
        case "bare":
            page = "<title>{}</title><p>Try later.</p>" if reply.status >= 500 else "<body><p>{}</p></body>"
            return f"<html>{page.format(escape(words))}</html>"
        case "one_event":
            return words
    return reply.error


def _mind_the_echo(reply, body):
    """A server reads what it issued only in the fields where it put it."""
    for message in body["messages"]:
        if message["role"] == "assistant" and reply.reasoning and reply.reasoning in json.dumps(message):
            assert message.items() >= _thought(reply).items(), message
            for number, call in enumerate(message["tool_calls"] if reply.state else ()):
                assert call.get("extra_content") == _signed(reply, number).get("extra_content"), message


def http_reply(reply, body):
    _mind_the_echo(reply, body)
    assert (reply.dialect, body.get("reasoning_effort")) != ("deepseek", "none"), "It has `thinking` for that."
    if reply.failure == "hang":
        return wire.Reply(status=None, end="hang")
    made = chat_answer(reply, body)
    headers = {name: value for name, value in reply.headers.items() if reply.dialect or name != "x-request-id"}
    if reply.status != 200 and (reply.dialect, reply.failure) not in AS_FINISH:
        status = (
            500 if (reply.dialect, reply.failure) == ("interleaved", "image") else reply.status
        )  # as llama.cpp does
        said = _refusal(reply)
        if not reply.late or isinstance(made, dict):
            data = said if isinstance(said, str) else json.dumps(said)
            return wire.Reply([data.encode()], 200 if reply.late else status, headers)
        name = b"event: error\n" * (reply.dialect == "gemini")
        made = [*made[:2], b"%bdata: %b\n\n" % (name, json.dumps(said).encode()), *made[2:]]
    if isinstance(made, dict):
        whole = wire.plain(made)
    else:
        made = [wire.DONE if each == "[DONE]" else each for each in made]
        whole = wire.stream(
            *[b"event: ping\ndata: alive \xff\n\n"] * (reply.dialect == "interleaved"), *made, done=False
        )
    whole.headers |= headers
    if reply.failure == "garbled":
        whole.pieces = [whole.pieces[0][:-9]] if isinstance(made, dict) else [b'data: {"dam\n\n', *whole.pieces]
    if reply.failure == "broken_stream":
        whole.pieces, whole.end = [b"".join(whole.pieces)[:90]], "cut"
    return whole
