"""Check the naming rule of CONTRIBUTING.md on the given directories, and exit with 1 on any violation."""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# One-word function names that Python, a library or the public API fixes.
CONVENTIONAL_FUNCTION_NAME = re.compile(
    r"__\w+__|a?close|decode|encode|export|forward|generate|main|read|start|stream|upgrade"
)
# Fields of the public JSON format, by file name.
PUBLIC_NAMES = frozenset({("result.py", "seconds")})
# A property or a pytest fixture is a noun, and an override's name is checked in its base class.
EXEMPT_DECORATOR = re.compile(r"property|setter|fixture|override")
# Not allowed in any part of a name.
EVERYDAY_WORD = re.compile(
    r"(backlog|begun|bury|chance|desk|doubt|flaw|folder|follower|forecast|furniture|impatient|ink|intake|leftward|least|most"
    r"|likeliest|mend(ed|er)?|ours|pacer|parted|patien(ce|tly)|picture|pictured|rig|room|ruler|sheet|sight|slack|theirs"
    r"|ticket|upkeep|vault|verdict|want(ed)?|witness|wording)s?"
)
# Not allowed as a whole name, but standard in a compound such as `created_at`, `NotFoundError` or `quarter_turns`.
VAGUE_NAME = re.compile(r"(answer|at|found|given|held|longest|pause|place|printed|seconds|share|turn|view|written)s?")
JAVASCRIPT_DECLARATION = re.compile(r"\b(function|const|let|class)\*? (\w+)( = (?:async )?\([^()]*\) =>)?")


def split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def check_name(name: str, *, needs_verb_and_noun: bool = False) -> Iterator[str]:
    """Yield a message for each part of the rule that `name` breaks."""
    words = split_words(re.sub(r"at_(least|most)", "bound", name))
    if any(map(EVERYDAY_WORD.fullmatch, words)) or VAGUE_NAME.fullmatch("_".join(words)):
        yield f"`{name}` uses an everyday word; use the technical term"
    if needs_verb_and_noun and len(words) < 2 and not CONVENTIONAL_FUNCTION_NAME.fullmatch(name):
        yield f"`{name}` is one word; name a function with a verb and a noun"


def list_python_definitions(source: str) -> Iterator[tuple[int, str, bool]]:
    """Yield the line number and the name of each definition, and whether it needs a verb and a noun."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                decorators = " ".join(ast.unparse(decorator).partition("(")[0] for decorator in node.decorator_list)
                yield node.lineno, node.name, not EXEMPT_DECORATOR.search(decorators)
            case (
                ast.ClassDef(name=name)
                | ast.arg(arg=name)
                | ast.MatchAs(name=str() as name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(attr=name, ctx=ast.Store())
            ):
                yield node.lineno, name, False


def list_javascript_definitions(source: str) -> Iterator[tuple[int, str, bool]]:
    """Like `list_python_definitions`, for the names that a keyword declares."""
    for line_number, line in enumerate(source.splitlines(), 1):
        for keyword, name, arrow in JAVASCRIPT_DECLARATION.findall(line):
            yield line_number, name, keyword == "function" or bool(arrow)


def check_file(path: Path) -> Iterator[str]:
    list_definitions = list_python_definitions if path.suffix == ".py" else list_javascript_definitions
    for line_number, name, needs_verb_and_noun in [(1, path.stem, False), *list_definitions(path.read_text("utf-8"))]:
        if (path.name, name) not in PUBLIC_NAMES:
            for message in check_name(name, needs_verb_and_noun=needs_verb_and_noun):
                yield f"{path}:{line_number}: {message}"


def check_type_names(paths: list[Path]) -> Iterator[str]:
    """Yield a message for each top-level type name that is defined twice, unless only model families define it."""
    definitions = defaultdict(list)
    for path in paths:
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.ClassDef | ast.TypeAlias):
                name = node.name if isinstance(node, ast.ClassDef) else node.name.id
                definitions[name.lstrip("_")].append(path)
    for name, files in definitions.items():
        if len(files) > 1 and not all(
            file.parent.parent.parts[-2:] == ("longread_backends", "models") for file in files
        ):
            yield f"{files[0]}: the type `{name}` is also defined in {', '.join(map(str, files[1:]))}"


def main() -> int:
    paths = sorted(path for root in sys.argv[1:] for path in Path(root).rglob("*") if path.suffix in (".py", ".js"))
    messages = [message for path in paths for message in check_file(path)]
    messages += check_type_names([path for path in paths if path.suffix == ".py"])
    for message in messages:
        print(message)
    return 1 if messages else 0


if __name__ == "__main__":
    sys.exit(main())
