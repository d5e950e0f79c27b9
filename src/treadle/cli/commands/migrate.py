"""`treadle migrate`: a LlamaIndex program's imports become treadle's."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from treadle.cli.terminal import JsonFlag, show, show_json, tell

_EXPLANATIONS = {
    "missing": "treadle has no {name}, so it is still imported from {module}",
    "wrapped": "{name} stays in {module}, and its objects go through from_llama_index",
    "unwrapped": "treadle has no {name}; wherever one is built, pass it to from_llama_index",
    "isinstance": "what from_llama_index returns is not an instance of {name}",
    "star": "the names that come from {module} can't be told; import them one by one",
    "string": "a string names {module}.{name}, and is left as it is",
    "keyword": "treadle's {module} takes no keyword {name}",
    "attribute": "treadle's {module} has no attribute {name}",
    "private": "{name} is private to treadle's {module}, and may mean something else or go",
    "value": "treadle has no {module} {name}",
    "storage": "treadle persists an index as *.treadle, with no {name}; test for its folder",
    "tool_calls": "a message's calls are its .tool_calls, and never in {module}",
    "mixed": "LlamaIndex's {module} is given treadle's {name}, and takes only LlamaIndex's own",
}
_DEFAULTS = (
    "Note: treadle's default models are local ones, not OpenAI's. If the program relies on the "
    "defaults, set Settings.llm and Settings.embed_model."
)


def migrate(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Python files, notebooks or folders.")
    ],
    write: Annotated[bool, typer.Option("--write", help="Save the changes.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Rewrite a LlamaIndex program's imports to treadle's, and show the diff."""
    from treadle.interop.migrate.advice import advice
    from treadle.interop.migrate.files import migrate_file
    from treadle.interop.migrate.project import source_files

    files = source_files(paths)
    report: dict[str, list[dict[str, Any]]] = {"changed": [], "left": [], "failed": []}
    for path in files:
        outcome, file = migrate_file(path, write), {"file": str(path)}
        if outcome.diff:
            report["changed"].append(file | {"diff": outcome.diff})
            if not as_json:
                show(outcome.diff)
        report["left"] += [file | asdict(leftover) for leftover in outcome.leftovers]
        report["failed"] += [file | {"cell": cell, "reason": why} for cell, why in outcome.failures]
    if as_json:
        show_json({"written": write, **report})
    else:
        for left in report["left"]:
            said = _EXPLANATIONS[left["reason"]].format(**left)
            if instead := advice(left["module"], left["name"], left["reason"]):
                said += f". {instead}"
            show(f"{_where(left)}: {said}.")
    for failure in report["failed"]:
        tell(f"Skipped {_where(failure)}: {failure['reason'].rstrip('.')}.")
    if report["changed"]:
        tell(_DEFAULTS)
    changed = f"{len(report['changed'])} of {len(files)} file{'s' * (len(files) != 1)}"
    if write or not report["changed"]:
        tell(f"Changed {changed}.")
    else:
        tell(f"Would change {changed}. Add --write to save the changes.")
    if report["failed"]:
        raise typer.Exit(1)


def _where(row: dict[str, Any]) -> str:
    if row["cell"] is None:
        return f"{row['file']}:{row['line']}" if "line" in row else str(row["file"])
    return f"{row['file']}, cell {row['cell']}" + (f", line {row['line']}" if "line" in row else "")
