import httpx2
import pytest
from fastapi import HTTPException

from treadle import InputError
from treadle.journal import open_journal

from .shop import calling, ended, run, shop, views


async def test_runs_need_the_token(monkeypatch):
    monkeypatch.setenv("TREADLE_TOKEN", "sesame")
    async with calling(shop()) as http:
        right = {"authorization": "Bearer sesame"}
        paths = (await http.get("/openapi.json", headers=right)).json()["paths"]
        paths |= {path: ["get"] for path in ("/openapi.json", "/v1/models", "/mcp")}
        paths |= {path: ["post"] for path in ("/v1/chat/completions", "/workflows/echo/ag-ui")}
        for path, methods in paths.items():
            for method in methods:
                url = path.format(name="echo", run_id="e", session_id="s")
                assert (await http.request(method, url)).status_code == (
                    200 if path == "/health" else 401
                )
        for wrong in (b"Bearer sesam", b"Bearer ", b"Basic sesame", b"Bearer s\xe9same"):
            reply = await http.get("/runs", headers={b"authorization": wrong.strip()})
            assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
        http.headers["authorization"] = "bearer sesame"
        assert (await run(http, "echo"))["status"] == "completed"


async def test_serving_beyond_loopback_needs_a_token(monkeypatch):
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("It began to listen."))
    monkeypatch.setenv("TREADLE_TOKEN", " ")
    with pytest.raises(InputError, match="TREADLE_TOKEN"):
        await shop().serve("0.0.0.0", 0)


async def test_a_mounted_app_refuses_other_machines_too():
    transport = httpx2.ASGITransport((server := shop()).app)  # in this process: no network
    async with (
        server.lifespan(),
        httpx2.AsyncClient(transport=transport, base_url="http://192.0.2.1") as http,
    ):
        reply = await http.get("/runs")
    assert reply.status_code == 403 and "TREADLE_TOKEN" in reply.text


async def test_another_sites_page_is_refused():
    async with calling(shop(allowed_hosts=["Flows.example", "localhost:3000"])) as http:
        own = str(http.base_url).rstrip("/")
        foreign = [
            *({"origin": o} for o in ("https://other.example", "null", "http://localhost:1")),
            *({"host": host} for host in ("other.example", "localhost.other.example", "[")),
            {"host": "other.example", "origin": "http://other.example"},
        ]
        for headers in foreign:
            assert (await http.post("/workflows/echo/runs", headers=headers)).status_code == 403
            for path in ("/", "/runs", "/workflows", "/openapi.json"):
                assert (await http.get(path, headers=headers)).status_code == 403
        assert (await http.get("/runs")).json()["runs"] == []
        for headers in (
            *({"origin": origin} for origin in (own, "http://localhost:3000")),
            *({"host": host} for host in ("localhost:80", "[::1]:80", "flows.example")),
        ):
            assert (await http.get("/runs", headers=headers)).status_code == 200


def by_prefix(request, action, run):
    user = request.headers.get("x-user")
    if user is None:
        raise HTTPException(401, "Sign in.")
    return user if action == "list" or run.run_id.startswith(f"{user}/") else None


async def by_prefix_async(*question):
    return by_prefix(*question)


@pytest.mark.parametrize("authorize", [by_prefix, by_prefix_async])
async def test_authorize_keeps_callers_apart_and_names_who_answered(authorize, tmp_path):
    async with calling(shop(tmp_path / "runs.db", authorize=authorize)) as http:
        assert (await http.get("/runs")).status_code == 401
        http.headers["x-user"] = "sales"
        [question] = (await run(http, "outer", "sales/1"))["questions"]
        http.headers["x-user"] = "legal"
        await run(http, "echo", "legal/1")
        assert [r["run_id"] for r in (await http.get("/runs")).json()["runs"]] == ["legal/1"]
        for run_id in ("sales/1", "sales/none", question["run_id"]):
            for path in views(run_id):
                assert (await http.get(path)).status_code == 403
            for action in ("events", "cancel", "resume", "fork"):
                assert (await http.post(f"/runs/{run_id}/{action}")).status_code == 403
        assert (await http.get("/runs?parent=sales/1")).status_code == 403
        for path, body in (("/workflows/echo/runs", {}), ("/runs/legal/1/fork", {"step": 1})):
            assert (await http.post(path, json={**body, "run_id": "sales/2"})).status_code == 403
        http.headers["x-user"] = "sales"
        answer = {"type": "Verdict", "data": {"is_approved": True}, "question_id": question["id"]}
        await http.post("/runs/sales/1/events", json=answer)
        assert (await ended(http, "sales/1"))["result"] == "shipped"
        commits = open_journal(tmp_path / "runs.db").read(question["run_id"], whole=True).commits
        assert b'"sales"' in b"".join(commits)
