"""A Python recipe, read without running it.

Only assignments, literals, arithmetic and calls of torchtitan's classes are followed. An object
is a table of its arguments. Any other statement makes the whole recipe unknown.
"""

import ast
import operator
import warnings
from contextlib import suppress
from copy import deepcopy
from typing import Any

from simulator.errors import refuse_file
from simulator.importers.shell.unknowns import Unresolved
from simulator.importers.torchtitan.flavors import FLAVORS, OWN_MODULE
from simulator.importers.torchtitan.settings import TYPE, Unknown

_MAX_NODES = 20000
_MAX_CALL_DEPTH = 12
_MAX_NUMBER = 10**15
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_HARMLESS = (ast.Import, ast.ImportFrom, ast.Pass, ast.Assert, ast.ClassDef)
# The recipes of 0.4 and 0.5: model, flavor, sequences a microbatch, full recomputation, and layout.
_SHIPPED: dict[str, tuple[str, str, int, bool, dict[str, Any]]] = {
    "llama3_8b": ("llama3", "8B", 1, False, {}),
    "llama3_70b": ("llama3", "70B", 8, True, {"tensor_parallel_degree": 8}),
    "qwen3_14b": ("qwen3", "14B", 4, True, {}),
    "deepseek_v3_671b": (
        "deepseek_v3", "671B", 4, False,
        {"expert_parallel_degree": 2, "pipeline_parallel_schedule": "Interleaved1F1B"},
    ),
}  # fmt: skip

Table = dict[str, Any]


def shipped_recipe(name: str, seq_len: Any = None) -> Table:
    """The config that one of torchtitan's own recipes returns."""
    if name not in _SHIPPED:
        raise Unresolved(f"the recipe {name[:60]} is not at hand")
    family, flavor, sequences, is_full, layout = _SHIPPED[name]
    model = _model(family, flavor, seq_len=seq_len)
    length = model["max_context_length"]
    training = {
        "num_tokens_per_microbatch_per_dp_rank": _arithmetic(ast.Mult(), sequences, length),
        "disable_accelerator_graphs": "expert_parallel_degree" in layout,
    }
    return {
        TYPE: "Trainer",
        "model": model,
        "training": training,
        "parallelism": dict(layout),
        "loss": {TYPE: "ChunkedLossWrapper"},
        "activation_remat": {TYPE: f"{'Full' if is_full else 'Default'}ActivationRematConfig"},
    }


def read_recipe(text: str, source: str, function: str | None) -> Table:
    """The config that a function returns. Without a name, the text must hold only one recipe."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = f"is not valid Python: {str(error)[:100]}"
        raise refuse_file(source, cause, "mend the recipe") from None
    reader = _Reader(module)
    if function is None:
        called = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
        found = [name for name in reader.functions if name not in called and name[0] != "_"]
        if len(found) != 1:
            cause = f"holds {len(found)} recipes ({', '.join(found[:5])})"
            raise refuse_file(source, cause, "choose one with --var CONFIG=NAME")
        function = found[0]
    try:
        reader.run(module.body, reader.globals, 0)
        config = reader.call(function, [], {}, 0)
    except RecursionError:
        raise Unresolved("the recipe is nested too deeply") from None
    if not isinstance(config, dict) or config.get(TYPE) != "Trainer":
        why = config.why if isinstance(config, Unknown) else "it returns no Trainer.Config"
        raise Unresolved(f"{function[:60]} is not followed: {why}")
    if config.keys() & {"model_spec", "activation_checkpoint"}:
        raise Unresolved(f"{function[:60]} is a recipe of torchtitan 0.3, which is not read")
    model = config.get("model")
    if not isinstance(model, dict) or "flavor" not in model:
        raise Unresolved(f"the model of {function[:60]} does not come from build_model_config")
    return config | {"transforms": model.pop("transforms", [])}


def _model(family: str, flavor: Any = None, **given: Any) -> Table:
    known = FLAVORS.get(family, {}).get(str(flavor))
    longest = known.longest if known else Unknown("follows from the model")
    length = given.pop("seq_len", None) or longest
    given.pop("parallelism", None)
    return {**given, "name": family, "flavor": flavor, "max_context_length": length}


def _arithmetic(op: ast.operator, left: Any, right: Any) -> Any:
    if isinstance(left, int | float) and isinstance(right, int | float):
        is_power = isinstance(op, ast.Pow) and 0 <= right < 64
        with suppress(KeyError, ArithmeticError):
            value = left**right if is_power else _OPERATORS[type(op)](left, right)
            if abs(value) < _MAX_NUMBER:
                return value
    unknowns = (each for each in (left, right) if isinstance(each, Unknown))
    return next(unknowns, Unknown("its arithmetic is not followed"))


class _Reader:
    def __init__(self, module: ast.Module) -> None:
        self.functions = {n.name: n for n in module.body if isinstance(n, ast.FunctionDef)}
        self.globals: Table = {}
        self.nodes = 0
        self.imported = {
            alias.asname or alias.name: f"{getattr(node, 'module', '')}.{alias.name}"
            for node in ast.walk(module)
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }

    def run(self, body: list[ast.stmt], scope: Table, depth: int) -> Any:
        for line in body:
            if isinstance(line, ast.Return) and line.value:
                return self.value(line.value, scope, depth)
            if isinstance(line, ast.Assign | ast.AnnAssign) and line.value:
                value = self.value(line.value, scope, depth)
                for target in line.targets if isinstance(line, ast.Assign) else [line.target]:
                    self.assign(target, value, scope)
            elif isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant):
                continue
            elif not isinstance(line, _HARMLESS) and line not in self.functions.values():
                raise Unresolved(f"line {line.lineno} of the recipe is not followed")
        return None

    def assign(self, target: ast.expr, value: Any, scope: Table) -> None:
        path, start = [], target
        while isinstance(start, ast.Attribute):
            path.append(start.attr)
            start = start.value
        table: Any = scope
        if isinstance(start, ast.Name):
            *tables, name = [start.id, *reversed(path)]
            for each in tables:
                table = table.setdefault(each, {}) if isinstance(table, dict) else None
            if isinstance(table, dict):
                table[name] = value
                return
        raise Unresolved(f"line {target.lineno} of the recipe is not followed")

    def value(self, node: ast.expr, scope: Table, depth: int) -> Any:
        def of(part: ast.expr) -> Any:
            return self.value(part, scope, depth)

        self.nodes += 1
        if self.nodes > _MAX_NODES:
            raise Unresolved("the recipe is too long to follow")
        unknown = Unknown(f"line {node.lineno} of the recipe is not followed")
        match node:
            case ast.Constant(value):
                return unknown if isinstance(value, int) and abs(value) > _MAX_NUMBER else value
            case ast.Name(name) if name not in scope and name in self.imported:
                origin = self.imported[name]
                return origin.rpartition(".")[2] if origin.startswith("torchtitan") else unknown
            case ast.Name(name):
                return scope.get(name, unknown)
            case ast.Attribute(owner, name):
                return table.get(name, unknown) if isinstance(table := of(owner), dict) else unknown
            case ast.List(items) | ast.Tuple(items):
                values = [of(item) for item in items]
                return unknown if any(isinstance(v, Unknown) for v in values) else values
            case ast.Dict(keys, items) if all(keys):
                names = [of(key) for key in keys if key]
                is_plain = all(isinstance(name, str) for name in names)
                return dict(zip(names, map(of, items))) if is_plain else unknown
            case ast.UnaryOp(ast.USub(), operand):
                return _arithmetic(ast.Sub(), 0, of(operand))
            case ast.BinOp(left, op, right):
                return _arithmetic(op, of(left), of(right))
            case ast.Subscript(
                ast.Attribute(_, "layers"), ast.Slice(None, ast.expr() as end, None)
            ):
                return of(end)  # the first layers of a model stand as their number
            case ast.Call(function, args, keywords) if all(each.arg for each in keywords):
                given = {str(each.arg): of(each.value) for each in keywords}
                return self.call(ast.unparse(function), [of(each) for each in args], given, depth)
        return unknown

    def call(self, name: str, args: list[Any], given: Table, depth: int) -> Any:
        if name in self.functions and depth < _MAX_CALL_DEPTH:
            return self._call_own(self.functions[name], args, given, depth + 1)
        first, dot, rest = name.partition(".")
        path = (self.imported.get(first, first) + dot + rest).removesuffix(".Config").split(".")
        is_theirs, last = path[0].startswith("torchtitan"), path[-1]
        if path == ["typing", "cast"] and len(args) == 2:
            return args[1]
        if (is_theirs or path[0] == OWN_MODULE) and last == "build_model_config":
            family = path[path.index("models") + 1] if "models" in path[:-1] else ""
            return _model(family, **{"flavor": args[0] if args else None} | given)
        if path[:2] == ["torchtitan_recipes", "models"] and last in _SHIPPED:
            return shipped_recipe(last, args[0] if args else given.get("seq_len"))
        is_transform = last in ("apply_transforms", "transform_model_config_")
        if is_theirs and is_transform and [*map(type, args)] == [dict, list]:
            table = deepcopy(args[0]) if last == "apply_transforms" else args[0]
            if isinstance(model := table.get("model", table), dict):
                model["transforms"] = [*model.get("transforms", ()), *args[1]]
                return table
        if is_theirs and last[0].isupper() and not args:
            return {**given, TYPE: last}
        is_pure = last in ("decoder_vocab_size", "len")
        if not is_pure and any(isinstance(each, dict) for each in (*args, *given.values())):
            raise Unresolved(f"{name[:60]} may change the config, and is not followed")
        return Unknown(f"{name[:60]}() is not followed")

    def _call_own(
        self, function: ast.FunctionDef, args: list[Any], given: Table, depth: int
    ) -> Any:
        takes = function.args
        names = [each.arg for each in (*takes.posonlyargs, *takes.args)]
        defaults = [
            *zip(reversed(names), reversed(takes.defaults)),
            *zip((each.arg for each in takes.kwonlyargs), takes.kw_defaults),
        ]
        scope = {name: self.value(node, self.globals, depth) for name, node in defaults if node}
        if function.decorator_list:
            raise Unresolved(f"line {function.lineno} of the recipe is not followed")
        return self.run(function.body, self.globals | scope | dict(zip(names, args)) | given, depth)
