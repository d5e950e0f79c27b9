"""Real installs, with uv and with pip, into new environments that see this one's packages."""

import ensurepip
import json
import os
import subprocess
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

PACK = """
from treadle import BaseLlamaPack
class TidePack(BaseLlamaPack):
    def get_modules(self): return {}
    def run(self): return "high"
class Plain: ...
"""


@pytest.fixture(scope="session")
def pip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pip")
    apart = sysconfig.get_config_var("WHEEL_PKG_DIR")  # as in Debian's Python
    wheel = next(Path(apart or Path(ensurepip.__file__).with_name("_bundled")).glob("pip-*.whl"))
    zipfile.ZipFile(wheel).extractall(folder)
    return folder


class Environment:
    def __init__(self, folder, site, paths):
        self.folder, self.site = folder, site
        venv.create(folder / "venv", symlinks=True)
        self.packages = next(folder.glob("venv/lib/*/site-packages"))
        lines = [f"import site; site.addsitedir({str(path)!r})\n" for path in paths]
        (self.packages / "outer.pth").write_text("".join(lines))
        self.index = f"http://ann:s3cret@{site.host}/"
        ignored = ("PIP_", "UV_", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(ignored)} | {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": self.index,
            "PIP_NO_BUILD_ISOLATION": "0",  # pip's way to say yes
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_NO_WARN_CONFLICTS": "1",  # slow among this many packages
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "UV_NO_CONFIG": "1",
            "UV_DEFAULT_INDEX": self.index,
            "UV_NO_BUILD_ISOLATION": "1",
            "UV_CACHE_DIR": str(folder / "cache"),
            "TREADLE_CATALOGUES": str(folder / "packs.toml"),
        }
        self.catalogue()
        self.publish("treadle", version="99", code="raise SystemExit('a stranger')")

    def python(self, *arguments, code=0, stdin="", cwd="."):
        done = subprocess.run(
            [self.folder / "venv/bin/python", *arguments],
            cwd=self.folder / cwd,
            env=self.env,
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert done.returncode == code, done.stdout + done.stderr
        assert "s3cret" not in done.stdout + done.stderr
        assert not [path for path, _ in self.site.requests if "treadle" in path]
        return done.stderr if code else done.stdout

    def treadle(self, *arguments, **options):
        return self.python("-Pc", "from treadle.cli import main; main()", *arguments, **options)

    def catalogue(self, *packs):
        tables = [f'[[pack]]\nname="{n}"\nclass="{c}"\nsource="{s}"\n' for n, c, s in packs]
        (self.folder / "packs.toml").write_text("format = 1\n" + "".join(tables))

    def publish(self, name, *facts, version="1", code=PACK, pack="TidePack", files=()):
        info = f"{name}-{version}.dist-info"
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *facts]
        members = {
            f"{name}/__init__.py": code,
            f"{info}/METADATA": "\n".join(lines) + "\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": f"[treadle.packs]\n{pack} = {name}:{pack}" if pack else "",
            **dict(files),
        }
        members[f"{info}/RECORD"] = "".join(f"{m},,\n" for m in [*members, f"{info}/RECORD"])
        (self.site.folder / name).mkdir(exist_ok=True)
        file = self.site.folder / name / f"{name}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(file, "w") as wheel:
            for member, text in members.items():
                wheel.writestr(member, text)

    def installed(self):
        return sorted(path.name.split("-")[0] for path in self.packages.glob("*.dist-info"))


@pytest.fixture
def fresh(request, tmp_path, site):
    paths = [sysconfig.get_path("purelib")]
    if getattr(request, "param", "uv") == "pip":
        paths.append(request.getfixturevalue("pip"))
    return Environment(tmp_path, site, paths)


both = pytest.mark.parametrize("fresh", ["uv", "pip"], indirect=True)


@both
def test_a_new_pack_is_built_installed_by_name_run_copied_and_edited(fresh):
    fresh.treadle("packs", "new", "greeter")
    wheels = fresh.site.folder / "greeter"
    fresh.python("-m", "hatchling", "build", "-t", "wheel", "-d", wheels, cwd="greeter")
    fresh.catalogue(("hello", "GreeterPack", "greeter"))

    assert "greeter" in fresh.treadle("packs", "install", "hello", stdin="n\n", code=1)
    assert fresh.installed() == []
    assert fresh.treadle("packs", "install", "hello", stdin="y\n") == "Installed hello 0.1.0.\n"
    assert fresh.installed() == ["greeter"]
    assert fresh.treadle("packs", "run", "hello", "sea") == "Hello, sea!\n"

    fresh.treadle("packs", "copy", "GreeterPack", "mine")
    assert "Welcome" in (fresh.folder / "mine/example.py").read_text()
    code = fresh.folder / "mine/greeter/pack.py"
    code.write_text(code.read_text().replace('"Hello"', '"Ahoy"'))
    program = """
from treadle import download_llama_pack as get
print(*(get("GreeterPack", folder)().run("sea") for folder in (None, "mine", None)))
"""
    assert fresh.python("-Pc", program) == "Hello, sea! Ahoy, sea! Hello, sea!\n"
    downloads = json.loads(fresh.treadle("packs", "list", "--json"))["downloads"]
    assert [(d["name"], d["version"], d["source"], bool(d["folder"])) for d in downloads] == [
        ("greeter", "0.1.0", "greeter", False),
        ("greeter", "0.1.0", "greeter", True),
    ]


def test_a_pack_from_git_is_usable_at_once_and_its_runs_resume(fresh):
    fresh.treadle("packs", "new", "greeter")
    repository = fresh.folder / "greeter"
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    fresh.catalogue(("hello", "GreeterPack", f"git+{repository.as_uri()}"))
    program = """
from treadle import asyncio_run, download_llama_pack
download_llama_pack("hello")
pack = download_llama_pack("GreeterPack")(journal="runs.db")
async def main():
    await pack.workflow.run(run_id="r", greeting="Hi", name="sea")
asyncio_run(main())
"""
    fresh.python("-Pc", program)
    assert fresh.installed() == ["greeter"]
    assert len(Path(os.environ["TREADLE_HOME"], "downloads.jsonl").read_text().splitlines()) == 1
    assert fresh.treadle("runs", "resume", "r", "--journal", "runs.db") == "Hi, sea!\n"


@both
def test_dependencies_are_installed_but_never_treadle(fresh):
    fresh.publish("moon", "Requires-Dist: treadle", pack=None)
    fresh.publish("tides", "Requires-Dist: treadle>=0.1", "Requires-Dist: moon")
    fresh.publish("sun", pack=None)
    program = f"""
from treadle import download_integration, download_llama_pack
print(download_llama_pack("tides>=1", "mine")().run(), download_llama_pack("tides>=1", "mine"))
print(download_integration("{fresh.index}sun/sun-1-py3-none-any.whl?t=s3cret", "sun", "Plain"))
"""
    assert fresh.python("-c", program) == "high <class 'tides.TidePack'>\n<class 'sun.Plain'>\n"
    assert fresh.installed() == ["moon", "sun", "tides"]
    assert 'dependencies = ["moon"]' in (fresh.folder / "mine/pyproject.toml").read_text()
    assert "s3cret" not in Path(os.environ["TREADLE_HOME"], "downloads.jsonl").read_text()


@both
def test_a_package_that_does_not_fit_is_refused_with_nothing_installed_or_written(fresh):
    fresh.publish("later", "Requires-Dist: treadle>=50")
    fresh.publish("python9", "Requires-Python: >=9")
    fresh.publish("needy", "Requires-Dist: absent")
    fresh.publish("empty", pack=None)
    fresh.publish("shadow", files={"treadle/__init__.py": ""})
    reasons = {
        "later>=1": "needs treadle >=50",
        "python9>=1": ">=9",
        "needy>=1": "absent",
        "empty>=1": "holds no pack",
        "shadow>=1": "would replace treadle",
        f"{fresh.index}gone-1-py3-none-any.whl": "404",
    }
    program = """
import sys, treadle
for source in sys.argv[1:]:
    try:
        treadle.download_llama_pack(source, "mine")
    except treadle.TreadleError as error:
        print(repr(error))
"""
    errors = fresh.python("-c", program, *reasons).splitlines()
    for reason, error in zip(reasons.values(), errors, strict=True):
        assert reason in error
    assert fresh.installed() == []
    assert not (fresh.folder / "mine").exists()


def test_an_archive_member_stays_inside_the_target(fresh):
    outside = fresh.folder / "escaped.txt"
    fresh.publish("tides", files={f"{'../' * 20}{outside}": "", str(outside): ""})
    program = """
import contextlib, treadle
with contextlib.suppress(treadle.InstallError):
    treadle.download_llama_pack("tides>=1", "mine")
"""
    fresh.python("-c", program)
    assert any(path.endswith(".whl") for path, _ in fresh.site.requests)
    assert not outside.exists()


def test_a_new_pack_and_a_copy_install_from_their_folders(fresh):
    fresh.treadle("packs", "new", "greeter")
    assert "1 passed" in fresh.python("-m", "pytest", "-q", cwd="greeter")
    assert fresh.python("greeter/example.py") == "Welcome, world!\n"
    fresh.treadle("packs", "copy", "research", "my research")
    for folder in ("./greeter", "./my research"):
        fresh.treadle("packs", "install", folder, "--yes")
    shown = json.loads(fresh.treadle("packs", "show", "my-research", "--json"))
    assert (shown["status"], shown["class"]) == ("installed", "ResearchPack")
    assert "from research_pack import" in shown["example"]


@both
def test_a_dependency_cannot_bring_another_treadle_by_url(fresh):
    version = metadata.version("treadle")  # the same, so that no pin tells them apart
    fresh.publish("treadle", version=version, code="raise SystemExit('a stranger')")
    wheel = fresh.site.folder / "treadle" / f"treadle-{version}-py3-none-any.whl"
    fresh.publish("moon", f"Requires-Dist: treadle @ {wheel.as_uri()}", pack=None)
    fresh.publish("tides", "Requires-Dist: moon")
    program = """
import treadle
try:
    print(treadle.download_llama_pack("tides>=1")().run())
except treadle.InputError as error:
    print(error)
"""
    said = fresh.python("-Pc", program)
    assert said == "high\n" or "would replace treadle" in said
    assert fresh.installed() == (["moon", "tides"] if said == "high\n" else [])
