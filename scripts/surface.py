#!/usr/bin/env python3
"""Print the public surface: all that a program written against a release may rely on.

usage: python scripts/surface.py [--write]

--write saves it as tests/surface/released.txt, which the tests hold every later change against.
A line is `name: fact, fact`. Annotations are left out, since Python versions print them differently, and so are
defaults that are no plain data.
"""

import argparse
import ast
import asyncio
import importlib
import inspect
import json
import pkgutil
import re
import sys
import textwrap
import typing
from pathlib import Path
from types import SimpleNamespace

import httpx
from pydantic import BaseModel

import par_host
import par_host_pytest
from par_host import cli, testing, toolkit
from par_host.services import PROTOCOLS
from par_host.services.hooks import HOOKS

RELEASED = Path(__file__).parent.parent / "tests" / "surface" / "released.txt"
MADE_BY_THE_HOST = {"Context", "Hooks", "Host", "InstalledPlugin", "Mount"}  # their constructors are private
SPECIAL = {f"__{name}__" for name in re.findall(r"\w+", "aenter aexit aiter anext await call getitem iter len")}
REQUIRED = "required"


def breaks(released, current):
    """A sentence for each way in which the lines of `current` fail a program written against those of `released`."""
    old, new = _parsed(released), _parsed(current)
    found = []
    for name, facts in old.items():
        if name in new:
            found += [f"{name} is no longer: {fact}" for fact in sorted(facts - new[name] - {REQUIRED})]
        else:
            found.append(f"{name} is gone")
    for name, facts in new.items():
        owner = re.sub(r"(\(.*\)|[. ][^. (]+)$", "", name)
        if REQUIRED in facts - old.get(name, set()) and owner in old:
            found.append(f"{name} is newly required")
    return found


def _parsed(lines):
    return {name: set(facts.split(", ")) for name, _, facts in (line.partition(": ") for line in lines)}


def line(name, *facts):
    return f"{name}: {', '.join(filter(None, facts))}"


def plain(label, value):
    """A fact that gives the value, if it is plain data. None promises nothing, and a long text is wording."""
    try:
        text = json.dumps(value, separators=(",", ":")).replace(", ", ",\\u0020")
    except TypeError:
        return None
    return value is not None and len(text) <= 120 and f"{label} {text}"


def describe(name, value):
    """The lines of a class, a function, a module or a constant."""
    if inspect.isclass(value) and typing.get_origin(value) is None:
        yield from _class(name, value)
    elif inspect.isfunction(value):
        yield from _function(name, value)
    elif inspect.ismodule(value):
        yield line(name, "module")
        for member, item in vars(value).items():
            defined_here = getattr(item, "__module__", None) == value.__name__ or member.isupper()
            if member[0] != "_" and defined_here:
                yield from describe(f"{name}.{member}", item)
    else:
        rises = name in ("par_host.LOG_VERSION", "par_host.PLUGIN_API")
        fixed = (
            isinstance(value, str | int) and not isinstance(value, bool) and not rises
        )  # a bool tells of the platform
        yield line(name, "value", *_choices(value), fixed and plain("is", value))


def _function(name, function, *facts, bound=False):
    yield line(name, "async function" if inspect.iscoroutinefunction(function) else "function", *facts)
    forms = typing.get_overloads(function) or [function]
    yield from _parameters(name, [list(inspect.signature(form).parameters.values())[bound:] for form in forms])


def _parameters(name, forms):
    """Of all overloads together: a parameter is required if each of them requires it."""
    facts = {}
    for form in forms:
        for position, p in enumerate(form, 1):
            label = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**", p.POSITIONAL_ONLY: f"#{position}"}.get(p.kind, p.name)
            known = facts.setdefault(label, [[], 0])
            known[0] += [f"position {position}"] * (p.kind <= p.VAR_POSITIONAL) + ["by name"] * (label == p.name)
            known[0] += ["any number"] * (label[0] == "*")
            known[0] += [plain("default", p.default)]
            known[1] += p.default is p.empty and label[0] != "*"
    for label, (ways, requiring) in facts.items():
        yield line(f"{name}({label})", *dict.fromkeys(ways), requiring == len(forms) and REQUIRED)


def _class(name, cls):
    package = cls.__module__.partition(".")[0]
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == package]
    is_protocol, is_model = typing.Protocol in cls.__bases__, issubclass(cls, BaseModel)
    bases = [
        b.__name__ for b in cls.__mro__[1:] if b.__name__ in (*par_host.__all__, "BaseModel", "Exception", "tuple")
    ]
    wire_name = plain("type", getattr(cls, "type", None) if issubclass(cls, par_host.Event) else None)
    yield line(name, "protocol" if is_protocol else "class", *(f"extends {base}" for base in bases), wire_name)
    made = is_model or any({"__init__", "__new__"} & vars(base).keys() for base in own)
    if made and not is_protocol and cls.__name__ not in MADE_BY_THE_HOST:
        if is_model:
            cls.model_rebuild()  # it may be deferred, and then has no signature yet
        yield from _parameters(name, [inspect.signature(cls).parameters.values()])
    members = {member for base in own for member in (*vars(base), *inspect.get_annotations(base), *_assigned(base))}
    for member in members - (set(dir(BaseModel)) if is_model else set()):
        if member in SPECIAL or not member.startswith(("_", "test_", "pytestmark")):
            found = inspect.getattr_static(cls, member, None)
            if inspect.isfunction(function := getattr(found, "__func__", found)):
                on_class = isinstance(found, classmethod | staticmethod) and "on the class"
                bound = not isinstance(found, staticmethod)
                required = is_protocol and not hasattr(function, "is_optional") and REQUIRED
                yield from _function(f"{name}.{member}", function, on_class, required, bound=bound)
            else:
                yield line(f"{name}.{member}", "attribute", is_protocol and REQUIRED)


def _assigned(cls):
    """The attributes that `__init__` sets on `self`."""
    init = vars(cls).get("__init__")
    if not (inspect.isfunction(init) and init.__code__.co_filename == sys.modules[cls.__module__].__file__):
        return []  # there is none, or it is generated
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init))))
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [node.attr for node in stores if ast.unparse(node.value) == "self"]


def describe_config(name, model, around=()):
    """The keys of a table, and of the tables in it."""
    model.model_rebuild()
    for key, field in model.model_fields.items():
        key = f"{name}.{field.validation_alias if isinstance(field.validation_alias, str) else key}"
        default = REQUIRED if field.is_required() else plain("default", field.default)
        yield line(key, "key", *_choices(field.annotation), default)
        for hint in _hints(field.annotation):
            if isinstance(hint, type(BaseModel)) and hint not in (*around, model):
                yield from describe_config(key, hint, (*around, model))


def _choices(hint):
    literals = (each for each in _hints(hint) if typing.get_origin(each) is typing.Literal)
    return sorted({f"takes {choice}" for each in literals for choice in typing.get_args(each)})


def _hints(hint):
    yield hint
    for inner in typing.get_args(hint):
        yield from _hints(inner)


def describe_command(name, parser):
    yield line(name, "command")
    position = 0
    for action in parser._actions:  # argparse has no public way to list them
        if isinstance(action.choices, dict):
            for word, subparser in action.choices.items():
                yield from describe_command(f"{name} {word}", subparser)
            continue
        facts = ["switch" if action.nargs == 0 else "takes a value", action.nargs in ("*", "+") and "takes several"]
        facts += sorted(f"takes {choice}" for choice in action.choices or ())
        if action.nargs != 0 and action.default != argparse.SUPPRESS and action.dest != "by":  # that is the login name
            facts.append(plain("default", action.default))
        for flag in action.option_strings:
            yield line(f"{name} {flag}", *facts, action.required and REQUIRED)
        if not action.option_strings:
            position += 1
            yield line(f"{name} #{position}", *facts, action.nargs not in ("?", "*", "...") and REQUIRED)


def describe_api(document):
    """The operations of an OpenAPI document, with the fields that they take and give."""

    def fields(name, schema, sent, around=()):
        """What is `sent` may not become required, and what is received may not become optional."""
        if reference := schema.get("$ref"):
            if reference not in around:
                target = document["components"]["schemas"][reference.rpartition("/")[2]]
                yield from fields(name, target, sent, (*around, reference))
            return
        forms = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
        is_choice = sent and sum("$ref" in form for form in forms) > 1  # No field is required of all who send it.
        for inner in *forms, *filter(None, [schema.get("items")]):
            for each in fields(name, inner, sent, around):
                yield each.removesuffix(f", {REQUIRED}") if is_choice else each
        for key, inner in schema.get("properties", {}).items():
            needed = key in schema.get("required", ()) and (REQUIRED if sent else "always there")
            yield line(f"{name}.{key}", "field", *facts(inner), needed)
            yield from fields(f"{name}.{key}", inner, sent, around)

    def facts(schema):
        for each in schema.get("anyOf", [schema]):
            yield from (each.get("type"), *(f"takes {choice}" for choice in each.get("enum", ())))
        yield plain("default", schema.get("default"))

    def content(name, part, sent):
        yield line(name, "body" if sent else "response", *part.get("content", ()), part.get("required") and REQUIRED)
        for media in part.get("content", {}).values():
            yield from fields(name, media.get("schema", {}), sent)

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield line(name := f"route {method.upper()} {path}", "route", f"named {operation['operationId']}")
            for each in operation["parameters"]:
                needed = each.get("required") and REQUIRED
                yield line(f"{name}({each['name']})", f"in the {each['in']}", *facts(each["schema"]), needed)
            if body := operation.get("requestBody"):
                yield from content(f"{name} body", body, True)
            for status, response in operation["responses"].items():
                yield from content(f"{name} {status}", response, False)


async def _routes():
    tree = {"plugins": {"server": {}}, "services": {"session_storage": {"use": "memory"}}}
    async with par_host.Host.from_dict(tree) as host:
        server = host.get(par_host.ServerService)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(server), base_url="http://localhost") as client:
            document = (await client.get("/openapi.json")).raise_for_status().json()
        others = [route for route in server._router.routes if route.path not in document["paths"]]
    lines = [line(f"route {method} {route.path}", "route") for route in others for method in route.methods - {"HEAD"}]
    return [*describe_api(document), *(text for text in lines if "/inspector/" not in text and "/api/" not in text)]


def _entry_points():
    for point in par_host.installed_plugins():
        if point.distribution != "par-host":
            continue
        group = point.group.removeprefix("par_host.")
        yield line(f"entry point {point.group} {point.name}", "installed")
        if group == "commands":
            importlib.import_module(point.target).configure(parser := argparse.ArgumentParser())
            yield from describe_command(f"par {point.name}", parser)
        if group in ("commands", "loaders"):
            continue
        plugin = pkgutil.resolve_name(point.target)
        service = plugin.provides or group.removeprefix("services.")
        tables = {f"config {group}.{point.name}": plugin.config_type}
        for name, model in (tables | ({f"config {service}.*": plugin.entries} if plugin.entries else {})).items():
            yield line(name, "table")
            yield from describe_config(name, model) if model else ()


def _pytest_plugin():
    options, markers = [], []

    def add(name: str, *_: object, **__: object) -> None:
        options.append(name)

    par_host_pytest.pytest_addoption(SimpleNamespace(addini=add, addoption=add))
    par_host_pytest.pytest_configure(
        SimpleNamespace(
            addinivalue_line=lambda _, text: markers.append(re.match(r"\w+", text)[0]),
            pluginmanager=SimpleNamespace(register=lambda *_: None),
            getini=lambda name: None,
        )
    )
    fixtures = [name for name in vars(par_host_pytest) if name.startswith("par_")]
    for kind, names in ("option", options), ("marker", markers), ("fixture", fixtures):
        yield from (line(f"pytest {kind} {name}", kind) for name in names)


def surface():
    lines = [*_entry_points(), *_pytest_plugin(), *asyncio.run(_routes())]
    for module in par_host, toolkit, testing:
        for name in *module.__all__, *getattr(module, "_SUITES", ()):
            lines += describe(f"{module.__name__}.{name}", getattr(module, name))
    for hook in HOOKS:  # an implementation may leave out any argument
        lines += [text.removesuffix(f", {REQUIRED}") for text in describe(f"hook {hook.__name__}", hook)]
    lines += [line(f"service {name}", protocol.__name__) for name, protocol in PROTOCOLS.items()]
    lines += [line(f"par {flag}", "takes a value") for flag in re.findall(r"^  (-\S+)", cli.SHARED_OPTIONS, re.M)]
    lines.append(line("plugin API", *(f"runs {version}" for version in range(1, par_host.PLUGIN_API + 1))))
    return sorted(set(lines))


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(usage=argparse.SUPPRESS, description=__doc__)
    arguments.formatter_class = argparse.RawDescriptionHelpFormatter
    arguments.add_argument("--write", action="store_true")
    write = arguments.parse_args().write
    text = "".join(f"{entry}\n" for entry in surface())
    if write:
        RELEASED.write_text(text, encoding="utf-8", newline="\n")
    else:
        print(text, end="")
