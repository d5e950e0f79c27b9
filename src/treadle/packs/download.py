"""Getting a pack or an integration: finding it, installing it if need be, and importing it."""

import os
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from treadle.packs import catalogue, installer, template
from treadle.packs.entry import Entry, described_in, packs_of
from treadle.packs.loader import attribute, load
from treadle.packs.sources import Source, parse_source
from treadle.support.errors import InputError


def download_llama_pack(
    llama_pack_class: str,
    download_dir: str | os.PathLike[str] | None = None,
    *,
    catalogues: Sequence[str | os.PathLike[str]] = (),
) -> type[Any]:
    """A pack's class. Its package is installed into the running environment if it is missing.

    Give the pack's class name or short name, or spell out a source: a requirement with a version,
    a git URL or a folder. `catalogues` are paths or URLs of catalogue files, read before those in
    `TREADLE_CATALOGUES`. An unknown name, or a class that is not a pack, is a `ValueError`; a
    failed install is an `InstallError`.

    With `download_dir`, an editable copy is written there, and the class comes from the copy. A
    later call loads that copy again, with your edits. Any other folder must be new or empty.
    """
    files = [catalogues] if isinstance(catalogues, str | os.PathLike) else catalogues
    if download_dir is None:
        return load(obtain(catalogue.find(llama_pack_class, files)))
    folder = Path(download_dir).expanduser().resolve()
    copy = _copy_in(folder)
    if copy and llama_pack_class in copy.copied_from.split(":"):
        return load(copy)
    found = present(catalogue.find(llama_pack_class, files))
    if not (copy and isinstance(found, Entry) and copy.copied_from == template.origin(found)):
        template.check_empty(folder)
        template.write_copy(obtain(found), folder)
        copy = _copy_in(folder)
        assert copy
    return load(copy)


def download_integration(module_str: str, module_import_str: str, cls_name: str) -> Any:
    """The class `cls_name` of the module `module_import_str`, which need not be a pack.

    `module_str` is the package: a requirement, a git URL or a folder. It is installed into the
    running environment if it is missing; `InstallError` gives the installer's reason if that fails.
    """
    source = parse_source(module_str)
    if not all(part.isidentifier() for part in (*module_import_str.split("."), cls_name)):
        raise InputError(f"{module_import_str!r} and {cls_name!r} must name a module and a class.")
    if not installer.installed_from(source):
        installer.install(source)
    return attribute(module_import_str, cls_name)


def present(found: Entry | Source) -> Entry | Source:
    """A source's pack if it is installed already, or else what was given."""
    if isinstance(found, Source) and (package := installer.installed_from(found)):
        return catalogue.only(packs_of(package), found)
    return found


def is_missing(found: Entry | Source) -> bool:
    return isinstance(found, Source) or found.status == "available"


def obtain(found: Entry | Source) -> Entry:
    """The pack, ready to load."""
    found = present(found)
    return found if isinstance(found, Entry) and not is_missing(found) else install(found)


def install(found: Entry | Source) -> Entry:
    """Install a pack, unless its package turns out not to hold it or to need other versions."""
    source = found.source if isinstance(found, Entry) else found
    assert source
    if isinstance(found, Entry):
        installer.check_versions(found.name, found.requires_python, found.requires_treadle)

    def pack_in(package: metadata.Distribution) -> Entry:
        if isinstance(found, Source):
            return catalogue.only(packs_of(package), source)
        if entry := catalogue.within(found, package):
            return entry
        raise InputError(
            f"{source} has no `treadle.packs` entry point for {found.class_name}, and nothing was "
            "installed. Correct the pack's `class`, or give its `module`."
        )

    def check(package: metadata.Distribution) -> None:
        entry = pack_in(package)
        installer.check_versions(entry.name, treadle=entry.requires_treadle)

    return pack_in(installer.install(source, check))


def _copy_in(folder: Path) -> Entry | None:
    return next((e for e in described_in(folder / "pyproject.toml") if e.copied_from), None)
