"""`treadle packs`: find, install, copy, write and run packs."""

import inspect
import os
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.cli.options import check_fit, parsed_object, parsed_settings
from treadle.cli.terminal import JsonFlag, leave, show, show_json, table, tell
from treadle.support.errors import InputError

if TYPE_CHECKING:
    from treadle.packs.download_log import Download
    from treadle.packs.entry import Entry
    from treadle.packs.sources import Source

app = typer.Typer(help="List, install, copy, write and run packs.", no_args_is_help=True)

PackArgument = Annotated[
    str,
    typer.Argument(
        metavar="PACK", help="A name, a class, a folder, a git URL or a requirement with a version."
    ),
]
FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A new or an empty folder.")]
CatalogueOption = Annotated[
    list[str] | None,
    typer.Option(
        "--catalogue", metavar="PATH_OR_URL", help="Read before those in TREADLE_CATALOGUES."
    ),
]
YesFlag = Annotated[bool, typer.Option("--yes", "-y", help="Install without asking.")]


@app.command("list")
def list_packs(catalogues: CatalogueOption = None, as_json: JsonFlag = False) -> None:
    """List the packs that are built in, installed or in a catalogue, and the downloads."""
    from treadle.packs import catalogue, download_log

    entries, downloads = catalogue.everything(catalogues or ()), download_log.downloads()
    if as_json:
        made = [download.model_dump(mode="json", exclude={"format"}) for download in downloads]
        show_json({"packs": [_facts(entry) for entry in entries], "downloads": made})
        return
    rows = [[e.name, e.class_name, e.version, e.status, _short(e.description)] for e in entries]
    show(table([["NAME", "CLASS", "VERSION", "STATUS", "DESCRIPTION"], *rows]))
    if downloads:
        heading = ["DOWNLOADED", "VERSION", "SOURCE", "TIME", "COPIED TO"]
        show("\n" + table([heading, *map(_download_row, downloads)]))


def _short(description: str) -> str:
    return shorten(description, 100, placeholder="...")


def _download_row(download: "Download") -> list[str]:
    time = f"{download.time.astimezone():%Y-%m-%d %H:%M}"
    return [download.name, download.version, download.source, time, download.folder or ""]


def _facts(entry: "Entry") -> dict[str, str | None]:
    facts = {
        "name": entry.name,
        "class": entry.class_name,
        "description": entry.description,
        "status": entry.status,
        "package": entry.package,
        "version": entry.version,
        "source": str(entry.source or ""),
        "requires_python": entry.requires_python,
        "requires_treadle": entry.requires_treadle,
    }
    return {key: value or None for key, value in facts.items()}


@app.command("show")
def show_pack(
    pack: PackArgument, catalogues: CatalogueOption = None, as_json: JsonFlag = False
) -> None:
    """Show a pack's facts, README and example, without importing it."""
    from treadle.packs.sources import Source

    entry = _find(pack, catalogues)
    if isinstance(entry, Source):
        raise _not_installed(pack)
    readme, example = entry.readme(), entry.example()
    if as_json:
        show_json({**_facts(entry), "readme": readme or None, "example": example or None})
        return
    rows = [[k.replace("_", " ").capitalize(), v] for k, v in _facts(entry).items() if v]
    parts = [table(rows), readme, example and f"example.py:\n\n{example}"]
    show("\n\n".join(part.strip() for part in parts if part))


@app.command()
def install(
    pack: PackArgument,
    yes: YesFlag = False,
    catalogues: CatalogueOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Install a pack into the environment that treadle runs in."""
    from treadle.packs import catalogue, download
    from treadle.packs.entry import Entry

    entry = catalogue.find(pack, catalogues or ())
    if isinstance(entry, Entry) and entry.status in ("built-in", "installed"):
        message = f"{entry.name} {entry.version} is already installed."
    else:
        _confirm(entry, yes)
        entry = download.install(entry)
        message = f"Installed {entry.name} {entry.version}."
    show_json(_facts(entry)) if as_json else show(message)


@app.command()
def copy(
    pack: PackArgument,
    folder: FolderArgument,
    yes: YesFlag = False,
    catalogues: CatalogueOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Copy a pack as a package of your own, to edit and run."""
    from treadle.packs import download, loader, template
    from treadle.support.tracebacks import users_code

    template.check_empty(folder)
    found = _find(pack, catalogues)
    if download.is_missing(found):
        _confirm(found, yes)
    entry = download.obtain(found)
    with users_code(f"Importing {entry.name}"):
        loader.load(entry)
    template.write_copy(entry, folder)
    _written(folder, f"Copied {entry.name} to", as_json)


@app.command()
def new(folder: FolderArgument, as_json: JsonFlag = False) -> None:
    """Write a new pack, named after its folder, with a README, an example and a test."""
    from treadle.packs import template

    entry = template.write_new(folder)
    _written(folder, f"Wrote {entry.class_name} in", as_json)


def _written(folder: Path, did: str, as_json: bool) -> None:
    from treadle.packs.entry import described_in

    if as_json:
        entry = described_in(folder / "pyproject.toml")[0]
        show_json({**_facts(entry), "folder": str(folder.resolve())})
    else:
        path = str(folder) if len(folder.parts) != 1 else f".{os.sep}{folder}"
        show(f"{did} {folder}. Edit it, and run it with: treadle packs run {shlex.quote(path)} ...")


@app.command()
def run(
    pack: PackArgument,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="ARG", help="Text arguments of run().")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="An argument of the pack's class: JSON, or text."
        ),
    ] = None,
    given: Annotated[
        str, typer.Option("--input", metavar="JSON", help="Keyword arguments of run().")
    ] = "{}",
    catalogues: CatalogueOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a pack that is built in, installed or in a folder."""
    from treadle.cli.report import result_text
    from treadle.packs import download, loader
    from treadle.support.concurrency import asyncio_run
    from treadle.support.tracebacks import users_code, users_traceback
    from treadle.workflow.core import plain

    keywords, options = parsed_object(given, "--input"), parsed_settings(settings)
    found = _find(pack, catalogues)
    if download.is_missing(found):
        raise _not_installed(pack)
    entry = download.obtain(found)
    if entry.status != "folder" and Path(pack, "pyproject.toml").is_file():
        tell(f"Running the {entry.status} pack. For the one in the folder, give ./{pack}")
    with users_code(f"Importing {entry.name}"):
        kind = loader.load(entry)
    check_fit(kind, entry.class_name, [], options, "--set KEY=VALUE")
    check_fit(kind.run, "run", arguments or (), keywords, "ARG or --input JSON")
    try:
        with redirect_stdout(sys.stderr):  # what the pack prints is not its result
            result = kind(**options).run(*(arguments or ()), **keywords)
            result = asyncio_run(result) if inspect.isawaitable(result) else result
    except KeyboardInterrupt:
        tell("\nInterrupted.")
        leave(130)
    except Exception as error:
        tell(f"Error: {entry.name} failed.\n{users_traceback(error)}")
        raise typer.Exit(1) from error
    if as_json:
        show_json({"pack": entry.name, "result": plain.jsonable(plain.of(result))})
    elif result is not None:
        show("\n".join(map(result_text, result if isinstance(result, list) else [result])))


def _find(pack: str, catalogues: list[str] | None) -> "Entry | Source":
    from treadle.packs import catalogue, download

    return download.present(catalogue.find(pack, catalogues or ()))


def _not_installed(pack: str) -> InputError:
    from treadle.packs.sources import without_secrets

    pack = without_secrets(pack)
    return InputError(f"{pack} is not installed. Run: treadle packs install {shlex.quote(pack)}")


def _confirm(found: "Entry | Source", yes: bool) -> None:
    from treadle.packs.entry import Entry
    from treadle.packs.installer import check_versions

    what = str(found)
    if isinstance(found, Entry):
        check_versions(found.name, found.requires_python, found.requires_treadle)
        what = f"{found.name} from {found.source}"
    tell(f"This installs {what}, with its dependencies, into {sys.prefix}.")
    if not yes:
        tell("Its code will run with your rights. Install it? [y/N] ", end="")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise InputError("Nothing was installed. Answer y, or give --yes.")
