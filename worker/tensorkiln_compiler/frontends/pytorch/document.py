"""Makes the graph in a .pt2 file safe to hand to PyTorch.

PyTorch evaluates parts of it as Python: shape expressions, guards, the specs of containers, and
any name, since names end up in generated source. What a library needs is checked, and what
decides no result is replaced or dropped. Anything that is not known here is refused.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tensorkiln.contract.problem import KilnError
from tensorkiln_compiler.frontends.limits import Limiter
from tensorkiln_compiler.frontends.pytorch import experts, vision_reference

# The targets in a file, and those to load in their place.
STAND_INS = vision_reference.STAND_INS | experts.STAND_INS
# What torch.vmap leaves in a graph. Decomposing removes them.
VMAP_CALLS = {
    f"torch._functorch.predispatch.{name}"
    for name in ("lazy_load_decompositions", "_vmap_increment_nesting", "_vmap_decrement_nesting",
                 "_add_batch_dim", "_remove_batch_dim")
}  # fmt: skip
_NAME = re.compile(r"(?!\d)\w*")
_TARGET = re.compile(
    r"torch\.ops(\.(?!__class|__dict|__init|__glob)\w+){2,3}|_operator\.\w+|math\.\w+|torch\._?sym_\w+"
    + "".join(f"|{re.escape(call)}" for call in sorted(VMAP_CALLS))
)
# Export writes these, but PyTorch's own loader does not know them.
FUNCTIONS_THAT_LOADING_LACKS = (
    "BitwiseFn_bitwise_and", "BitwiseFn_bitwise_or", "OpaqueUnaryFn_sqrt", "OpaqueUnaryFn_log2",
)  # fmt: skip
_SHAPE_FUNCTIONS = {
    "Symbol", "Integer", "Float", "Rational", "Add", "Mul", "Pow", "Max", "Min", "Mod", "Abs",
    "And", "Or", "Not", "Equality", "Unequality", "GreaterThan", "LessThan", "StrictGreaterThan",
    "StrictLessThan", "Eq", "Ne", "Ge", "Le", "Gt", "Lt", "Piecewise", "ExprCondPair", "floor",
    "ceiling", "FloorDiv", "CeilDiv", "CleanDiv", "PythonMod", "ModularIndexing", "Where",
    "FloorToInt", "CeilToInt", "TruncToInt", "TruncToFloat", "RoundToInt", "RoundDecimal",
    "ToFloat", "IntTrueDiv", "FloatTrueDiv", "FloatPow", "PowByNatural", "LShift", "RShift",
    "Identity", "IsNonOverlappingAndDenseIndicator", "Xor", "ITE",
    *FUNCTIONS_THAT_LOADING_LACKS,
}  # fmt: skip
_SHAPE_SYNTAX = (ast.Expression, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Tuple, ast.keyword,
                 ast.operator, ast.unaryop, ast.cmpop, ast.Load)  # fmt: skip
_STORED = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}
_FIELDS = {"graph_module", "opset_version", "range_constraints", "schema_version", "verifiers",
           "torch_version", "guards_code"}  # fmt: skip
# Arguments that export fixed at their values.
_FIXED = {"as_none", "as_int", "as_float", "as_bool", "as_string"}
_RETURNED = {
    "as_tensor",
    "as_int",
    "as_float",
    "as_bool",
    "as_sym_int",
    "as_sym_float",
    "as_sym_bool",
}
_LEAF: dict[str, Any] = {"type": None, "context": None, "children_spec": []}


def unsafe(what: str) -> KilnError:
    return KilnError(
        "unsafe_model",
        f"The .pt2 file holds {what}, and loading that could run code.",
        "Export a model that is made of plain tensors and ATen operators, or upload it as ONNX.",
    )


@dataclass
class Document:
    """`content` has flat lists of inputs and outputs, and names each weight as its placeholder."""

    content: dict[str, Any]
    # For each weight's new name, the one that it is stored under.
    stored_names: dict[str, str] = field(default_factory=dict)
    output_names: list[str] = field(default_factory=list)
    # For each tensor input, its place among the leaves of the saved example.
    example_places: dict[str, int] = field(default_factory=dict)
    # The export's guards as Python source, and each tensor input by the keys that they use for it.
    guards: list[str] = field(default_factory=list)
    input_paths: dict[tuple[str, ...], str] = field(default_factory=dict)
    # Each node's target and name, subgraphs included.
    nodes: list[tuple[str, str]] = field(default_factory=list)


def clean(content: dict[str, Any], limiter: Limiter) -> Document:
    document = Document(content)
    module = content["graph_module"]
    if unknown := [key for key, value in content.items() if value and key not in _FIELDS]:
        raise KilnError(
            "torch_version_mismatch",
            f"The .pt2 file has a part called {unknown[0][:80]!r}, which TensorKiln does not know.",
            "Upgrade TensorKiln, or export the model with an older PyTorch or as ONNX.",
        )
    document.guards = list(dict.fromkeys(map(str, content.pop("guards_code", None) or ())))
    _name_weights(document, module["signature"])
    _flatten_call(document, module)
    module["treespec_namedtuple_fields"] = {}
    content["verifiers"] = [v for v in content.get("verifiers", []) if v in ("ATEN", "TRAINING")]
    for name in content["range_constraints"]:
        _check_expression(name)
    _check(module, document, limiter, 0)
    return document


def _name_weights(document: Document, signature: dict[str, Any]) -> None:
    renamed = {}
    for spec in signature["input_specs"]:
        ((kind, fields),) = spec.items()
        if kind in _STORED:
            old, new = fields[_STORED[kind]], fields["arg"]["name"]
            fields[_STORED[kind]] = renamed[old] = f"w_{new}"
            document.stored_names[f"w_{new}"] = old
        elif kind not in ("user_input", "constant_input", "token"):
            raise unsafe(f"an input of the kind {kind!r}")
    for spec in signature["output_specs"]:
        ((kind, fields),) = spec.items()
        if kind not in (
            "user_output",
            "buffer_mutation",
            "parameter_mutation",
            "user_input_mutation",
            "token",
        ):
            raise unsafe(f"an output of the kind {kind!r}")
        for key in {"buffer_name", "parameter_name"} & set(fields):
            fields[key] = renamed[fields[key]]


def _flatten_call(document: Document, module: dict[str, Any]) -> None:
    """Drops the arguments that export fixed, such as flags, and the results that are None."""
    graph, signature = module["graph"], module["signature"]
    inputs = list(zip(graph["inputs"], signature["input_specs"], strict=True))
    given = [argument for argument, spec in inputs if {"user_input", "constant_input"} & set(spec)]
    if any("as_sym_int" in argument or "as_sym_float" in argument for argument in given):
        raise KilnError(
            "unsupported_type",
            "The model takes a Python number that was exported as dynamic.",
            "Pass it as a tensor, or export it as a constant.",
        )
    for kind in {kind for argument in given for kind in argument} - _FIXED - {"as_tensor"}:
        raise _not_a_tensor("takes", kind)
    document.example_places = {
        a["as_tensor"]["name"]: i for i, a in enumerate(given) if "as_tensor" in a
    }
    inputs = [pair for pair in inputs if "as_tensor" in pair[0]]
    graph["inputs"], signature["input_specs"] = (
        [pair[side] for pair in inputs] for side in range(2)
    )

    call = module["module_call_graph"][0]["signature"]
    tuples = module.get("treespec_namedtuple_fields", {})
    if document.guards:
        document.input_paths = _input_paths(call, tuples, document.example_places)
    paths = _leaf_paths(json.loads(call["out_spec"])[1], tuples)
    outputs = []
    for argument, spec in zip(graph["outputs"], signature["output_specs"], strict=True):
        path = next(paths, []) if "user_output" in spec else None
        for kind in set(argument) - _RETURNED - {"as_none"}:
            raise _not_a_tensor("returns", kind)
        if "as_none" not in argument:
            outputs.append((argument, spec))
            if path is not None:
                named = bool(path) and not path[0].isdigit()
                document.output_names.append(
                    ".".join(path) if named else f"output_{len(document.output_names)}"
                )
    graph["outputs"], signature["output_specs"] = (
        [pair[side] for pair in outputs] for side in range(2)
    )

    def container(kind: str, context: str, children: list[Any]) -> dict[str, Any]:
        return {"type": f"builtins.{kind}", "context": context, "children_spec": children}

    arguments = [
        container("tuple", "null", [_LEAF] * len(document.example_places)),
        container("dict", "[]", []),
    ]
    flat = {
        "inputs": [],
        "outputs": [],
        "in_spec": json.dumps([1, container("tuple", "null", arguments)]),
        "out_spec": json.dumps(
            [1, container("tuple", "null", [_LEAF] * len(document.output_names))]
        ),
        "forward_arg_names": list(document.example_places),
    }
    module["module_call_graph"] = [{"fqn": "", "signature": flat}]


def _not_a_tensor(verb: str, kind: str) -> KilnError:
    return KilnError(
        "unsupported_type",
        f"The model {verb} a value of the kind {kind.removeprefix('as_')[:80]!r}, which is neither "
        "a tensor nor a number.",
        "Wrap the model in a module that leaves it out, and export that.",
    )


def _input_paths(
    call: dict[str, Any], tuples: dict[str, Any], places: dict[str, int]
) -> dict[tuple[str, ...], str]:
    """Every way in which a guard may name each tensor input."""
    leaves = list(_leaf_paths(json.loads(call["in_spec"])[1], tuples))
    parameters, found = call.get("forward_arg_names") or [], {}
    for name, place in places.items():
        group, key, *rest = leaves[place]
        if group == "1":  # A keyword, which `forward` may have gathered under any name.
            ways = [[key], ["**", key]]
        else:  # The arguments of `*xs` are called xs_0, xs_1, and so on.
            parameter = parameters[int(key)] if int(key) < len(parameters) else f"args_{key}"
            ways = [parameter.rsplit("_", 1), [parameter]]
        for way in (*[[*way, *rest] for way in ways], ["flat_args", str(place)]):
            found[tuple(way)] = name
    return found


def _leaf_paths(spec: dict[str, Any], tuples: dict[str, Any]) -> Iterator[list[str]]:
    if spec["type"] is None:
        yield []
        return
    children, keys = spec["children_spec"], spec["context"]
    try:
        keys = (
            tuples[keys]["field_names"]
            if isinstance(keys, str) and keys in tuples
            else json.loads(keys)
        )
    except (ValueError, TypeError):
        keys = None
    if isinstance(keys, list) and len(keys) == 2 and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass: the fields that are set, then those that are None.
    if not isinstance(keys, list) or len(keys) != len(children):
        keys = range(len(children))
    for key, child in zip(keys, children, strict=True):
        yield from ([str(key), *path] for path in _leaf_paths(child, tuples))


def _check(item: Any, document: Document, limiter: Limiter, depth: int) -> None:
    if isinstance(item, list):
        for entry in item:
            _check(entry, document, limiter, depth)
    if not isinstance(item, dict):
        return
    if "target" in item and "inputs" in item:
        document.nodes.append((item["target"], item.get("name") or f"node_{len(document.nodes)}"))
        limiter.check_nodes(len(document.nodes))
        item["target"] = STAND_INS.get(item["target"], item["target"])
    if "as_operator" in item:
        document.nodes.append((item["as_operator"], document.nodes[-1][1]))
    for key, value in item.items():
        if not _NAME.fullmatch(key):
            raise unsafe(f"the name {key[:80]!r}")
        if key.endswith("_values") and isinstance(value, dict):
            # Its keys are names of values, which must not be taken for the fields below.
            if (key == "custom_obj_values" and value) or not all(map(_NAME.fullmatch, value)):
                raise unsafe("a custom object, or a value whose name is no identifier")
            _check(list(value.values()), document, limiter, depth)
        elif key == "metadata":
            item[key] = {}
        elif key in ("device", "as_device"):
            item[key] = {"type": "cpu", "index": None}
        elif key == "expr_str":
            _check_expression(value)
        elif key in ("target", "as_operator") and not _TARGET.fullmatch(value):
            raise unsafe(f"a call of {value[:80]!r}")
        elif key.endswith("name") and value is not None and not _NAME.fullmatch(value):
            raise unsafe(f"the name {value[:80]!r}")
        else:
            limiter.check_nesting(depth)
            _check(value, document, limiter, depth + (key == "as_graph"))


def _check_expression(text: str) -> None:
    try:
        nodes = list(ast.walk(ast.parse(text, mode="eval")))
    except (SyntaxError, ValueError) as error:
        raise unsafe(f"the shape expression {text[:80]!r}") from error
    for node in nodes:
        if isinstance(node, ast.Call):
            allowed = isinstance(node.func, ast.Name) and node.func.id in _SHAPE_FUNCTIONS
        elif isinstance(node, ast.Name):
            allowed = node.id in _SHAPE_FUNCTIONS or bool(
                re.fullmatch(r"[a-z]{1,3}\d+|true|false|oo|int_oo", node.id)
            )
        elif isinstance(node, ast.Constant):
            allowed = bool(re.fullmatch(r"[a-z]{1,3}\d+|True|False|[-+\d.e]+", str(node.value)))
        else:
            allowed = isinstance(node, _SHAPE_SYNTAX)
        if not allowed:
            raise unsafe(f"the shape expression {text[:80]!r}")
