from typer.testing import CliRunner

from treadle.cli import app


def test_evaluators_move_to_treadle_and_the_others_get_advice(tmp_path):
    program = tmp_path / "app.py"
    program.write_text(
        "from llama_index.core.evaluation import CorrectnessEvaluator, EvaluationResult\n"
        "from llama_index.evaluation.faithfulness import FaithfulnessEvaluator\n"
        "from llama_index.core.evaluation import BatchEvalRunner\n"
    )
    done = CliRunner().invoke(app, ["migrate", str(program), "--write"])
    assert program.read_text().splitlines()[:2] == [
        "from treadle import CorrectnessEvaluator, EvaluationResult",
        "from treadle import FaithfulnessEvaluator",
    ]
    assert "run_jobs" in done.output
