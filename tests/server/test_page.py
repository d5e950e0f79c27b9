"""Asking documents, talking to an agent, debugging a run and finding one, in Chromium."""

import asyncio
import logging
import re
import threading
from contextlib import ExitStack
from datetime import date, timedelta

import pytest
from playwright.sync_api import expect
from pydantic import BaseModel

from treadle import (
    AgentTool,
    Caller,
    Context,
    Event,
    FunctionAgent,
    FunctionTool,
    HumanResponseEvent,
    InputRequiredEvent,
    MockEmbedding,
    OpenAI,
    ReActAgent,
    Runs,
    StartEvent,
    StopEvent,
    VectorStoreIndex,
    Workflow,
    WorkflowServer,
    step,
)
from treadle.packs.builtin.research import ResearchPack
from treadle.packs.builtin.research.served import Library, workflows_of
from treadle.testing import ScriptedLLM, call

from ..retrieval.answering import reader
from ..retrieval.reading import pdf
from ..retrieval.test_ocr import saved, scan
from ..runs.provider import Provider
from ..services import free_port, until
from .browsing import box, expect_status, gate, listening, press, start

REPLY = "**Paid.** <img src=x> ![x](http://127.0.0.1:9/x.png) [bad](javascript:alert(1))\n\n- `one`"


@pytest.fixture(params=["sqlite", "postgres"])
def journal(request, tmp_path):
    return (
        request.getfixturevalue("postgres_url")
        if request.param == "postgres"
        else tmp_path / "runs.db"
    )


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack
        gate.set()


@pytest.fixture
def serve(stack):
    def serve(journal=None, authorize=None, **workflows):
        server = WorkflowServer(journal, authorize=authorize, grace=0)
        for name, workflow in workflows.items():
            server.add_workflow(name, workflow)
        return stack.enter_context(listening(server.app, free_port()))

    return serve


@pytest.fixture
def model(stack):
    """OpenAI's SDK, on a server that streams what `reply` gives."""

    def model(reply):
        return OpenAI("test", api_base=stack.enter_context(Provider(reply=reply)).url, api_key="k")

    return model


def say(page, text):
    page.get_by_role("textbox", name=re.compile("^(Message|Ask a question)$")).fill(text)
    page.keyboard.press("Enter")


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


# Documents

FACTS = {
    "ferry": "The ferry leaves from Pier 4 at nine.",
    "rent": "The rent is 950 euros a month.",
    "Tent": "The price of the Tent is 140.",
}


def test_documents_are_indexed_asked_and_shown_beside_the_answer(
    page, serve, model, journal, tmp_path
):
    (folder := tmp_path / "papers").mkdir()
    (folder / "harbour.pdf").write_bytes(pdf(["Contents"], ["Gulls nest here.", FACTS["ferry"]]))
    (folder / "lease.png").write_bytes(saved(scan([FACTS["rent"]]).rotate(90, expand=True), "png"))
    (folder / "stock.csv").write_text("Item,Price\nRope,12\nTent,140\nLamp,30\n")
    (folder / "song.mp3").write_bytes(b"ID3")
    (folder / ".env").write_text("KEY=hunter2")
    (tmp_path / "outside.txt").write_text("hunter2")
    indexing, topic = threading.Event(), ["ferry"]

    class Slow(MockEmbedding):
        def _get_text_embeddings(self, texts):
            indexing.wait(60)
            return super()._get_text_embeddings(texts)

    def reply(messages):
        said = reader(FACTS[topic[0]], restated=f"What about the {topic[0]}?")(messages)
        first, _, rest = said.partition(" from ")
        yield first
        if rest:
            gate.wait(60)
            yield f" from {rest}"

    library = Library(VectorStoreIndex.for_folder(folder, embed_model=Slow(8)))
    threading.Thread(target=library.sync).start()
    url = serve(
        journal, **workflows_of(ResearchPack(library.index, model(reply), guided=True), library)
    )
    page.goto(url)
    expect(page.locator(".folder")).to_contain_text(re.compile(r"Indexing: \d of 4 files"))
    say(page, "Where does the ferry leave from?")
    indexing.set()
    expect(page.get_by_role("list", name="Progress")).to_contain_text(
        "Searching for", timeout=300_000
    )
    expect(page.locator(".draft")).to_have_text("The ferry leaves", timeout=300_000)
    gate.set()
    expect(page.locator(".answer")).to_contain_text(FACTS["ferry"], timeout=300_000)
    page.get_by_text("1 skipped").click()
    expect(page.locator(".folder")).to_contain_text("song.mp3: it is of an unsupported kind")

    source = page.get_by_role("complementary", name="Source")
    press(page, "Source 1")
    expect(source.get_by_role("img", name="harbour.pdf, page 2")).to_be_visible()
    expect(source.locator("polygon")).to_have_count(len(FACTS["ferry"].split()))
    for topic[0] in ("rent", "Tent"):
        say(page, f"And the {topic[0]}?")
        expect(page.locator(".answer").last).to_contain_text(FACTS[topic[0]], timeout=300_000)
        press(page.locator(".turn").last, "Source 1")
        if topic[0] == "rent":  # its marks run up the picture, as its text does
            expect(source.get_by_role("img", name="lease.png (OCR)")).to_be_visible()
            marks = source.locator(".marks").bounding_box()
            assert marks["height"] > 5 * marks["width"]
    expect(source.locator("tr.quoted td")).to_have_text(["Tent", "140"])
    expect(source.get_by_role("row")).to_have_count(4)

    page.goto(url)
    page.get_by_role("link", name=re.compile("^Where does the ferry")).click()
    expect(page.locator(".answer")).to_have_count(3)
    route = f"{url}inspector/documents/research/source"
    for name in (".env", "song.mp3", "../outside.txt", str(tmp_path / "outside.txt")):
        assert page.request.post(route, data={"file": name}).status == 404
    (folder / "harbour.pdf").write_bytes(pdf(["Contents"], ["hunter2"]))
    cited = {"file": "harbour.pdf", "page": 2, "quote": FACTS["ferry"]}
    assert "picture" not in page.request.post(route, data=cited).json()


# Agents


@pytest.fixture
def clerk(model):
    paid = []

    def pay(to: str, order: dict, amount: int = 5) -> str:
        paid.append((to, amount))
        return f"paid {amount}"

    def reply(messages):
        if messages[-1].content == "Pay Ann.":
            order = {"lines": [{"item": {"sku": {"code": "A\u200b7"}}}]}
            yield call("pay", to="Ann", order=order)
        elif messages[-1].role == "tool":
            yield REPLY[:9]
            gate.wait(60)
            yield REPLY[9:]
        else:
            yield f"You began with: {messages[1].content}"

    def make():
        tool = FunctionTool.from_defaults(pay, requires_approval=True)
        return FunctionAgent("Clerk", system_prompt="Be exact.", tools=[tool], llm=model(reply))

    make.paid = paid
    return make


def test_an_agent_is_talked_to_and_its_approval_edited(page, serve, clerk, journal):
    url, asked = serve(journal, clerk=clerk()), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(url)
    page.get_by_role("link", name="Chat").click()
    say(page, "Pay Ann.")
    question = region(page, "Question")
    expect(question.get_by_text(r"A\u{200b}7", exact=True)).to_be_visible()
    press(question, "Edit arguments")
    box(page, "amount").fill('"lots"')
    press(question, "Approve")
    expect(question).to_contain_text("Those arguments don't fit")
    press(question, "Edit arguments")
    box(question, "amount").fill("3")
    press(question, "Approve")
    expect(page.locator(".markdown strong")).to_have_text("Paid.")
    expect(page.locator(".markdown li")).to_have_count(0)
    gate.set()
    expect(page.locator(".markdown li code")).to_have_text("one")
    expect(page.locator(".markdown")).to_contain_text("<img src=x>")
    expect(page.locator("main img, main a[href^=javascript]")).to_have_count(0)
    assert clerk.paid == [("Ann", 3)] and all(each.startswith(url) for each in asked)

    say(page, "What did I say?")
    expect(page.locator(".markdown").last).to_have_text("You began with: Pay Ann.")
    page.reload()
    expect(page.locator(".markdown")).to_have_count(2)
    page.locator(".call > summary").click()
    expect(page.locator(".call")).to_contain_text("paid 3")
    page.get_by_role("link", name="Open its run").last.click()
    page.locator("[data-kind=model] summary").click()
    sent = region(page, "Request")
    expect(sent.locator("li .said")).to_have_text(
        ["Be exact.", "Pay Ann.", re.compile("paid 3"), REPLY, "What did I say?"]
    )
    expect(sent).to_contain_text("1 toolpay")


def test_two_browsers_race_on_two_servers_and_the_loser_is_told(
    page, browser, serve, clerk, journal, stack
):
    def authorize(request, action, run):
        return Caller(request.headers["x-name"], is_operator=True)

    gate.set()
    first, second = (serve(journal, authorize, clerk=clerk()) for _ in range(2))
    other = stack.enter_context(
        browser.new_context(extra_http_headers={"x-name": "bob"})
    ).new_page()
    page.set_extra_http_headers({"x-name": "ann"})
    page.goto(f"{first}#chat")
    say(page, "Pay Ann.")
    expect(region(page, "Question")).to_be_visible()
    other.goto(page.url.replace(first, second))
    box(other, "reason").fill("Not this month.")
    held = []
    other.route(
        "**/events",
        lambda route: held.append(route) if route.request.method == "POST" else route.fallback(),
    )
    press(other, "Refuse")
    while not held:
        other.wait_for_timeout(20)  # routes are handled only while Playwright is being called
    press(page, "Approve")
    expect(page.locator(".markdown li")).to_be_visible()
    held[0].fallback()
    closed = region(other, "Closed")
    expect(closed).to_contain_text(
        "It was answered by ann with 'yes'.Your answer did not count.Not this month."
    )
    expect(other.locator(".markdown li")).to_be_visible()
    expect(closed).to_contain_text("by ann")
    expect(region(page, "Closed")).not_to_contain_text("did not count")
    assert clerk.paid == [("Ann", 5)]


def test_it_all_works_from_the_keyboard(page, serve, clerk):
    def tab_to(name, key="Tab"):
        for _ in range(60):
            page.keyboard.press(key)
            if page.evaluate("document.activeElement.textContent").strip().endswith(name):
                return page.keyboard.press("Enter")
        pytest.fail(f"{name} can't be reached")

    gate.set()
    page.goto(serve(clerk=clerk()))
    expect(page.get_by_text("No runs yet.")).to_be_visible()
    tab_to("Chat")
    expect(box(page, "Message")).to_be_focused()
    page.keyboard.type("Pay Ann.\n")
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    tab_to("Approve", "Shift+Tab")
    expect(page.locator(".markdown li")).to_be_visible()
    tab_to("Open its run")
    expect_status(page, "completed")
    tab_to("State")
    expect(page.get_by_role("heading", name="conclude")).to_be_visible()
    assert clerk.paid == [("Ann", 5)]


def test_a_confined_caller_has_its_own_chat_and_no_look_inside(page, serve, clerk):
    url = serve(authorize=lambda request, *_: Caller(request.headers["x-name"]), clerk=clerk())
    page.set_extra_http_headers({"x-name": "ann"})
    page.goto(f"{url}#chat")
    say(page, "Hello.")
    expect(page.locator(".markdown")).to_have_text("You began with: Hello.")
    [run] = page.request.get(f"{url}runs", headers={"x-name": "ann"}).json()["runs"]
    route = f"{url}inspector/runs/{run['run_id']}/request?place=2-0"
    assert page.request.get(route, headers={"x-name": "ann"}).status == 403
    page.set_extra_http_headers({"x-name": "bob"})
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("is not yours")


# Debugging


class Books(BaseModel):
    rate: int = 2
    notes: list[int] = []
    names: dict[int | str, str] = {}


class Line(Event):
    n: int


class Total(Event):
    amount: int


def ledger(state):
    class Ledger(Workflow):
        @step
        async def fill(self, ctx: state, ev: StartEvent) -> Total:
            await ctx.store.set("rate", 2)
            await ctx.store.set("notes", list(range(1500)))
            await ctx.store.set("names", {1: "int", "1": "str", "gone": "soon"})
            return Total(amount=ev.get("amount", 1))

        @step
        async def tidy(self, ctx: state, ev: Total) -> list[Line]:
            async with ctx.store.edit_state() as books:
                books.notes.pop()
                del books.names["gone"]
                books.rate = 3
            try:
                secret = "s3cr" + "et-local"
                {1: secret}[ev.amount]
            except KeyError as error:
                raise ValueError("No such amount.") from error
            return [Line(n=n) for n in range(3)]

        @step(num_workers=1)
        async def price(self, ctx: state, ev: Line) -> HumanResponseEvent:
            return HumanResponseEvent(price=await ctx.store.get("rate"))

        @step
        async def add(self, evs: list[HumanResponseEvent]) -> StopEvent:
            return StopEvent(result=sum(ev.price for ev in evs))

    return Ledger()


@pytest.mark.parametrize("state", [Context, Context[Books]], ids=["untyped", "typed"])
def test_a_failure_a_change_of_state_and_a_fork_are_explained(page, serve, journal, state, caplog):
    url = serve(journal, ledger=ledger(state))
    with caplog.at_level(logging.ERROR, "treadle"):
        start(page, url, "ledger", "bad", amount=7)
        page.goto(f"{url}#run=bad")
        error = region(page, "Error")
        expect(error).to_contain_text("Step 2, tidy, failed on Total(amount=7)")
        until(lambda: "Run 'bad' failed in step 'tidy', on Total." in caplog.text)
    for text in (error.inner_text(), caplog.text, Runs(journal).get("bad").traceback):
        assert re.search(
            r"(?s)in tidy.*KeyError: 7.*direct cause.*ValueError: No such amount", text
        )
        assert "s3cret-local" not in text

    start(page, url, "ledger", "good")
    page.goto(f"{url}#run=good&tab=state&step=2")
    for row in ("notesremoved1 item0: 1499", "names.gonedeletedsoonnot set", "rate23"):
        expect(page.locator(".changes")).to_contain_text(row)
    for text in ("notes: 1,499 items", "1: int'1': str"):
        expect(page.locator(".store")).to_contain_text(text)
    for _ in range(2):
        press(page, "Show more")
    expect(page.locator(".store")).to_contain_text("1498: 1498")

    press(page, "Fork here")
    dialog = page.get_by_role("dialog")
    for number, values, said in [
        ("2", '{"rte": 10}', "has no 'rte'. Did you mean 'rate'?"),
        ("4", '{"rate": 10}', "fork after step 2"),
    ]:
        box(dialog, "step").fill(number)
        box(dialog, "values").fill(values)
        press(dialog, "Fork")
        expect(dialog.get_by_role("alert")).to_contain_text(said)
    box(dialog, "step").fill("2")
    press(dialog, "Fork")
    expect(region(page, "Result")).to_have_text("Result30")
    expect(region(page, "Fork")).to_contain_text(
        re.compile("A fork of good, after its step 2.*rate310")
    )
    region(page, "Fork").get_by_role("link", name="good").click()
    expect(page.locator(".children")).to_contain_text("Forks")


def test_a_childs_reply_streams_and_it_is_suspended_when_its_parent_fails(page, serve, model):
    def slowly(messages):
        yield "Half a"
        gate.wait(60)

    async def fail():
        await asyncio.to_thread(failing.wait, 60)
        raise TypeError("Broken.")

    failing = threading.Event()
    helper = AgentTool.from_defaults(FunctionAgent("Helper", llm=model(slowly)))
    boss = FunctionAgent(
        llm=ScriptedLLM([[call("Helper", input="Go"), call("fail")]]), tools=[helper, fail]
    )
    react = ReActAgent(
        "Ponder", llm=ScriptedLLM(["Thought: hm\nAction: ???", "Thought: ok\nAnswer: 4"])
    )
    url = serve(boss=boss, react=react)
    start(page, url, "boss", "r", user_msg="Go")
    page.goto(f"{url}#run=r")
    expect(page.locator(".live")).to_have_text("HelperHalf a")
    failing.set()
    expect(page.locator(".children .badge")).to_have_text("suspended")
    start(page, url, "react", "q", user_msg="2+2?")
    page.goto(f"{url}#run=q")
    expect(page.locator("[data-kind=model] .what b")).to_have_text(["Ponder", "Ponder"])


class Options(BaseModel):
    dry_run: bool = False
    depth: int = 1


class Job(StartEvent):
    due: date | None = None
    options: Options = Options(dry_run=True, depth=4)
    limit: int | None = 10


class Jobs(Workflow):
    @step
    async def begin(self, ctx: Context, ev: Job) -> None:
        await ctx.store.set("job", ev.model_dump_json())

    @step
    async def go_on(self, ctx: Context, ev: HumanResponseEvent) -> StopEvent:
        await ctx.store.set("seen", {"a": {"b": 1}})
        await ctx.wait_for_event(Total, InputRequiredEvent(prefix="How much?"))
        return StopEvent(result=await ctx.store.get("job"))


def test_a_form_sends_what_it_shows_and_a_run_that_asked_nothing_is_answered(page, serve):
    page.goto(f"{serve(jobs=Jobs())}#new=jobs")
    box(page, "due").press_sequentially("04312027")
    box(page, "run_id").fill("first")
    press(page, "Start")
    expect(box(page, "due")).to_have_accessible_description(re.compile("no such date"))
    box(page, "due").fill("2027-04-30")
    box(page, "options").check()
    expect(box(page, "dry_run")).to_be_checked()
    box(page, "None").check()
    press(page, "Start")

    expect(page.get_by_role("button", name="Answer")).to_be_enabled()
    box(page, "response").press("Enter")
    expect(box(page, "response")).to_have_accessible_description(re.compile("Type an answer"))
    box(page, "response").fill("go")
    press(page, "Answer")
    page.get_by_role("link", name="Steps").click()
    bar = page.locator(".bar[data-status=waiting]")
    began = bar.evaluate("bar => parseFloat(bar.style.width)")
    until(lambda: bar.evaluate("bar => parseFloat(bar.style.width)") > began)
    page.get_by_role("link", name="State", exact=True).click()
    page.locator(".store summary").first.click()
    box(page, "amount").fill("1")
    press(page, "Answer")
    job = '{"due":"2027-04-30","options":{"dry_run":true,"depth":4},"limit":null}'
    expect(region(page, "Result")).to_contain_text(job)
    expect(page.locator(".state .badge")).to_have_text("finished")
    expect(page.locator(".store details[open]")).to_have_count(0)
    page.get_by_role("link", name="New run").click()
    expect(box(page, "run_id")).to_be_empty()


# Finding


def test_runs_are_found_and_schedules_and_stuck_runs_are_seen(page, serve, journal):
    runs = Runs(journal)
    with Caller("ann"):
        runs.start(Jobs(), {"limit": 4711}, name="jobs", run_id="order-a7f3e9", tags=["vip"])
    for number in range(30):
        runs.start(Jobs(), {"limit": number}, name="jobs", start_at=timedelta(days=1))
    runs.start(ledger(Context), name="jobs", run_id="old-code")
    runs.schedule("nightly", "jobs", "30 2 29 2 *", timezone="Europe/Paris")
    page.set_viewport_size({"width": 1280, "height": 500})
    page.goto(serve(journal, jobs=Jobs()))
    rows = page.locator("#runs li")
    press(page, "Older")
    expect(rows).to_have_count(7)
    assert page.locator("#runs").evaluate("list => list.scrollTop") == 0

    page.get_by_text("Tag, caller and date").click()
    found = [re.compile("order-a7f3e9.*limit=4711.*ann · vip")]
    for label, text, expected in [
        *(("Search runs", text, found) for text in ("7F3E9", "4711", "limit=4711")),
        ("Tag", "vip", found),
        ("Caller", "ann", found),
        ("To", str(date.today() - timedelta(days=2)), []),
        ("From", str(date.today() + timedelta(days=2)), []),
    ]:
        box(page, label).fill(text)
        expect(rows).to_have_text(expected)
        box(page, label).fill("")
        expect(rows).to_have_count(25)
    page.get_by_role("link", name="Some runs are stuck").click()
    expect(rows).to_have_text([re.compile("^old-codestuck")])
    page.get_by_role("link", name="Schedules").click()
    expect(region(page, "nightly")).to_contain_text(
        re.compile("30 2 29 2 . in Europe/Paris.*Feb 29")
    )
