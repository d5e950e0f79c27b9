import asyncio
import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

from treadle import (
    InputError,
    ReplyChunk,
    Thread,
    asyncio_run,
    batch_gather,
    run_async_tasks,
    run_jobs,
)
from treadle.testing import ScriptedLLM

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("error::RuntimeWarning")]

who = ContextVar("who", default="nobody")


async def echo(value):
    await asyncio.sleep(0)
    return value


async def running_loop():
    return asyncio.get_running_loop()


@pytest.mark.parametrize(
    "error", [RuntimeError("disk"), TimeoutError("slow"), SystemExit(3), KeyboardInterrupt()]
)
async def test_an_error_comes_out_unchanged_after_one_run(error):
    runs = []

    async def fail():
        runs.append(1)
        raise error

    with pytest.raises(type(error)) as caught:
        asyncio_run(fail())
    assert caught.value is error
    assert runs == [1]
    assert asyncio_run(echo("still works")) == "still works"


def test_nested_calls_keep_context_variables():
    async def descend(depth):
        if not depth:
            return who.get()
        who.set(f"{who.get()}.{depth}")
        return asyncio_run(descend(depth - 1))

    assert asyncio_run(descend(3)) == "nobody.3.2.1"
    assert who.get() == "nobody"


def test_calls_from_many_threads_share_a_loop():
    with ThreadPoolExecutor(8) as pool:
        loops = set(pool.map(lambda _: asyncio_run(running_loop()), range(64)))
    assert loops == {asyncio_run(running_loop())}


def test_nested_calls_from_many_threads_all_end():
    async def descend(depth, value):
        await asyncio.sleep(0)
        return asyncio_run(descend(depth - 1, value)) if depth else value

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: asyncio_run(descend(3, n)), range(100))) == list(range(100))


def test_a_coroutine_may_block_on_threads_that_make_sync_calls():
    async def fan_out():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda n: asyncio_run(echo(n)), range(20)))

    first = asyncio_run(running_loop())
    assert asyncio_run(fan_out()) == list(range(20))
    asyncio.run_coroutine_threadsafe(echo(0), first).result()
    assert asyncio_run(running_loop()) is first


def test_a_sync_stream_can_be_read_inside_asyncio_run():
    async def read():
        return [part.delta for part in ScriptedLLM(["a b c"]).stream_complete("x")]

    assert asyncio_run(read()) == ["a ", "b ", "c"]


def test_a_stream_that_would_block_its_own_loop_is_an_error():
    class Slow(ScriptedLLM):
        async def generate(self, request):
            yield ReplyChunk("a")
            await asyncio.Event().wait()

    stream = Slow([]).stream_complete("x")
    next(stream)

    async def read_on():
        return next(stream)

    with pytest.raises(InputError, match="begun outside asyncio_run"):
        asyncio_run(read_on())


def test_a_function_in_place_of_a_coroutine_is_refused():
    with pytest.raises(InputError, match="Call the async function"):
        asyncio_run(running_loop)
    with pytest.raises(InputError, match="Call the async function"):
        run_async_tasks([echo(1), running_loop, echo(2)])


async def test_jobs_keep_their_order_and_their_limit():
    active = peak = 0

    async def job(n):
        nonlocal active, peak
        active += 1
        peak = max(peak, active)
        for _ in range(n * 7 % 5):
            await asyncio.sleep(0)
        active -= 1
        return n

    assert await run_jobs([job(n) for n in range(50)], workers=3) == list(range(50))
    assert peak == 3


async def test_a_slow_job_holds_up_only_its_own_worker():
    released = asyncio.Event()

    async def release():
        released.set()

    assert await run_jobs([released.wait(), echo(1), release()], workers=2) == [True, 1, None]


async def test_a_failed_job_cancels_and_awaits_the_rest(recwarn):
    started, cleaned = [], []

    async def job(n):
        started.append(n)
        try:
            if n == 2:
                raise KeyError(n)
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned.append(n)

    with pytest.raises(KeyError):
        await run_jobs([job(n) for n in range(50)])
    gc.collect()
    assert not [each for each in recwarn if ".job' was never awaited" in str(each.message)]
    assert started == sorted(cleaned) == [0, 1, 2, 3]


async def test_every_outcome_can_be_returned():
    async def invert(n):
        return 1 / n

    zero, *rest = await run_jobs(map(invert, range(50)), return_exceptions=True)
    assert isinstance(zero, ZeroDivisionError)
    assert rest == [1 / n for n in range(1, 50)]


async def test_jobs_are_taken_lazily_and_cancelled_with_their_caller():
    made, full = [], asyncio.Event()

    def endless():
        for n in itertools.count():
            made.append(asyncio.Future())
            if n == 3:
                full.set()
            yield made[-1]

    task = asyncio.create_task(run_jobs(endless()))
    await full.wait()
    task.cancel()
    await asyncio.wait([task])
    assert [job.cancelled() for job in made] == [True] * 4


async def test_a_batch_starts_when_the_one_before_has_ended():
    log = []

    async def job(n):
        log.append(n)
        for _ in range(10 * (n % 2)):
            await asyncio.sleep(0)
        log.append(-n)
        return n

    assert await batch_gather([job(n) for n in (1, 2, 3)], batch_size=2) == [1, 2, 3]
    assert log == [1, 2, -2, -1, 3, -3]


async def test_a_limit_below_one_is_refused():
    with pytest.raises(InputError, match="workers"):
        await run_jobs([echo(1)], workers=0)
    with pytest.raises(InputError, match="batch_size"):
        await batch_gather([echo(1)], batch_size=0)


def test_tasks_run_all_at_once_with_a_bar_on_stderr(capsys):
    barrier = asyncio.Barrier(30)
    results = run_async_tasks([barrier.wait() for _ in range(30)], True, "Waiting")
    assert sorted(results) == list(range(30))
    printed = capsys.readouterr()
    assert "Waiting" in printed.err
    assert "30/30" in printed.err
    assert not printed.out
    assert run_async_tasks([]) == []


def test_a_thread_sees_its_creators_context():
    seen = []
    token = who.set("creator")
    thread = Thread(target=lambda tag: seen.append((tag, who.get())), args=["a"], name="worker")
    who.reset(token)
    thread.start()
    thread.join()
    assert seen == [("a", "creator")]
    assert isinstance(thread, threading.Thread)
