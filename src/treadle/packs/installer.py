"""Installs a package into the running environment, with pip or uv.

A package is first unpacked alone in a scratch folder, so that its own metadata is checked while the
environment is untouched. The name `treadle` on an index may be a stranger's, so the installer is
never left free to choose a package of that name.
"""

import importlib
import json
import os
import platform
import shutil
import site
import subprocess
import sys
from collections.abc import Callable, Iterable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from treadle.packs import download_log
from treadle.packs.sources import Source, is_treadle, without_secrets
from treadle.support.errors import InputError, InstallError

_REASON = 4000  # characters, from the end of the installer's output


def check_versions(what: str, python: str = "", treadle: str = "") -> None:
    """Refuse what needs another Python or treadle than the running ones."""
    for name, needed, present in (
        ("Python", python, platform.python_version().rstrip("+")),
        ("treadle", treadle, metadata.version("treadle")),
    ):
        if not SpecifierSet(needed).contains(present, prereleases=True):
            raise InputError(
                f"{what} needs {name} {needed}, and this is {present}. Nothing was installed. "
                f"Use another version of it, or of {name}."
            )


def installed_from(source: Source) -> metadata.Distribution | None:
    """The installed package that `source` stands for, if there is one."""
    wanted = source.requirement
    if wanted and not (wanted.url or wanted.extras):
        names = [wanted.name]
    else:
        latest = {d.name: d.source for d in download_log.downloads() if not d.folder}
        names = [name for name, origin in latest.items() if origin == str(source)]
    for name in names:
        for package in metadata.distributions(name=name):
            fits = not wanted or wanted.specifier.contains(package.version, prereleases=True)
            return package if fits else None
    return None


def install(
    source: Source, check: Callable[[metadata.Distribution], None] | None = None
) -> metadata.Distribution:
    """Install and record a package. `check` sees it first, and may raise to refuse it."""
    if source.path and not source.path.exists():
        raise InputError(f"There is no folder or file {source}.")
    has_pip = find_spec("pip") is not None
    command = [sys.executable, "-P", "-m", "pip", "install", "--no-input"] if has_pip else _uv()
    with TemporaryDirectory(prefix="treadle-") as scratch:
        unpacked, pins, ban = (Path(scratch, name) for name in ("package", "pins.txt", "ban.txt"))
        _run([*command, "--no-deps", "--target", str(unpacked)], source)
        package = next(iter(metadata.distributions(path=[str(unpacked)])), None)
        if package is None:
            raise InstallError(f"{source} gives no package for this Python and platform.")
        name = canonicalize_name(package.name)
        if name == "treadle" or any((unpacked / f).exists() for f in ("treadle", "treadle.py")):
            raise _replaces_treadle(source)
        extras = _checked_extras(package, source)
        if check:
            check(package)

        lines = [f"treadle=={metadata.version('treadle')}"]
        if source.requirement and not source.requirement.url:
            lines.append(f"{name}=={package.version}")  # the one that was checked
        pins.write_text("\n".join(lines), "utf-8")
        options = ["--constraint", pins.as_uri()]  # as a URL, since uv splits a path at spaces
        if not has_pip:  # pip keeps an installed package that fits; uv may look for another
            ban.write_text("treadle; sys_platform == 'never'", "utf-8")
            options += ["--override", ban.as_uri(), "--reinstall-package", name]
        elif package.requires:  # one of those may ask for a treadle by URL, which beats the pin
            plan = Path(scratch, "plan.json")
            _run([*command, *options, "--dry-run", "--report", str(plan)], source, *extras)
            for planned in json.loads(plan.read_bytes())["install"]:
                if canonicalize_name(planned["metadata"]["name"]) == "treadle":
                    raise _replaces_treadle(f"A dependency of {source}")
        _run([*command, *options], source, *extras)

    if site.ENABLE_USER_SITE:  # pip may just have made that folder
        site.addsitedir(site.getusersitepackages())
    importlib.invalidate_caches()
    package = metadata.distribution(name)
    if any(file.suffix == ".pth" for file in package.files or ()):
        site.addsitedir(str(package.locate_file("")))
    download_log.note(name, package.version, str(source))
    return package


def _replaces_treadle(what: object) -> InputError:
    return InputError(f"{what} would replace treadle itself. Nothing was installed.")


def _uv() -> list[str]:
    uv = shutil.which(os.environ.get("UV", "uv")) or shutil.which("uv")
    if uv is None:
        raise InstallError(
            "This environment has no pip, and uv is not on PATH. Install uv, or run "
            f"`{sys.executable} -m ensurepip`."
        )
    return [uv, "pip", "install", "--color", "never", "--python", sys.executable]


def _checked_extras(package: metadata.Distribution, source: Source) -> list[str]:
    """Check the versions that a package needs, and give what its extras of treadle stand for."""
    what = f"{package.name} {package.version}"
    check_versions(what, python=(package.metadata.get_all("Requires-Python") or [""])[0])
    extras: set[str] = set()
    for needed in _requirements(package, source.requirement.extras if source.requirement else ()):
        if is_treadle(needed):
            if needed.url:
                raise _replaces_treadle(what)
            check_versions(what, treadle=str(needed.specifier))
            extras |= needed.extras
    own = metadata.distribution("treadle")
    added = set(_requirements(own, extras)) - set(_requirements(own, ()))
    return sorted(str(needed).partition(";")[0] for needed in added)


def _requirements(package: metadata.Distribution, extras: Iterable[str]) -> list[Requirement]:
    return [
        needed
        for needed in map(Requirement, package.requires or ())
        if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *extras))
    ]


def _run(command: list[str], source: Source, *others: str) -> None:
    done = subprocess.run(
        [*command, "--", source.argument, *others],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        reason = without_secrets(done.stdout).strip()[-_REASON:]
        raise InstallError(f"{source} could not be installed. The installer said:\n{reason}")
