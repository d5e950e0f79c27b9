import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import treadle

PROGRAM = Path(__file__).with_name("typed_program.py")
# Reading these would take mypy a minute, and the program uses none of their types.
UNREAD = (
    "anthropic fastapi google gguf httpx2 huggingface_hub libcst llama_index mcp numpy ollama "
    "onnxruntime openai openpyxl opentelemetry PIL psycopg docx pptx rich sse_starlette starlette "
    "temporalio typer uvicorn xllamacpp"
)


@pytest.fixture
def project(tmp_path):
    shutil.copy(PROGRAM, tmp_path)
    names = "".join(f"    {name},\n" for name in treadle.__all__)
    (tmp_path / "star.py").write_text(
        f"from treadle import *\n\nnames: list[object] = [\n{names}]\n"
    )
    return tmp_path


def passes(project, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=project, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_program_runs(project):
    passes(project, PROGRAM.name)


def test_strict_mypy_infers_the_programs_types(project):
    modules = ",".join(f"{name}.*" for name in UNREAD.split())
    (project / "mypy.ini").write_text(
        f"[mypy]\n[mypy-{modules}]\nfollow_imports = skip\nfollow_imports_for_stubs = true"
    )
    passes(project, "-m", "mypy", "--strict", ".")


def test_strict_pyright_infers_the_programs_types(project):
    settings = {
        "typeCheckingMode": "strict",
        "reportUnnecessaryTypeIgnoreComment": "error",
        "reportWildcardImportFromLibrary": "none",
    }
    (project / "pyrightconfig.json").write_text(json.dumps(settings))
    # With --outputjson, pyright's launcher doesn't ask PyPI for a newer version.
    passes(project, "-m", "pyright", "--pythonpath", sys.executable, "--outputjson")
