"""The limits in docs/deploying.md have the values that the code has."""

import ast
import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
UNITS = {"MiB": 2**20, "GiB": 2**30}

# For a fixed limit, each `place:name` is a constant or a bounded field, in a module or package of that name.
SOURCES = {
    "A TOML or .env file": "environment:MAX_FILE_BYTES environment:MAX_DEPTH",
    "An attachment": "services/files:MAX_BYTES",
    "Files that steer a turn in another process": "live:_MAX_FILE_BYTES",
    "A response, decompressed": "toolkit:MAX_RESPONSE_BYTES",
    "An output schema in strict form": "toolkit:_MAX_NODES",
    "Pauses in one anthropic answer": "anthropic:_MAX_PAUSES",
    "A local chat template": "local:_TEMPLATE_LIMIT",
    "One embedding request": "model_registry:BATCH model_registry:BATCH_CHARACTERS",
    "Tries of an embedding request": "model_registry:ATTEMPTS model_registry:LONGEST_WAIT",
    "A call's arguments": "tools:MAX_DEPTH",
    "Cleanup of a cancelled async tool": "tools:GRACE",
    "An approval webhook's reply": "approval_webhook:MAX_REPLY_BYTES",
    "An MCP message": "mcp:MAX_MESSAGE_BYTES",
    "An MCP list": "mcp:MAX_PAGES",
    "A remote agent's reply": "a2a:MAX_REPLY_BYTES",
    "An mcpServers file": "mcp:MAX_FILE_BYTES",
    "A skill's file, or a bundled one": "skills:MAX_BYTES",
    "A skill's front matter": "skills:MAX_FRONT_MATTER",
    "Bundled files that load_skill names": "skills:MAX_LISTED",
    "A calculator expression": "arithmetic:MAX_LENGTH arithmetic:MAX_DEPTH arithmetic:MAX_DIGITS",
    "The text of json_format": "basic_tools:MAX_JSON_LENGTH basic_tools:MAX_JSON_DEPTH",
    "A web tool's redirects": "web_tools:MAX_REDIRECTS",
    "A path for a file tool or bash": "toolkit:MAX_PATH",
    "A file that is read or written": "file_tools:MAX_BYTES",
    "A file tool's output": "file_tools:MAX_OUTPUT file_tools:MAX_LINE",
    "Results of ls, and of find or grep": "file_tools:MAX_ENTRIES file_tools:MAX_RESULTS",
    "A file search's pattern": "file_tools:Pattern",
    "A file search's time": "file_tools:SECONDS",
    "A pattern's time on one line": "file_tools:STALL_SECONDS",
    "Edits in one call": "file_tools:edits",
    "A bash command": "bash:argv bash:MAX_CHARACTERS",
    "Its timeout": "bash:timeout",
    "Each of its output streams": "bash:MAX_BYTES bash:MAX_LINES",
    "An event, as UTF-8 JSON": "sessions:MAX_RECORD_BYTES",
    "An event's data": "sessions:MAX_DEPTH",
    "The wait for another process's SQLite write": "toolkit:BUSY_SECONDS",
    "Files that a jsonl listing remembers": "jsonl:REMEMBERED",
    "One write to PostgreSQL, such as a fork": "postgres:MAX_COMMIT_BYTES",
    "A page of a query": "queries:MAX_LIMIT",
    "The text of a session search": "queries:MAX_TEXT",
    "The wait for another process to build the index": "queries:WAIT_SECONDS",
    "A file to replay": "replay:MAX_BYTES",
    "A replay's diff": "replay:MAX_LINES",
    "A memory's content, or a query": "memory:MAX_CONTENT",
    "Its metadata, as JSON": "memory:MAX_METADATA memory:MAX_DEPTH",
    "Its summary or source": "memory:MAX_FIELD",
    "Its id, collection and categories": "memory:MAX_CATEGORIES",
    "Its words, on PostgreSQL": "memory:_TSVECTOR_BYTES",
    "The limit of search, and of list": "memory:MAX_FOUND memory:MAX_LISTED",
    "A text that is embedded": "memory:MAX_EMBEDDED",
    "What a search reads of a query": "memory:QUERY_READ memory:MAX_TERMS",
    "Keyword matches that SQLite scores": "memory:SCORED",
    "Vectors cached in a process": "memory:CACHE_BYTES",
    "remember_memory": "memory_tools:MAX_RECALLED memory_tools:summary",
    "A memory tool's query and limit": "memory_tools:MAX_QUERY memory_tools:Limit",
    "What search_history considers": "memory_tools:MAX_WORDS memory_tools:SESSIONS_PER_WORD",
    "The growth of a DOCX, PPTX or XLSX when unpacked": "archives:MAX_GROWTH",
    "A Markdown file's front matter": "markdown:MAX_FRONT_MATTER",
    "The highest limit of passages for a run": "documents:limit",
    "Input that inject searches for": "documents:_LONGEST_QUERY",
    "Steps within steps, counting sub-workflows": "workflows/checking:MAX_DEPTH",
    "Tables and lists in a definition": "workflow_definition:_MAX_NESTING",
    "A condition": "conditions:MAX_TOKENS conditions:MAX_DEPTH",
    "A loop's max_rounds": "workflow_definition:max_rounds",
    "The retries of a step or task": "workflow_definition:retries task_values:retries",
    "A workflow's highest max_concurrency": "workflow_definition:max_concurrency",
    "Items of a map": "workflows:MAX_ITEMS",
    "Runs that wait in a map or a parallel step, kept in memory": "workflows:CACHED_RUNS",
    "Text from one template": "templates:MAX_TEXT",
    "A tool's result": "json_data:_MAX_DEPTH json_data:MAX_YIELDED",
    "A task's dependencies": "task_values:depends_on",
    "Callers whose rate is remembered": "server:MAX_CALLERS",
    "A page of a list": "server:PAGE_BYTES",
    "A JWKS": "server:MAX_KEYS_BYTES server:FETCH_SECONDS",
    "Parts of a run's input": "server:input",
    "A decision's reason": "server:reason",
    "Messages in a chat request": "server:MAX_MESSAGES",
    "Text that a chat client has not read": "server:MAX_UNSENT",
    "Chat replies that are remembered": "server:REMEMBERED",
    "Time in which an SDK's own retry is recognised": "server:RETRY_WINDOW",
    "A scope's latest conversations in which another process looks for that retry's first try": "server:SEARCHED",
    "Conversations that are compared with a chat's history": "server:COMPARED",
    "Standard input as a prompt": "standard_input:MAX_BYTES",
    "A line of par sessions import": "commands:MAX_LINE",
}


def rows():
    """The figures of each row's limit, by its first cell without the markup."""
    found = {}
    for line in (ROOT / "docs/deploying.md").read_text("utf-8").partition("\n## Limits\n")[2].splitlines():
        if line.startswith("| "):
            what, limit = (cell.strip() for cell in line.split("|")[1:3])
            numbers = re.findall(r"(\d+(?:,\d{3})*)(?: ([MG]iB))?", limit.partition(". ")[0])
            figures = {int(digits.replace(",", "")) * UNITS.get(unit, 1) for digits, unit in numbers}
            found[what.replace("`", "")] = figures
    return found


@cache
def modules():
    paths = (path for folder in ("par_host", "plugins", "providers") for path in (ROOT / folder).rglob("*.py"))
    return {f"/{path.relative_to(ROOT).with_suffix('').as_posix()}/": path.read_text("utf-8") for path in paths}


@cache
def definitions(module):
    """Each name that a module assigns or annotates, with its expression. Parsing needs no extra, unlike importing."""
    found = []
    for node in ast.walk(ast.parse(modules()[module])):
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                found.append((name, value))
        match node:
            case ast.AnnAssign(ast.Name(name), annotation) | ast.arg(name, ast.expr() as annotation):
                found.append((name, annotation))
    return found


def values(source):
    place, name = source.split(":")
    likely = [module for module, text in modules().items() if f"/{place}/" in module and name in text]
    found = set()
    for expression in (each for module in likely for defined, each in definitions(module) if defined == name):
        bounds = [node.value for node in ast.walk(expression) if getattr(node, "arg", "") in ("le", "max_length")]
        for text in map(ast.unparse, [expression] if name.isupper() else bounds):
            if re.fullmatch(r"[\d.*< ]+", text):
                found.add(eval(text))
    return found


def defaults():
    """From the reference, which another test holds against the configs."""
    found = {}
    for table, body in re.findall(
        r"^### `\[(.+?)\]`(.*?)(?=^###)", (ROOT / "docs/reference.md").read_text("utf-8"), re.M | re.S
    ):
        for key, default in re.findall(r"^\| `(\w+)` \| \w+ \| `([\d.]+)` ", body, re.M):
            found.setdefault(f"{table}.{key}", set()).add(float(default))
    return found


def test_fixed_limits_are_the_codes():
    stated = rows()
    sources = [(what, source, values(source)) for what, names in SOURCES.items() for source in names.split()]
    assert [(what, source, found) for what, source, found in sources if not found or found - stated[what]] == []


def test_limits_with_a_key_are_its_default():
    known = defaults()
    stated = {key: figures for key, figures in rows().items() if re.fullmatch(r"\w+\.\S+", key)}
    assert stated
    assert [(key, known.get(key)) for key, figures in stated.items() if figures != known.get(key)] == []
