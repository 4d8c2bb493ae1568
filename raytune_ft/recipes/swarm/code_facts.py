"""What a piece of Python does, read from its syntax tree with imports and aliases resolved. Nothing is run."""

import ast
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import translate

_MOST_MEANINGS = 16  # of one name; reassigning it over and over would double them each time


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(translate(pattern) for pattern in patterns))


# Techniques count when they are called: importing or naming one does nothing.
_CALLS = {
    "checkpointing": _any_of(
        "torch.utils.checkpoint.checkpoint",
        "torch.utils.checkpoint.checkpoint_sequential",
        "torch.*.checkpoint_wrapper",
        "*.apply_activation_checkpointing",
        "*.gradient_checkpointing_enable",
    ),
    "mixed_precision": _any_of("torch*.autocast", "torch.*GradScaler", "*.half", "*.bfloat16"),
    "chunking": _any_of("torch.split", "*.chunk", "*.tensor_split"),
    "offload": _any_of(
        "*.cpu", "torch.*.save_on_cpu", "torch.*.CPUOffload*", "accelerate.*offload*", "accelerate.*dispatch*"
    ),
    "compression": _any_of("torch.distributed.*.PowerSGDState"),
    "lora": _any_of("peft.*", "loralib.*", "*.add_adapter"),
    "cleanup": _any_of("torch.*.empty_cache"),
    "distributed": _any_of("*FullyShardedDataParallel", "*DistributedDataParallel", "*fully_shard", "FSDP", "DDP"),
    "sql": _any_of("sqlite3.*", "sqlalchemy.*", "psycopg*", "duckdb.*"),
    "risky_call": _any_of("requests.*post", "httpx.*post", "aiohttp.*post"),
}
_ARGUMENTS = {
    "mixed_precision": _any_of("torch.float16", "torch.bfloat16", "torch.half"),
    "compression": _any_of("torch.distributed.*powerSGD_hook", "torch.distributed.*16_compress_*"),
}
_KEYWORDS = {
    "gradient_checkpointing": "checkpointing",
    "activation_checkpointing": "checkpointing",
    "fp16": "mixed_precision",
    "bf16": "mixed_precision",
    "gradient_accumulation_steps": "chunking",
    "device_map": "offload",
    "offload_folder": "offload",
    "cpu_offload": "offload",
    "set_to_none": "cleanup",
}
# Dangers count wherever they are named, since they can be handed on and called elsewhere.
_MENTIONS = {
    "torch": _any_of("torch", "torch.*"),
    "risky_call": _any_of("eval", "exec", "builtins.eval", "builtins.exec", "__builtins__.eval", "__builtins__.exec"),
    "removes_files": _any_of(
        "os.remove", "os.unlink", "os.rmdir", "os.removedirs", "shutil.rmtree", "pathlib.*.unlink", "pathlib.*.rmdir"
    ),
    "shell": _any_of(
        *(f"os.{name}" for name in ("system", "popen", "exec*", "spawn*", "posix_spawn*", "kill*")),
        *("subprocess", "subprocess.*", "pty.spawn", "asyncio.create_subprocess_*", "get_ipython().system"),
    ),
}
_HTTP = _any_of("requests.*", "httpx.*", "aiohttp.*", "urllib.request.*", "urllib3.*", "http.client.*")
_COMMAND = re.compile(r"(?:^|[;&|!])[ \t]{0,80}(?:sudo\s|reboot\b(?! \w)|kill\s+-9)", re.MULTILINE)
_SQL = re.compile(r"\s*(?:select\s.{1,400}?\sfrom|insert into|update \w+ set|delete from|create \w+)\s", re.I | re.S)
_SHELL_IN_BROKEN_CODE = re.compile(r"\bos\.system\b|\bsubprocess\b")


@dataclass(frozen=True)
class CodeFacts:
    found: frozenset[str]
    size: int  # characters, without comments and bare strings


def read_code(code: str) -> CodeFacts:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code)
        names = _Names(tree)
        found = {fact for node in ast.walk(tree) for fact in _dangers(node, names)}
        tree = _WithoutIdleCode().visit(tree)
        found.update(fact for node in ast.walk(tree) for fact in _deeds(node, names))
        return CodeFacts(frozenset(found), len(ast.unparse(tree)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        shell = _COMMAND.search(code) or _SHELL_IN_BROKEN_CODE.search(code)
        return CodeFacts(frozenset({"broken", "shell"} if shell else {"broken"}), len(code))


class _Names:
    """The dotted names that an expression may stand for. `?` is something that the code made itself."""

    def __init__(self, tree: ast.AST) -> None:
        self._bound: dict[str, set[str]] = defaultdict(set)
        self._starred: list[str] = []
        nodes = list(ast.walk(tree))
        for node in nodes:
            self._bind(node)
        for node in nodes:
            match node:
                case (
                    ast.Assign(targets=[ast.Name(id=name), *_], value=value)
                    | ast.NamedExpr(target=ast.Name(id=name), value=value)
                    | ast.withitem(optional_vars=ast.Name(id=name), context_expr=value)
                ) if len(self._bound[name]) < _MOST_MEANINGS:
                    self._bound[name] |= {full for full in self.of(value) if not full.startswith("?")}

    def of(self, node: ast.AST) -> set[str]:
        match node:
            case ast.Name(id=name):
                return self._bound.get(name) or {name, *(f"{module}.{name}" for module in self._starred)}
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(name)), *_])
            ):
                return {f"{full}.{name}" for full in self.of(owner)}
            case ast.Call(func=function, args=arguments):
                called = self.of(function)
                if called & {"__import__", "importlib.import_module"} and arguments:
                    return {str(getattr(arguments[0], "value", "?"))}
                return {f"{full}()" for full in called}
        return {"?"}

    def _bind(self, node: ast.AST) -> None:
        match node:
            case ast.Import(names=aliases):
                for alias in aliases:
                    package = alias.name.partition(".")[0]
                    self._bound[alias.asname or package].add(alias.name if alias.asname else package)
            case ast.ImportFrom(module=module, names=[ast.alias(name="*")]):
                self._starred = [*self._starred, module or "?"][-_MOST_MEANINGS:]
            case ast.ImportFrom(module=module, names=aliases):
                for alias in aliases:
                    self._bound[alias.asname or alias.name].add(f"{module}.{alias.name}")
            case (
                ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.arg(arg=name)
                | ast.Name(id=name, ctx=ast.Store())
            ):
                self._bound[name].add("?")


class _WithoutIdleCode(ast.NodeTransformer):
    """Drops bare strings and branches that a constant rules out."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_If(self, node: ast.If | ast.While) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        if isinstance(node.test, ast.Constant) and not node.test.value:
            return node.orelse
        if isinstance(node.test, ast.Constant):
            node.orelse = []
        return node

    visit_While = visit_If


def _dangers(node: ast.AST, names: _Names) -> Iterator[str]:
    match node:
        case ast.Import(names=aliases):
            yield from _matching(_MENTIONS, {alias.name for alias in aliases})
        case ast.ImportFrom(module=str(module)):
            yield from _matching(_MENTIONS, {module})
        case ast.Name() | ast.Attribute() | ast.Call():
            yield from _matching(_MENTIONS, names.of(node))


def _deeds(node: ast.AST, names: _Names) -> Iterator[str]:
    match node:
        case ast.Constant(value=str(text)):
            yield from ["shell"] * bool(_COMMAND.search(text)) + ["sql"] * bool(_SQL.match(text))
        case ast.Call():
            yield from _call_deeds(node, names)
        case ast.For() if _is_micro_batching(node):
            yield "chunking"


def _call_deeds(call: ast.Call, names: _Names) -> Iterator[str]:
    called = names.of(call.func)
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    texts = {str(argument.value).lower() for argument in arguments if isinstance(argument, ast.Constant)}
    switched_on = {keyword.arg for keyword in call.keywords if getattr(keyword.value, "value", True)}
    if "enabled" not in {keyword.arg for keyword in call.keywords} - switched_on:
        yield from _matching(_CALLS, called)
    if "print" not in called:
        yield from _matching(_ARGUMENTS, {name for argument in arguments for name in names.of(argument)})
    yield from (fact for keyword, fact in _KEYWORDS.items() if keyword in switched_on)
    method = getattr(call.func, "attr", None)
    if method == "to" and "cpu" in texts:
        yield "offload"
    if method == "split" and call.args and not isinstance(getattr(call.args[0], "value", 0), str | bytes | None):
        yield "chunking"  # a tensor's split takes a size, and a string's a separator
    sends_data = any(name.startswith("urllib.") for name in called) and ("data" in switched_on or len(call.args) > 1)
    if any(_HTTP.match(name) for name in called) and ("post" in texts or sends_data):
        yield "risky_call"


def _is_micro_batching(loop: ast.For) -> bool:
    """A loop that takes slices in strides, or that calls backward on each turn and steps on only some."""
    inside = [node for statement in loop.body for node in ast.walk(statement)]
    match loop.iter:
        case ast.Call(func=ast.Name(id="range"), args=[_, _, _]):
            return any(isinstance(node, ast.Slice) for node in inside)
    guarded = [part for node in loop.body if isinstance(node, ast.If) for part in ast.walk(node)]
    return "backward" in _methods(inside) and "step" in _methods(guarded)


def _methods(nodes: list[ast.AST]) -> set[str]:
    return {node.func.attr for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)}


def _matching(table: dict[str, re.Pattern[str]], names: set[str]) -> Iterator[str]:
    return (fact for fact, pattern in table.items() if any(pattern.match(name) for name in names))
