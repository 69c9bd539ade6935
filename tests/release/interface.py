"""The public names of whichever TensorKiln is imported, as one fact a line.

The fixtures' script lists a release's facts with this, and the test lists today's.
"""

import argparse
import dataclasses
import inspect

import tensorkiln
from tensorkiln.cli import build_parser
from tensorkiln_service.settings import Settings as ServiceSettings
from tensorkiln_worker.settings import Settings as WorkerSettings

NAMES = """AccessError AsyncClient Build Client Job JobError KilnError NotFoundError RefusedError
Report Spec UnavailableError WaitTimeoutError embedded_service load""".split()  # noqa: SIM905
WORKERS_ROUTES = ("/v1/leases/", "/v1/workers/")


def facts(library, openapi):
    """`library` is any that loads here, and `openapi` is what a service says of itself."""
    found = [*python(library), *commands(build_parser()), *settings(), *api(openapi)]
    return sorted(set(found))


def python(library):
    for name in NAMES:
        thing = getattr(tensorkiln, name)
        yield f"python {name}"
        if inspect.isfunction(thing):
            yield from parameters(name, thing)
        elif issubclass(thing, Exception):
            yield from (f"python {name} is a {base.__name__}" for base in thing.__mro__[1:-2])
        elif dataclasses.is_dataclass(thing):
            yield from (f"python {name}.{field.name}" for field in dataclasses.fields(thing))
        elif hasattr(thing, "model_fields"):
            yield from (f"python {name}.{field}" for field in thing.model_fields)
        else:
            yield from parameters(name, thing)
            yield from methods(name, thing)
    model = tensorkiln.load(library)
    yield from methods("load()", type(model))
    yield from (f"python load().{name}" for name in dir(model) if not name.startswith("_"))


def methods(owner, kind):
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_"):
            yield from parameters(f"{owner}.{name}", method)


def parameters(name, function):
    listed = inspect.signature(function, eval_str=True).parameters.values()
    for place, each in enumerate(listed):
        if each.kind == each.VAR_KEYWORD:
            for options in getattr(each.annotation, "__args__", ()):  # Unpack[a TypedDict]
                yield from (f"python {name}({option}=)" for option in options.__annotations__)
        elif each.name != "self":
            yield f"python {name}({each.name}=)"
            if each.kind == each.POSITIONAL_OR_KEYWORD:
                yield f"python {name} has {each.name} at {place}"
    needed = [p.name for p in listed if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    yield f"python {name} needs {needed}"


def commands(parser):
    needed = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                yield from commands(each)
        elif action.help != argparse.SUPPRESS:
            for flag in action.option_strings:
                yield f"command {parser.prog} {flag}{' VALUE' * (action.nargs != 0)}"
                yield from (f"command {parser.prog} {flag} {each}" for each in action.choices or ())
            if action.required and action.nargs != "*":
                needed.append(action.option_strings[-1] if action.option_strings else "ARGUMENT")
    yield f"command {parser.prog} needs {needed}"


def settings():
    for owner, kind in (("service", ServiceSettings), ("worker", WorkerSettings)):
        prefix = kind.model_config["env_prefix"]
        yield from (f"setting of the {owner} {prefix}{name.upper()}" for name in kind.model_fields)


def api(openapi):
    schemas = openapi["components"]["schemas"]
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items() if not path.startswith(WORKERS_ROUTES) else ():
            route = f"api {method.upper()} {path}"
            yield f"{route} is {operation['operationId']}"
            for each in operation.get("parameters", ()):
                yield f"{route} takes {each['name']} in the {each['in']}"
            for media, body in operation.get("requestBody", {}).get("content", {}).items():
                yield f"{route} takes {media}"
                yield from fields(f"{route} {media}", body["schema"], schemas, sent=True)
            for status, answer in operation["responses"].items():
                for media, body in answer.get("content", {}).items():
                    if status.startswith("2"):
                        yield f"{route} answers {status} with {media}"
                    yield from fields(route, body.get("schema", {}), schemas, sent=False)


def fields(owner, schema, schemas, sent):
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        yield f"{owner} holds {name}"
        owner, schema = f"field {name}", schemas[name]
    yield from (f"{owner} may be {value}" for value in schema.get("enum", ()))
    if sent and "properties" in schema:
        yield f"{owner} needs {sorted(schema.get('required', ()))}"
    for name, part in schema.get("properties", {}).items():
        yield f"{owner}.{name}"
        yield from fields(f"{owner}.{name}", part, schemas, sent)
    inner = [*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")]
    for part in inner:
        if isinstance(part, dict):
            yield from fields(owner, part, schemas, sent)
