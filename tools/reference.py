"""The API reference, made from the docstrings.

    uv run python -m tools.reference

writes it to docs/api/.
"""

from collections import defaultdict

from griffe import ParameterKind

from tools import surface

FOLDER = surface.ROOT / "docs" / "api"
TITLES = {
    "workflow": "Workflows",
    "retry": "Retry policies",
    "agents": "Agents, tools and memory",
    "models": "Models and prompts",
    "retrieval": "Retrieval",
    "evaluation": "Evaluation",
    "packs": "Packs",
    "runs": "Stored runs and schedules",
    "server": "Serving",
    "interop": "LlamaIndex's integrations",
    "support": "Settings, callbacks, concurrency and errors",
    "testing": "Testing",
}
SHOWN_WITH = {"drawing": "workflow", "settings": "support"}
NOTICE = "<!-- Made from the docstrings by `uv run python -m tools.reference`. -->"
INTRODUCTION = """\
These are treadle's public names, with all their public members. Import them from `treadle`, or from
`treadle.retry` and `treadle.testing` where the name says so. Every other module path, and every
member not listed here, is internal. A type that has no entry is one that you need not name.\
"""
WIDTH = 100


def pages():
    """The text of each page, by its file's name."""
    layers = defaultdict(list)
    for entry in surface.entries():
        layer = entry.item.path.split(".")[1]
        layers[SHOWN_WITH.get(layer, layer)].append(entry)
    found, index = {}, ["# API reference", NOTICE, INTRODUCTION]
    for layer in sorted(layers, key=list(TITLES).index):
        entries, page = layers[layer], f"{layer}.md"
        found[page] = [f"# {TITLES[layer]}", NOTICE, *(p for e in entries for p in _section(e))]
        links = [f"[{e.name}]({page}#{e.name.lower().replace('.', '')})" for e in entries]
        index += [f"## [{TITLES[layer]}]({page})", ",\n".join(links)]
    found["README.md"] = index
    return {name: "\n\n".join(filter(None, parts)) + "\n" for name, parts in found.items()}


def _section(entry):
    item = entry.item
    yield f"## {entry.name}"
    if item.is_attribute:
        yield _text(item) or f"Another name for `{item.value}`."
        return
    if item.is_function or (entry.parameters and not _is_inherited(item)):
        yield _signatures(item, item.name)
    if entry.given_by:
        yield f"You get one from `{entry.given_by}`, and don't import it."
    if item.is_class and (bases := surface.public_bases(item)):
        yield f"Derives from `{bases[0]}`."
    yield _text(item)
    if item.is_class:
        members = surface.members(item)
        arguments = {each.name for each in entry.parameters}
        yield "\n".join(
            _attribute(member)
            for member in members
            if member.is_attribute and (member.has_docstring or member.name not in arguments)
        )
        for method in (member for member in members if member.is_function):
            yield f"### {entry.name}.{method.name}".replace("__", r"\_\_")
            yield _signatures(method, method.name)
            yield _text(method)


def _is_inherited(cls):
    """Whether its constructor is shown under a public base."""
    maker = cls.all_members["__init__"]
    return maker.is_alias and maker.final_target.parent.name in surface.public_bases(cls)


def _text(item):
    return item.docstring.value if item.docstring else ""


def _attribute(item):
    code = f"{item.name}: {item.annotation}" if item.annotation else item.name
    if item.labels == {"class-attribute", "instance-attribute"} and len(str(item.value)) < 30:
        code += f" = {item.value}"
    return f"- `{code}` {' '.join(_text(item).split())}".rstrip()


def _signatures(item, name):
    forms = (item.is_function and item.overloads) or [item]
    return "\n".join(["```pyi", *(_signature(form, name) for form in forms), "```"])


def _signature(item, name):
    parts, starred = [], False
    for each in surface.parameters(item):
        stars = {ParameterKind.var_positional: "*", ParameterKind.var_keyword: "**"}.get(each.kind)
        if each.kind is ParameterKind.keyword_only and not starred:
            parts.append("*")
        starred = starred or each.kind in (ParameterKind.keyword_only, ParameterKind.var_positional)
        part = (stars or "") + each.name + (f": {each.annotation}" if each.annotation else "")
        parts.append(
            part if stars or each.default is None else f"{part} = {surface.default_of(each)}"
        )
    kinds = sorted(item.labels & {"async", "classmethod", "staticmethod"}, reverse=True)
    head = "".join("async " if kind == "async" else f"@{kind}\n" for kind in kinds) + name
    tail = f" -> {item.returns}" if item.is_function else ""
    if len(line := f"{head}({', '.join(parts)}){tail}") <= WIDTH:
        return line
    return "\n".join([f"{head}(", *(f"    {part}," for part in parts), f"){tail}"])


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file, text in pages().items():
        (FOLDER / file).write_text(text, "utf-8")
