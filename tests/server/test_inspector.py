"""The inspector, as a person uses it in Chromium."""

import asyncio
import re
import runpy
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from pathlib import Path

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect
from pydantic import BaseModel, Field

from treadle import (
    LLM,
    Context,
    Event,
    FunctionAgent,
    FunctionTool,
    HumanResponseEvent,
    InputRequiredEvent,
    LLMMetadata,
    ReplyChunk,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowServer,
    step,
)
from treadle.journal import open_journal
from treadle.runs.serving import hosting
from treadle.testing import ScriptedLLM, call

from ..services import free_port, until
from .browsing import box, expect_status, gate, listening, press, start

EXAMPLES = Path(__file__).parents[2] / "examples"
MARKUP = '<img src=x onerror="alert(1)"><b>bold</b>'


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class Address(BaseModel):
    city: str
    floor: int = Field(0, ge=0)


class Order(StartEvent):
    item: str
    count: int
    size: Size
    to: Address
    bill_to: Address | None = None
    is_gift: bool = False
    weight: float | None = None
    tags: list[str] = Field(default_factory=list)


class Echo(Workflow):
    @step
    async def echo(self, ev: Order) -> StopEvent:
        return StopEvent(result=ev.model_dump_json())


class Tick(Event):
    left: int


class Count(Workflow):
    @step
    async def begin(self, ev: StartEvent) -> Tick:
        return Tick(left=ev.steps - 1)

    @step
    async def tick(self, ctx: Context, ev: Tick) -> Tick | StopEvent:
        total = await ctx.store.get("total", 0) + 1
        await ctx.store.set("total", total)
        return Tick(left=ev.left - 1) if ev.left > 1 else StopEvent(result=total)


class Bid(HumanResponseEvent):
    amount: int = Field(gt=0)


class Ask(Workflow):
    @step
    async def ask(self, ctx: Context, ev: StartEvent) -> StopEvent:
        await ctx.store.set(MARKUP, MARKUP)
        bid = await ctx.wait_for_event(Bid, InputRequiredEvent(prefix=MARKUP), timeout=None)
        return StopEvent(result=f"{MARKUP} {bid.amount}")


class Parent(Workflow):
    @step
    async def delegate(self, ev: StartEvent) -> StopEvent:
        return StopEvent(result=await Ask().run())


class Flaky(Workflow):
    @step
    async def work(self, ev: StartEvent) -> StopEvent:
        if not gate.is_set():
            raise ValueError("The gate is shut.")
        return StopEvent(result="Through.")


class Odd(Workflow):
    @step
    async def keep(self, ctx: Context, ev: StartEvent) -> StopEvent:
        odd = {(1, 2): float("nan"), "big": 10**20 + 1, "flip": "a\u202eb", "half": "\ud800"}
        await ctx.store.set("odd", odd)
        await ctx.store.set("long", "x" * 20_005)
        await ctx.store.set("many", list(range(1_000)))
        return StopEvent(result=[float("inf"), b"\xff", {1}])


class Halting(LLM):
    """Writes one word again and again, and ends its reply once the gate is open."""

    metadata = LLMMetadata(is_function_calling_model=True)

    async def generate(self, request):
        while not gate.is_set():
            yield ReplyChunk("Well, ")
            await asyncio.sleep(0.1)
        yield ReplyChunk("the moon.")


def make_server(journal):
    server = WorkflowServer(journal)
    team = runpy.run_path(str(EXAMPLES / "report_team.py"))["make_team"]()
    server.add_workflow("team", team)
    server.add_workflow("halting", FunctionAgent(name="Sage", llm=Halting()))
    for kind in (Echo, Count, Ask, Parent, Flaky, Odd):
        server.add_workflow(kind.__name__.lower(), kind(timeout=None))
    return server


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    server = make_server(tmp_path_factory.mktemp("inspector") / "runs.db")
    with listening(server.app, free_port()) as address:
        yield address


def test_a_team_is_started_watched_and_approved(page, url):
    page.goto(url)
    page.get_by_role("link", name="New run").click()
    box(page, "user_msg").fill("Why are there tides?")
    box(page, "user_msg").press("Enter")

    question = page.get_by_role("region", name="Question")
    expect(question).to_contain_text("Allow the tool publish?")
    expect(page.locator(".node[data-look=waiting]")).to_have_attribute("data-name", "call_tool")
    expect(page.locator("[data-kind=user]")).to_contain_text("Why are there tides?")
    search = page.locator("[data-kind=tool]").first
    expect(search).to_contain_text(re.compile(r'search\(word="pull"\).*\d m?s.*two bulges'))
    reply = page.locator("[data-kind=model]").first
    expect(reply).to_contain_text("ResearchAgent calls searchrequest2 → 1 tokens")
    expect(page.locator("[data-kind=tool][data-error]")).to_contain_text("at least one note")
    expect(page.locator(".facts abbr")).to_have_attribute(
        "title", re.compile("WriteAgent: 2 calls")
    )

    press(question, "Approve")
    expect(page.get_by_role("region", name="Result")).to_contain_text("Published: The moon")
    expect(question).to_have_count(0)
    expect(page.locator("[data-kind=answer] ~ [data-kind=tool]")).to_contain_text("Published")
    expect(page.locator(".node[data-look=waiting]")).to_have_count(0)
    expect(page.locator("[data-kind=finished]")).to_have_count(0)
    box(page, "Every record").check()
    expect(page.locator("[data-kind=finished]").last).to_contain_text("conclude returned")

    start(page, url, "team", "refused", user_msg="Again.")
    page.get_by_role("link", name=re.compile("^refused.*Allow publish")).click()
    box(page, "reason").fill("Too short.")
    press(page, "Refuse")
    expect(page.get_by_role("region", name="Result")).to_contain_text("no: Too short.")


def test_a_double_click_approves_one_call_and_its_card_stays(page):
    paid = []
    pay = FunctionTool.from_defaults(lambda to: paid.append(to), name="pay", requires_approval=True)
    llm = ScriptedLLM([[call("pay", to=name) for name in ("Ann", "Bob", "Cy")], "Done."])
    server = WorkflowServer(grace=0)
    server.add_workflow("agent", FunctionAgent(llm=llm, tools=[pay]))
    with listening(server.app, free_port()) as url:
        start(page, url, "agent", "r", user_msg="Pay them.")
        page.goto(f"{url}#run=r")
        cards = page.locator(".question")
        expect(cards).to_have_count(3)
        expect(cards.first.get_by_role("button", name="Approve")).to_be_enabled()
        places = [card.bounding_box()["y"] for card in cards.all()]
        cards.first.get_by_role("button", name="Approve").dblclick(delay=150)
        expect(cards.first).to_contain_text("answered with 'yes'")

        second = page.request.get(f"{url}runs/r").json()["questions"][0]["id"]
        body = {"type": "HumanResponseEvent", "data": {"response": "no"}, "question_id": second}
        assert page.request.post(f"{url}runs/r/events", data=body).status == 202
        expect(cards.nth(1)).to_contain_text("answered with 'no'")
        assert [card.bounding_box()["y"] for card in cards.all()] == places
        assert len(paid) == 1


def test_a_question_is_not_shown_before_the_head_that_would_move_it(page):
    pay = FunctionTool.from_defaults(lambda: None, name="pay", requires_approval=True)
    server, held = WorkflowServer(grace=0), []
    server.add_workflow("agent", FunctionAgent(llm=ScriptedLLM([call("pay")]), tools=[pay]))
    with listening(server.app, free_port()) as url:
        start(page, url, "agent", "r", user_msg="Pay.")
        until(lambda: page.request.get(f"{url}runs/r").json()["questions"])
        page.route(re.compile("/timeline(?!.js)"), lambda route: held.append(route))
        page.goto(f"{url}#run=r")
        expect(page.locator(".node").first).to_be_visible()
        expect(page.locator(".question")).to_have_count(0)
        page.unroute_all()  # which lets the held request go
        expect(page.locator(".question")).to_have_count(1)


def test_a_running_step_is_lit_and_its_reply_streams(page, url):
    start(page, url, "halting", "slow", user_msg="Why?")
    page.goto(f"{url}#run=slow")
    expect(page.locator(".node[data-look=running]")).to_have_attribute("data-name", "take_turn")
    expect(page.locator(".live")).to_contain_text("SageWell, Well,")
    gate.set()
    expect(page.locator("[data-kind=model]")).to_contain_text("the moon.")
    expect(page.locator(".live")).to_be_hidden()
    expect(page.locator(".node[data-look=running]")).to_have_count(0)


def test_a_form_follows_its_schema_and_shows_each_refusal_at_its_field(page, url):
    page.goto(f"{url}#new=echo")
    to = page.get_by_role("group", name="to", exact=True)
    box(page, "count").fill("many")
    box(to, "floor").fill("-1")
    box(page, "tags").fill("[oops")
    press(page, "Start")
    expect(box(page, "tags")).to_have_accessible_description(re.compile("not JSON"))
    box(page, "tags").fill('["a"]')
    press(page, "Start")
    expect(box(page, "item")).to_have_accessible_description(re.compile("required"))
    expect(box(page, "item")).to_be_focused()
    expect(box(page, "count")).to_have_accessible_description(re.compile("valid integer"))
    expect(box(to, "floor")).to_have_accessible_description(re.compile("greater than or equal"))

    box(page, "item").fill("loom")
    box(page, "count").fill("9007199254740993")
    box(page, "size").select_option("large")
    box(to, "city").fill("Leeds")
    box(to, "floor").fill("")
    box(page, "is_gift").check()
    box(page, "weight").fill("2.5")
    press(page, "Start")
    expect(page.get_by_role("region", name="Result")).to_contain_text(
        '{"item":"loom","count":9007199254740993,"size":"large","to":{"city":"Leeds","floor":0},'
        '"bill_to":null,"is_gift":true,"weight":2.5,"tags":["a"]}'
    )


def test_the_state_at_a_step_is_linked_to_and_forked_from(page, url):
    page.goto(f"{url}#new=count")
    box(page, "fields").fill('{"steps": 5}')
    box(page, "run_id").fill("five & more?")
    press(page, "Start")
    expect_status(page, "completed")
    page.get_by_role("link", name="Steps", exact=True).click()
    page.get_by_role("link", name="tick").nth(1).click()
    page.reload()
    expect(page.locator(".store")).to_have_text("total: 2")
    box(page, "Step").press("ArrowLeft")
    expect(page.locator(".store")).to_have_text("total: 1")

    press(page, "Fork here")
    box(page, "values").fill('{"total": 100}')
    press(page.get_by_role("dialog"), "Fork")
    expect(page.get_by_role("region", name="Result")).to_have_text("Result103")


def test_a_childs_question_is_answered_from_its_parent_and_markup_stays_text(page, url):
    start(page, url, "parent", "family")
    headers = page.goto(f"{url}#run=family").headers
    assert "frame-ancestors 'none'" in headers["content-security-policy"]
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    box(page, "amount").fill("0")
    press(page, "Answer")
    expect(box(page, "amount")).to_have_accessible_description(re.compile("greater than 0"))
    box(page, "amount").fill("7")
    press(page, "Answer")
    expect(page.get_by_role("region", name="Result")).to_contain_text(f"{MARKUP} 7")

    page.locator("[data-kind=child]").get_by_role("link", name="Ask").click()
    expect(page.locator("[data-kind=asked]")).to_contain_text(MARKUP)
    expect(page.locator(".node.step")).to_have_attribute("data-name", "ask")
    expect(page.locator("main img")).to_have_count(0)
    page.get_by_role("link", name="State", exact=True).click()
    expect(page.locator(".store")).to_have_text(f"{MARKUP}: {MARKUP}")
    page.locator(".facts").get_by_role("link", name="family").click()
    expect(page.locator(".children")).to_contain_text("completed")
    page.goto(f"{url}#parent=family")
    expect(page.locator("#runs li a")).to_have_text([re.compile("^Ask-")])


def test_runs_are_filtered_paged_and_cancelled(page, url):
    for number in range(27):
        start(page, url, "ask", f"ask-{number}")
    page.goto(f"{url}#workflow=ask")
    runs = page.get_by_role("navigation", name="Runs").get_by_role("link")
    expect(runs).to_have_count(25)
    press(page, "Older")
    expect(runs).to_have_text([re.compile("ask-1"), re.compile("ask-0")])
    runs.last.click()
    box(page, "Status").select_option("cancelled")
    expect(page.get_by_text("No runs match.")).to_be_visible()
    press(page, "Cancel")
    press(page, "Cancel the run")
    expect_status(page, "cancelled")
    expect(runs).to_have_text([re.compile("ask-0")])
    page.goto(f"{url}#run=nothing")
    expect(page.get_by_role("alert")).to_contain_text("no run 'nothing'")


def test_a_failed_run_says_why_and_is_resumed(page, url):
    start(page, url, "flaky", "shut")
    page.goto(f"{url}#run=shut")
    expect(page.get_by_role("region", name="Error")).to_contain_text(
        "ValueError: The gate is shut."
    )
    expect(page.locator(".node[data-look=failed]")).to_have_attribute("data-name", "work")
    gate.set()
    press(page, "Resume")
    expect(page.get_by_role("region", name="Result")).to_contain_text("Through.")


def test_a_run_that_cannot_go_on_says_why(page, tmp_path):
    server = make_server(journal := open_journal(tmp_path / "runs.db"))
    with listening(server.app, free_port()) as url:
        with ThreadPoolExecutor(1) as pool:  # Playwright has this thread's loop
            accepting = hosting.accept(journal, Ask(), "flaky", StartEvent(), "changed")
            pool.submit(asyncio.run, accepting).result()
        page.goto(f"{url}#run=changed")
        expect(page.get_by_role("region", name="Error")).to_contain_text("'ask', which is missing")


def test_odd_values_are_shown_truly_and_large_ones_in_part(page, url):
    start(page, url, "odd", "a/b")
    page.goto(f"{url}#run=a/b&tab=state")
    for text in ("(1, 2): nan", f"'big': {10**20 + 1}", r"a\u{202e}b", "5 more char", "800 more"):
        expect(page.locator(".store")).to_contain_text(text)
    page.get_by_role("link", name="Timeline").click()
    page.get_by_text("wrote odd").click()
    expect(page.locator("[data-kind=wrote]").first).to_contain_text(f"'big': {10**20 + 1}")


def test_a_long_run_is_shown_a_page_at_a_time_in_a_narrow_window(page, url):
    start(page, url, "count", "long", steps=1_000)
    page.set_viewport_size({"width": 380, "height": 700})
    page.goto(f"{url}#run=long&tab=steps")
    expect(page.get_by_text("901–1,000 of 1,000")).to_be_visible()
    box(page, "Steps with the status").select_option(label="1,000 finished")
    expect(page).to_have_url(re.compile("only=finished"))
    press(page, "Earlier")
    page.get_by_role("row", name=re.compile(r"^850 tick Tick\(left=151\)")).get_by_role(
        "link"
    ).click()
    expect(page.locator(".store")).to_have_text("total: 849")
    page.get_by_role("link", name="Timeline").click()
    expect(page.locator(".timeline > li")).to_have_count(100)
    assert page.locator("main").evaluate("main => main.scrollWidth <= main.clientWidth")


def test_under_a_prefix_with_a_token_it_outlives_a_restart(page, tmp_path, monkeypatch):
    def mounted():
        server = make_server(tmp_path / "runs.db")
        app = FastAPI(lifespan=server.lifespan)
        app.mount("/ops/flows", server.app)
        return listening(app, port)

    monkeypatch.setenv("TREADLE_TOKEN", "open-sesame")
    port, asked = free_port(), []
    page.on("request", lambda request: asked.append(request.url))
    with mounted() as url:
        page.goto(f"{url}ops/flows#new=ask")
        box(page, "Token").fill("wrong")
        press(page, "Continue")
        expect(page.get_by_text("That token was refused.")).to_be_visible()
        box(page, "Token").fill("open-sesame")
        press(page, "Continue")
        expect(page.get_by_text("No runs yet.")).to_be_visible()
        press(page, "Start")
        box(page, "amount").fill("12")
    expect(page.locator("#offline")).to_be_visible()
    press(page, "Answer")
    expect(page.get_by_role("alert")).to_contain_text("can't be reached")
    with mounted():
        expect(page.locator("#offline")).to_be_hidden()
        press(page, "Answer")
        expect(page.get_by_role("region", name="Result")).to_contain_text(f"{MARKUP} 12")
    assert all(each.startswith(f"{url}ops/flows") and "sesame" not in each for each in asked)
