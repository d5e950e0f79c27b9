import json
import subprocess
import sys


def test_help_loads_nothing_of_packs():
    program = "import sys, treadle.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"treadle.packs", "packaging", "pydantic"}.isdisjoint(loaded)


def test_listing_and_showing_import_no_pack_and_keep_text_inert(treadle):
    info = treadle.cwd / "lib/loud-2.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: loud\nVersion: 2\nSummary: Shouts\n\nIts README.")
    (info / "entry_points.txt").write_text("[treadle.packs]\nLoudPack = loud:LoudPack")
    (info.parent / "loud.py").write_text("raise SystemExit('imported')")
    (treadle.cwd / "packs.toml").write_text(
        'format = 1\n[[pack]]\nname = "tides"\nclass = "TidePack"\n'
        'source = "git+http://ann:s3cret@127.0.0.1/t.git"\ndescription = "\\u001b[2J[red]\\nTides"'
    )
    treadle.env |= {"PYTHONPATH": str(info.parent), "TREADLE_CATALOGUES": "packs.toml"}

    listed = json.loads(treadle("packs", "list", "--json").stdout)["packs"]
    statuses = {(pack["name"], pack["status"]) for pack in listed}
    assert {("research", "built-in"), ("loud", "installed"), ("tides", "available")} <= statuses
    assert "\\x1b[2J[red] Tides" in treadle("packs", "list").stdout
    assert "Its README." in treadle("packs", "show", "LoudPack").stdout
    assert "git+http://127.0.0.1/t.git" in treadle("packs", "show", "tides").stdout
    assert "treadle packs install tides" in treadle("packs", "run", "tides", code=1).stderr
    asked = treadle("packs", "install", "tides", code=1).stderr
    assert "tides from git+http://127.0.0.1/t.git" in asked and "--yes" in asked


def test_a_pack_runs_from_its_folder_and_mistakes_are_named(treadle):
    assert json.loads(treadle("packs", "new", "tides", "--json").stdout)["class"] == "TidesPack"
    run = ("packs", "run", "tides")
    done = treadle(*run, "--set", "greeting=Ahoy", "--input", '{"name": "sea"}', "--json")
    assert json.loads(done.stdout) == {"pack": "tides", "result": "Ahoy, sea!"}
    assert "Did you mean 'greeting'" in treadle(*run, "--set", "greting=Ahoy", code=1).stderr
    assert "required argument: 'name'" in treadle(*run, code=1).stderr
    (treadle.cwd / "tides/tides/pack.py").write_text("\n1 / 0")
    assert "pack.py, line 2: ZeroDivisionError" in treadle(*run, code=1).stderr


def test_new_refuses_a_full_folder_and_a_name_that_cannot_be_imported(treadle):
    assert "not an empty folder" in treadle("packs", "new", "docs", code=1).stderr
    assert "can't name a package" in treadle("packs", "new", "3d", code=1).stderr
    assert "is taken" in treadle("packs", "new", "json", code=1).stderr


def test_a_pack_says_how_its_runs_are_continued(treadle):
    info = treadle.cwd / "lib/tides-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: tides\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[treadle.packs]\nTidesPack = tides:TidesPack")
    (info.parent / "tides").mkdir()
    (info.parent / "tides/pack.toml").write_text(
        '[tool.treadle.pack]\nclass = "TidesPack"\nto-continue = "run `tides --again {run_id}`"'
    )
    (treadle.cwd / "named.py").write_text(
        "from treadle import StartEvent, StopEvent, Workflow, step\n"
        "class TidesPack(Workflow):\n"
        "    @step\n"
        "    async def stop(self, ev: StartEvent) -> StopEvent:\n"
        "        return StopEvent()\n"
        "tides = TidesPack(workflow_name='TidesPack')\n"
        "research = TidesPack(workflow_name='ResearchPack')\n"
    )
    treadle.env |= {"PYTHONPATH": str(info.parent)}
    treadle("run", "named.py:tides", "--run-id", "t")
    treadle("run", "named.py:research", "--run-id", "r")

    assert "run `tides --again t`." in treadle("runs", "resume", "t", code=1).stderr
    advice = "repeat its `treadle research` command with --run-id r."
    assert advice in treadle("runs", "resume", "r", code=1).stderr
