"""Finding the workflow that `FILE_OR_MODULE:NAME` names."""

import inspect
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from treadle.cli.terminal import tell
from treadle.journal.protocol import Journal
from treadle.packs.base import BaseLlamaPack
from treadle.support.concurrency import asyncio_run
from treadle.support.errors import InputError, TreadleError, did_you_mean
from treadle.support.tracebacks import users_code
from treadle.workflow.definition.base import graph_of, prepare
from treadle.workflow.definition.graph import Graph
from treadle.workflow.workflow import Workflow

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def load_workflow(target: str) -> Workflow:
    """The workflow object, checked. A class or a factory is called with no arguments."""
    workflow = _made(target, _find(target))
    prepare(workflow)
    return workflow


def load_named(targets: list[str], model: str | None = None) -> dict[str, Workflow]:
    """The workflows by their NAMEs, which is how servers and workers know them.

    A folder gives `research` and `search`, with this `model`.
    """
    named: dict[str, Workflow] = {}
    for target in targets:
        if Path(target).is_dir() or not (":" in target or target.endswith(".py")):
            found = _over_folder(target, model)
        else:
            found = {target.rpartition(":")[2]: load_workflow(target)}
        if named.keys() & found.keys():
            raise InputError("Two targets have the same NAME. Rename one, or leave it out.")
        named |= found
    return named


def load_served(targets: list[str]) -> tuple[dict[str, Workflow], Journal | None]:
    """As `load_named`, where a target may be a `WorkflowServer` too; and their own journal, if
    any."""
    from treadle.server.server import WorkflowServer, given_journal, own_journal, workflows_of

    is_code = [target for target in targets if ":" in target and not Path(target).is_dir()]
    servers = {t: found for t in is_code if isinstance(found := _find(t), WorkflowServer)}
    named = load_named([target for target in targets if target not in servers])
    for server in servers.values():
        named |= workflows_of(server)
    return named, next(filter(None, map(given_journal, servers.values())), None) or own_journal(
        named
    )


def _over_folder(path: str, model: str | None) -> dict[str, Workflow]:
    """The first sync runs beside the server, whose page shows its progress."""
    from treadle.models.registry import resolve_llm
    from treadle.packs.builtin.research import ResearchPack
    from treadle.packs.builtin.research.served import Library, workflows_of
    from treadle.retrieval.indexes.vector import VectorStoreIndex

    if not Path(path).expanduser().exists():
        raise InputError(
            f"{path!r} is neither a folder nor FILE_OR_MODULE:NAME, such as orders.py:Orders."
        )
    llm, library = resolve_llm(model), Library(VectorStoreIndex.for_folder(path))

    def sync() -> None:
        try:
            library.sync()
        except TreadleError as error:
            return tell(f"{path} could not be indexed. {error}")
        status = library.status()
        skipped = " `treadle index` and the page name those that were skipped." * bool(
            status["skipped"]
        )
        tell(f"Indexed {path}: {status['files']:,} files.{skipped}")

    threading.Thread(target=sync, daemon=True).start()
    return workflows_of(ResearchPack(library.index, llm), library)


def load_graph(target: str) -> tuple[Graph, Workflow | None]:
    """The graph, even a wrong one, and the workflow object unless its class needs arguments."""
    found = _find(target)
    if isinstance(found, type) and issubclass(found, Workflow) and _needed(found):
        return graph_of(found), None
    workflow = _made(target, found)
    return graph_of(workflow), workflow


def pack_target(workflow_name: str) -> str | None:
    """The target of the one installed pack whose class has this name."""
    from treadle.packs.catalogue import installed

    packs = [entry for entry in installed() if entry.class_name == workflow_name]
    return f"{packs[0].module}:{workflow_name}" if len(packs) == 1 else None


def _needed(factory: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(factory).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in _VARIADIC]


def _made(target: str, found: object) -> Workflow:
    makers = (Workflow, BaseLlamaPack)
    is_factory = issubclass(found, makers) if isinstance(found, type) else callable(found)
    if is_factory and callable(found):
        if needed := _needed(found):
            raise InputError(
                f"{target} needs arguments ({', '.join(needed)}). Name a workflow object, or a "
                "function without parameters that makes one."
            )
        with users_code(f"Calling {target}"):
            found = found()
            found = asyncio_run(found) if inspect.iscoroutine(found) else found
    if isinstance(found, BaseLlamaPack):
        found = found.get_modules().get("workflow", found)
    if not isinstance(found, Workflow):
        found = getattr(found, "workflow", found)  # a guarded agent's
    if not isinstance(found, Workflow):
        raise InputError(
            f"{target} gives {found!r:.60}. Name a workflow or an agent, its class, or a function "
            "that makes one."
        )
    return found


def _find(target: str) -> object:
    source, _, name = target.rpartition(":")
    if not (source and name.isidentifier()):
        raise InputError(f"{target!r} is not FILE_OR_MODULE:NAME, such as orders.py:Orders.")
    module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    if not hasattr(module, name):
        known = [key for key, value in vars(module).items() if _is_workflow(value)]
        hint = did_you_mean(name, known) or (
            f" Its workflows: {', '.join(known)}." if known else ""
        )
        raise InputError(f"{source} has no {name!r}.{hint}")
    return getattr(module, name)


def _is_workflow(value: object) -> bool:
    if isinstance(value, type):
        return issubclass(value, Workflow) and not value.__module__.startswith("treadle.")
    return isinstance(value, Workflow)


def _import_file(file: Path) -> ModuleType:
    """Import a file under the name that `import` would give it, with its neighbours importable."""
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    file = file.resolve()
    for loaded in map(sys.modules.get, (file.stem, f"{file.stem}_py")):
        if loaded and getattr(loaded, "__file__", None) == str(file):  # by an earlier target
            return loaded
    is_taken = file.stem in sys.modules or file.stem in sys.stdlib_module_names
    spec = spec_from_file_location(f"{file.stem}_py" if is_taken else file.stem, file)
    assert spec and spec.loader
    sys.path.insert(0, str(file.parent))
    module = sys.modules[spec.name] = module_from_spec(spec)
    with users_code(f"Importing {file.name}"):
        spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    with users_code(f"Importing {name}"):
        try:
            if all(part.isidentifier() for part in name.split(".")):
                return import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    raise InputError(f"There is no module {name!r}. A file's name must end in .py.")
