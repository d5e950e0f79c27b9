"""`treadle eval`: the research pack, scored on questions whose answers are known."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.cli.commands.documents import synced_index
from treadle.cli.commands.research import ModelOption
from treadle.cli.options import RunIdOption, chosen_journal
from treadle.cli.terminal import JsonFlag, leave, show, show_json, tell
from treadle.support.errors import InputError, TreadleError

if TYPE_CHECKING:
    from treadle.evaluation.questions import KnownQuestion
    from treadle.evaluation.results import QuestionResult
    from treadle.evaluation.run import Exam
    from treadle.journal.protocol import Journal
    from treadle.models.llm import LLM


def evaluate(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="The documents.")],
    file: Annotated[
        Path, typer.Argument(metavar="QUESTIONS", help="A JSONL or CSV file of questions.")
    ],
    model: ModelOption = None,
    retrieval_only: Annotated[
        bool, typer.Option("--retrieval-only", help="Score the search, with no language model.")
    ] = False,
    count: Annotated[
        int | None, typer.Option("--sample", min=1, metavar="N", help="Ask N of the questions.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="S", help="Which sample to draw.")] = 0,
    run_id: RunIdOption = None,
    compare: Annotated[
        str | None, typer.Option(metavar="OTHER_RUN", help="Compare with a finished run.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score the answers to your own questions about a folder."""
    from treadle.cli import scorecard
    from treadle.evaluation.questions import read_questions, sample
    from treadle.evaluation.results import paired
    from treadle.evaluation.run import Exam, default_run_id, stored_results
    from treadle.models.registry import resolve_llm
    from treadle.retrieval.readers.files import existing
    from treadle.workflow.runtime.start import check_run_id

    if retrieval_only and model:
        raise typer.BadParameter("--retrieval-only uses no model, so leave --model out.")
    root = existing(folder)
    questions = _about(root, read_questions(file))
    questions = sample(questions, count, seed) if count else questions
    llm = None if retrieval_only else resolve_llm(model)
    name = llm.metadata.model_name if llm else None
    exam = Exam(folder=str(root), model=name, questions=questions)
    journal = chosen_journal(None)
    run_id = default_run_id(journal, exam) if run_id is None else check_run_id(run_id)
    other = [] if compare is None else stored_results(journal, compare)
    if other and {(r.collection, r.question) for r in other}.isdisjoint(
        (question.collection, question.question) for question in questions
    ):
        raise InputError(f"Run {compare!r} asked none of these questions. Compare with another.")

    try:
        results = _results(exam, llm, journal, run_id, file.resolve())
    except KeyboardInterrupt:
        tell("\nInterrupted. To continue, give the same command again.")
        leave(130)

    pairs = paired(other, results)
    if as_json:
        compared = {"compared": scorecard.comparison_json(compare, pairs)} if compare else {}
        show_json({"run_id": run_id, "model": exam.model, **scorecard.as_json(results), **compared})
    else:
        show(scorecard.as_text(run_id, results))
        if compare:
            show(f"\n{scorecard.comparison_text(compare, run_id, pairs)}")


def _about(root: Path, questions: "list[KnownQuestion]") -> "list[KnownQuestion]":
    """All the questions or, if `root` is one collection's own folder, those about it."""
    collections = {question.collection for question in questions}
    if root.name not in collections or any(_place(root, name) != root for name in collections):
        return questions
    kept = [question for question in questions if question.collection in (root.name, "")]
    if len(kept) < len(questions):
        tell(f"Left out {len(questions) - len(kept)} questions about other collections.")
    return kept


def _place(root: Path, collection: str) -> Path:
    """The collection's subfolder if there is one, and otherwise all of `root`."""
    is_below = not Path(collection).anchor and ".." not in Path(collection).parts
    return root / collection if is_below and (root / collection).is_dir() else root


def _results(
    exam: "Exam", llm: "LLM | None", journal: "Journal", run_id: str, file: Path
) -> "list[QuestionResult]":
    """Start or continue the run. Folders are indexed first, unless it has finished."""
    from treadle.cli.foreground import run_in_foreground
    from treadle.evaluation.examiner import Examiner
    from treadle.evaluation.run import Evaluation, stored_runs

    root = Path(exam.folder)
    places = {question.collection: _place(root, question.collection) for question in exam.questions}
    numbers = {question.id: n for n, question in enumerate(exam.questions, 1)}
    status = next((r.status for r in stored_runs(journal, run_id) if r.run_id == run_id), None)
    examiners = {}
    if status != "completed":
        for name, place in places.items():
            if name and place == root and len(set(places.values())) > 1:
                tell(f"There is no subfolder {name!r}, so its questions search all of {root}.")
        for place in dict.fromkeys(places.values()):
            if file.is_relative_to(place):
                tell(f"Warning: {file.name} is among the documents, so its answers can be found.")
            examiners[place] = Examiner(synced_index(str(place))[0], llm)
        tell(f"Continuing run {run_id}" if status else f"Run {run_id}")

    async def examine(question: "KnownQuestion") -> "QuestionResult":
        count = f"[{numbers[question.id]}/{len(numbers)}] {question.id}"
        try:
            result = await examiners[places[question.collection]].result(question)
        except TreadleError:
            tell(f"{count}: stopped. The same command goes on from this question.")
            raise
        cause = f" ({result.cause})" if result.cause else ""
        tell(f"{count}: {result.verdict}{cause}, {result.seconds:.1f} s")
        return result

    async def run() -> "list[QuestionResult]":
        return await Evaluation(examine, journal).run(start_event=exam, run_id=run_id)

    return run_in_foreground(run())
