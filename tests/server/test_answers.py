"""Two servers on one journal: one answer to a question counts."""

import asyncio

import pytest

from treadle import WorkflowServer

from ..workflow.stopping import Scripted, ask
from .shop import calling, ended, run


@pytest.fixture(params=["sqlite", "postgres"])
def journal(request, tmp_path):
    is_file = request.param == "sqlite"
    return tmp_path / "runs.db" if is_file else request.getfixturevalue("postgres_url")


def serve(journal, name):
    server = WorkflowServer(journal, grace=0, authorize=lambda *_: name)
    server.add_workflow("ask", Scripted(ask))
    return calling(server)


@pytest.mark.parametrize("is_named", [True, False])
async def test_of_two_answers_one_counts_and_the_other_is_told_whose(journal, is_named):
    async with serve(journal, "ann") as ann, serve(journal, "bob") as bob:
        for run_id in "abcde":
            [question] = (await run(ann, "ask", run_id))["questions"]

            def answer(http, word, run_id=run_id, named=question["id"] if is_named else None):
                body = {"type": "HumanResponseEvent", "data": {"response": word}}
                return http.post(f"/runs/{run_id}/events", json={**body, "question_id": named})

            replies = await asyncio.gather(answer(ann, "yes"), answer(bob, "no"))
            codes = [reply.status_code for reply in replies]
            assert sorted(codes) == [202, 409]
            who, word = [("ann", "yes"), ("bob", "no")][codes.index(202)]
            assert (await ended(bob, run_id))["result"] == word
            for refused in (replies[codes.index(409)], await answer(bob, "late")) * is_named:
                assert f"answered by {who} with '{word}'" in refused.json()["detail"]
