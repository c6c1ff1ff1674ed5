#!/usr/bin/env python3
"""Writes docs/api-cpp.md, docs/api-c.md and docs/api-python.md from the public headers and the Python package.

It reads the headers line by line, and relies on clang-format's layout. A `///` comment describes the declaration below
it, together with any uncommented functions that follow without a blank line. A `///<` comment describes its own line.
A `//` comment becomes a paragraph. Private members and the `detail` namespaces are left out.
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "tools/python/gradsync"
COLUMNS = 120
# Headers that are not named here come last.
FIRST_HEADERS = (
    "reducer",
    "parameter",
    "sharding",
    "process_group",
    "mpi",
    "nccl",
    "store",
    "buffer",
    "stream",
    "error",
)
NOT_DOCUMENTED = re.compile(
    r"""(?mx)
      ^\#(.*\\\n)*.*\n | ^extern\ "C"\ \{$ | ^\}$            # the preprocessor, and C linkage
    | ^\ *//\ NOLINT.*\n | GRADSYNC_API\  | \[\[nodiscard\]\][ ] # annotations
    | ^namespace\ detail.*\n(.*\n)*?\}.*                     # the library's insides
    | ^\ private:\n(.*\n)*?(?=\};) | ^\ public:\n
    | ^(typedef\ )?(class|struct)\ [\w\ ]+;.*                # forward declarations
    | ^\ \ using\ .*\n                                       # inherited constructors
    """
)


@dataclass
class Entry:
    """A declaration with its comment, or only a comment."""

    comment: str
    code: str = ""
    namespace: str = ""
    members: list["Entry"] = field(default_factory=list)

    def is_function(self) -> bool:
        # Fields and aliases may have parentheses too, in a `std::function` or a pointer to a function.
        return "(" in self.code and not re.search(r"std::function<|\(\*|^inline constexpr", self.code)


def fenced(language: str, code: str) -> str:
    return f"```{language}\n{code}\n```"


def paragraphs(text: str, first_indent: str = "") -> str:
    text = re.sub(r"<gradsync/[\w.]+>", r"`\g<0>`", text)
    text = re.sub(r"docs/(\w+\.md)", r"[\g<0>](\1)", text)
    blocks = []
    for block in re.split(r"\n\n|\n(?=- )", text):
        indent = "  " if first_indent or block.startswith("- ") else ""
        words = first_indent + " ".join(block.split())
        blocks.append(textwrap.fill(words, COLUMNS, subsequent_indent=indent, break_on_hyphens=False))
    return "\n\n".join(blocks)


def bullet(code: str, comment: str) -> str:
    return paragraphs(f"`{code}`: {comment}" if comment else f"`{code}`", "- ")


def without_body(code: str) -> str:
    return re.sub(r"(?s)(\)(?: const)?)(?: override)?(?:\s+: .*)? \{.*\}$", r"\1;", code)


def is_whole(code: str) -> bool:
    # A comma ends an enumerator, but not a constructor's initialiser.
    endings = (";", "}") if re.search(r"\n +: ", code) else (";", "}", ",")
    return code.endswith(endings) and code.count("(") <= code.count(")") and code.count("{") <= code.count("}")


def take_declaration(line: str, lines: Iterator[str]) -> str:
    """Returns the declaration that begins with `line`, without the body of an inline function."""
    if re.fullmatch(r" +\w+( = \w+)?", line):  # The last enumerator has no comma.
        return line.strip()
    code = line
    while not is_whole(code):
        code += "\n" + next(lines)
    code = without_body(textwrap.dedent(code))
    # Removing GRADSYNC_API has moved the parenthesis that the continued lines were aligned with.
    if "(" in code and not code.startswith("template"):
        indent = " " * (code.index("(") + 1)
        code = re.sub(r"\n +", "\n" + indent, code)
    return code


def parse(lines: Iterator[str]) -> list[Entry]:
    """Reads entries up to the end of the enclosing type, or of the file."""
    entries: list[Entry] = []
    comment: list[str] = []
    namespaces: list[str] = []
    open_group: Entry | None = None  # the function that the next uncommented function would join
    for whole_line in lines:
        line, _, trailing = whole_line.partition("///< ")
        text = line.strip()
        if re.fullmatch(r"template <.*>", line):  # A class template, whose first line goes with its second.
            line = text = f"{line} {next(lines)}"
        if text.startswith("//"):
            comment.append(text.lstrip("/").strip())
            continue
        above, comment = "\n".join(comment), []
        namespace = "".join(f"{name}::" for name in namespaces).removeprefix("gradsync::")
        group, open_group = open_group, None
        if not text:
            entries += [Entry(above)] if above else []
        elif text.startswith("namespace "):
            namespaces.append(text.split()[1])
        elif text.startswith("}  // namespace"):
            namespaces.pop()
        elif text.startswith("}"):
            break
        elif re.match(r"(typedef |template <.*> )?(class|struct|enum) .*\{$", text):
            entries.append(Entry(above, text.removesuffix(" {"), namespace, parse(lines)))
        elif trailing:
            entries.append(Entry(trailing, without_body(text), namespace))
        else:
            entry = Entry(above, take_declaration(line, lines), namespace)
            if group and entry.is_function() and not above:
                group.code += "\n" + entry.code
                open_group = group
            else:
                entries.append(entry)
                open_group = entry if entry.is_function() else None
    return entries


def declared_names(entry: Entry) -> list[str]:
    if entry.is_function():
        code = entry.code.replace("decltype(auto)", "auto")
        return list(dict.fromkeys(re.findall(r"(?m)^(?! )[^(\n]*?(operator\W+?|~?\w+)\(", code)))
    return re.findall(r"(\w+)(?: =| :| final|$)", entry.code)[:1]


def render(entry: Entry, language: str, owner: str = "") -> list[str]:
    """Returns the entry's blocks of Markdown. `owner` is the name of the type that it is a member of, with `::`."""
    if not entry.code:
        is_title = not entry.comment.endswith(".")
        return [f"### {entry.comment}" if is_title else paragraphs(entry.comment)]
    names = [(owner or entry.namespace) + name for name in declared_names(entry)]
    level = "####" if owner or language == "c" else "###"
    heading_says_all = bool(entry.members) and " : " not in entry.code
    fields = [member for member in entry.members if member.code and not member.is_function()]
    methods = [member for member in entry.members if member not in fields]
    return [
        f"{level} {', '.join(f'`{name}`' for name in names)}",
        "" if heading_says_all else fenced(language, entry.code),
        paragraphs(entry.comment),
        "\n".join(bullet(member.code.rstrip(";,").removesuffix("{}"), member.comment) for member in fields),
        *(block for member in methods for block in render(member, language, f"{names[0]}::")),
    ]


def header_blocks(path: Path, language: str) -> list[str]:
    entries = parse(iter(NOT_DOCUMENTED.sub("", path.read_text()).splitlines()))
    if language == "cpp":  # Remarks go first, where they cannot be taken for part of the declaration above them.
        entries.sort(key=lambda entry: bool(entry.code))
    blocks = [block for entry in entries for block in render(entry, language)]
    return [f"## gradsync/{path.name}", *blocks] if blocks else []


def headers_page(suffix: str, language: str) -> list[str]:
    def position(path: Path) -> tuple[int, str]:
        return (FIRST_HEADERS.index(path.stem) if path.stem in FIRST_HEADERS else len(FIRST_HEADERS), path.name)

    paths = [path for part in ("comm", "reducer") for path in (ROOT / part / "include/gradsync").glob(f"*{suffix}")]
    return [block for path in sorted(paths, key=position) for block in header_blocks(path, language)]


def definition(module: Path, name: str) -> ast.stmt:
    """Returns the statement that defines `name` for `module`, following relative imports."""
    for node in ast.parse(module.read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.level > 0 and name in [alias.name for alias in node.names]:
            source = module.parents[node.level - 1] / (node.module or "__init__")
            return definition(next(source.parent.glob(f"{source.name}.py*")), name)
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return node
        if isinstance(node, ast.Assign) and name in re.findall(r"\w+", ast.unparse(node.targets[0])):
            return node
    raise LookupError(f"{module} does not define {name}")


def signature(function: ast.FunctionDef, name: str) -> str:
    arguments = re.sub(r"^self(, |$)", "", ast.unparse(function.args)).replace("=", " = ")
    result = f" -> {ast.unparse(function.returns)}" if function.returns and function.name != "__init__" else ""
    if "property" in map(ast.unparse, function.decorator_list):
        return name + result.replace(" ->", ":")
    if len(name + arguments + result) > COLUMNS - 2:
        arguments = "".join(f"\n    {each}," for each in re.split(r", (?=\w+:|\*)", arguments)) + "\n"
    return f"{name}({arguments}){result}"


def function_blocks(function: ast.FunctionDef, owner: str = "") -> list[str]:
    code = signature(function, owner if function.name == "__init__" else function.name)
    heading = f"#### `{owner}.{function.name}`" if owner else f"### `{function.name}`"
    return [heading, fenced("python", code), paragraphs(ast.get_docstring(function) or "")]


def class_blocks(node: ast.ClassDef) -> list[str]:
    fields, methods = [], []
    for member, following in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(member, ast.AnnAssign):
            comment = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
            fields.append(bullet(ast.unparse(member), comment))
        elif isinstance(member, ast.FunctionDef) and member.name == "__init__":
            # A constructor that takes a handle of the compiled module is not for users.
            methods += [] if "_core." in ast.unparse(member.args) else function_blocks(member, node.name)
        elif isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
            methods += function_blocks(member, node.name)
    return [paragraphs(ast.get_docstring(node) or ""), "\n".join(fields), *methods]


def module_blocks(module: Path, title: str) -> list[str]:
    exported = definition(module, "__all__")
    assert isinstance(exported, ast.Assign)
    constants, functions, classes = [], [], []
    for name in ast.literal_eval(exported.value):
        node = definition(module, name)
        if isinstance(node, ast.ClassDef):
            classes += [f"### `{name}`", *class_blocks(node)]
        elif isinstance(node, ast.FunctionDef):
            functions += function_blocks(node)
        else:
            constants.append(bullet(ast.unparse(node) if ast.unparse(node).startswith(name) else name, ""))
    docstring = ast.get_docstring(ast.parse(module.read_text())) or ""
    return [f"## {title}", paragraphs(docstring), "\n".join(constants), *functions, *classes]


def page(language: str, blocks: list[str]) -> str:
    introduction = (
        "`tools/api_reference.py` generates this page from the comments in the sources. "
        "The [API overview](api.md) matches the names of the three languages."
    )
    return "\n\n".join(filter(None, [f"# {language} reference", paragraphs(introduction), *blocks])) + "\n"


def pages() -> dict[Path, str]:
    """Returns the text that each generated page should have."""
    python = module_blocks(PACKAGE / "__init__.py", "gradsync")
    python += module_blocks(PACKAGE / "torch/__init__.py", "gradsync.torch")
    return {
        ROOT / "docs/api-cpp.md": page("C++", headers_page(".hpp", "cpp")),
        ROOT / "docs/api-c.md": page("C", headers_page(".h", "c")),
        ROOT / "docs/api-python.md": page("Python", python),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
