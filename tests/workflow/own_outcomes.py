"""Random steps that work through a list which shrinks outside them, cut off at every barrier."""

import random
import socket
import sqlite3
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

from treadle import Context, JournalError, ReplayError, StartEvent, StopEvent, Workflow, step
from treadle.retry import retry_policy, stop_after_attempt, wait_none
from treadle.testing import ScriptedLLM
from treadle.testing.crashes import Crash, MortalJournal, drive

PAID = []
"""The outside world."""


def charge(name, *_):
    PAID.append(name)
    return f"receipt for {name}"


class Customer:
    def __init__(self, name):
        self.name, self.is_paid = name, False

    def pay(self, amount=5):
        self.is_paid = True
        return charge(self.name)

    __call__ = pay


class Slotted:
    __slots__ = ("_name",)

    def __init__(self, name):
        self._name = name

    @property
    def name(self):
        return self._name


class Client:
    def __init__(self):
        self.host, self.sent, self._socket, self._count = "pay.example", [], socket.socket, 0

    def charge(self, name):
        self.sent.append(name)
        self._count += 1
        return charge(name)


def by_object(customer):
    return charge(customer.name)


def by_client(client, name):
    return client.charge(name)


FORMS = {
    "argument": lambda name, _: (charge, name),
    "object": lambda name, _: (by_object, Customer(name)),
    "slots": lambda name, _: (by_object, Slotted(name)),
    "namespace": lambda name, _: (by_object, SimpleNamespace(name=name)),
    "receiver": lambda name, _: (Customer(name).pay, 5),
    "callable": lambda name, _: (Customer(name),),
    "closure": lambda name, _: (lambda: charge(name),),
    "default": lambda name, _: (lambda n=name: charge(n),),
    "dict": lambda name, _: (lambda row: (lambda: charge(row["name"]),))({"name": name}),
    "partial": lambda name, _: (partial(by_object, Customer(name)),),
    "client": lambda name, client: (client.charge, name),
    "given client": lambda name, client: (by_client, client, name),
    "connection": lambda name, _: (charge, name, sqlite3.connect(":memory:")),
    "model": None,
}


class Down(Exception):
    pass


async def check(seed):
    """Run one program with a crash at each barrier. Gives how many runs finished."""
    chance = random.Random(seed)
    form, shrinks = chance.choice(list(FORMS)), chance.random() < 0.6
    trouble, names = chance.choice(["crash", "failure", "retry"]), ["Ann", "Bob", "Cy"]
    policy = retry_policy(stop=stop_after_attempt(3), wait=wait_none())
    given, finished, stops = [], 0, []

    class Billing(Workflow):
        def __init__(self):
            super().__init__()
            self.client = Client()

        @step(retry_policy=policy if trouble == "retry" else None)
        async def bill(self, ctx: Context, ev: StartEvent) -> StopEvent:
            llm = ScriptedLLM(lambda messages: charge(messages[-1].content))
            for name in [name for name in names if not (shrinks and name in PAID)]:
                call = FORMS[form] and FORMS[form](name, self.client)
                receipt = await ctx.call(*call) if call else (await llm.acomplete(name)).text
                given.append((name, receipt))
                if stops and stops[0] == name:
                    stops.clear()
                    raise Down
            return StopEvent()

    for place in range(1, 9) if trouble == "crash" else names:
        PAID.clear()
        given.clear()
        stops[:] = [place]
        journal = MortalJournal(Crash(place, True) if trouble == "crash" else None, bool)
        with suppress(JournalError, Down):
            await drive(Billing, journal, {}, None)
        journal.restart()
        about = f"{seed} {form} {trouble} at {place}: {PAID} {given}"
        try:
            await drive(Billing, journal, {}, None)
            assert set(PAID) == set(names), about
            finished += 1
        except ReplayError:
            assert shrinks and form != "model", about
        assert all(receipt == f"receipt for {name}" for name, receipt in given), about
        assert len(PAID) == len(set(PAID)) or (form, trouble) == ("model", "retry"), about
    return finished
