"""The Postgres journal's tables, and the statements that are its own.

Each change is one statement that commits by itself, so a client that freezes holds no lock. Each
may be sent again when its reply is lost, and then does nothing twice. Rows are locked from child
to parent. A commit does not wait for the disk unless its statement says so.
"""

from typing import TYPE_CHECKING

from treadle.journal import statements
from treadle.journal.ownership import LEASE_SECONDS
from treadle.journal.protocol import FORMAT, MissingJournalError, too_new
from treadle.support.errors import JournalError

if TYPE_CHECKING:
    from treadle.support.postgres import Connection

INBOX_CHANNEL, LIVE_CHANNEL = "treadle_mail", "treadle_live"

_SYNCED = "set_config('synchronous_commit', 'on', true)"
_LEASE_END = f"now() + interval '{LEASE_SECONDS} seconds'"
_EXISTS = "SELECT FROM pg_tables WHERE schemaname = 'treadle_journal' AND tablename = 'format'"

# A plan made while a table is small is kept as it grows, so only indexes may be planned.
_SESSION = """
SET search_path = treadle_journal; SET synchronous_commit = off;
SET default_transaction_isolation = 'read committed'; SET lock_timeout = '30s';
SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;
SET tcp_user_timeout = '30s'"""

_CREATE = f"""DO $make$ BEGIN
PERFORM {_SYNCED}, pg_advisory_xact_lock(hashtext('treadle_journal'));
IF EXISTS ({_EXISTS}) THEN RETURN; END IF;
IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'treadle_journal') THEN
    CREATE SCHEMA treadle_journal;
END IF;

CREATE TABLE treadle_journal.format AS SELECT 1 AS version, gen_random_uuid() AS identity;
CREATE TABLE runs (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, run_id text COLLATE "C" NOT NULL UNIQUE,
    workflow text NOT NULL, input text NOT NULL, parent text, status text NOT NULL,
    created float8 NOT NULL, updated float8 NOT NULL, owner text, epoch bigint NOT NULL,
    commits integer NOT NULL DEFAULT 1, served text, due float8,
    letters bigint NOT NULL DEFAULT 0, problem text, sent_due float8, sent_until timestamptz
) WITH (fillfactor = 70);
CREATE INDEX ON runs (status, number);
CREATE INDEX ON runs (parent, number) WHERE parent IS NOT NULL;
CREATE INDEX ON runs (owner) WHERE owner IS NOT NULL;
CREATE INDEX ON runs (served, number) WHERE served IS NOT NULL;
CREATE INDEX ON runs (served, status, number) WHERE served IS NOT NULL;
CREATE INDEX ON runs (due) WHERE due IS NOT NULL;
CREATE TABLE commits (
    run bigint, position integer, epoch bigint NOT NULL, data bytea NOT NULL,
    PRIMARY KEY (run, position));
CREATE TABLE snapshots (run bigint PRIMARY KEY, commits integer NOT NULL, data bytea NOT NULL);
-- A message that has been read keeps its row, without data, so that its token is still known.
CREATE TABLE inbox (
    run bigint, token bigint, id bigint GENERATED ALWAYS AS IDENTITY, data bytea,
    PRIMARY KEY (run, token));
CREATE INDEX ON inbox (run, id) WHERE data IS NOT NULL;
CREATE TABLE leases (owner text PRIMARY KEY, expires timestamptz NOT NULL);

CREATE FUNCTION deliver(
    addressee text, key bigint, message bytea, at float8, OUT refusal text, OUT woken text
) LANGUAGE plpgsql AS $$
DECLARE r runs;
BEGIN
    SELECT * INTO r FROM runs WHERE run_id = addressee FOR UPDATE;
    IF NOT FOUND THEN refusal = 'unknown'; RETURN; END IF;
    IF NOT EXISTS (SELECT FROM inbox WHERE run = r.number AND token = key) THEN
        IF r.status IN ('completed', 'cancelled') THEN refusal = r.status; RETURN; END IF;
        INSERT INTO inbox (run, token, data) VALUES (r.number, key, message);
    END IF;
    PERFORM {_SYNCED};
    IF r.owner IS NOT NULL THEN PERFORM pg_notify('{INBOX_CHANNEL}', addressee); END IF;
    WHILE r.parent IS NOT NULL AND r.served IS NULL LOOP
        SELECT * INTO r FROM runs WHERE run_id = r.parent;
    END LOOP;
    UPDATE runs SET letters = letters + 1, due = least(due, at)
    WHERE number = r.number AND {statements.IS_QUEUED} RETURNING run_id INTO woken;
END $$;

CREATE FUNCTION erase(numbers bigint[], epochs bigint[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM {_SYNCED} FROM runs WHERE number = ANY(numbers) ORDER BY number DESC FOR UPDATE;
    IF EXISTS (
        SELECT FROM unnest(numbers, epochs) seen (number, epoch) JOIN runs USING (number)
        WHERE runs.epoch <> seen.epoch
    ) THEN RETURN false; END IF;
    DELETE FROM commits WHERE run = ANY(numbers);
    DELETE FROM snapshots WHERE run = ANY(numbers);
    DELETE FROM inbox WHERE run = ANY(numbers);
    DELETE FROM runs WHERE number = ANY(numbers);
    RETURN true;
END $$;
END $make$"""

_UPGRADES = statements.upgrades(
    "bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "bytea", "runs_due_idx"
)
_UPGRADE = f"""DO $upgrade$ BEGIN
PERFORM {_SYNCED}, pg_advisory_xact_lock(hashtext('treadle_journal'));
IF (SELECT version FROM format) >= %(version)d THEN RETURN; END IF;
%(statements)s;
UPDATE format SET version = %(version)d;
END $upgrade$"""


def _lease(when: str = "true") -> str:
    return f"""INSERT INTO leases SELECT %(me)s::text, {_LEASE_END} WHERE {when}
        ON CONFLICT (owner) DO UPDATE SET expires = excluded.expires"""


# Not every time: a sync locks the lease's row until the disk answers.
_LEASE_IF_SHORT = _lease(f"""%(me)s::text IS NOT NULL AND NOT EXISTS (SELECT FROM leases
    WHERE owner = %(me)s AND expires > now() + interval '{LEASE_SECONDS / 2} seconds')""")

ADD = f"""
WITH lease AS ({_LEASE_IF_SHORT}), run AS (
    {statements.ADD_RUN} ON CONFLICT (run_id) DO NOTHING RETURNING number, epoch)
INSERT INTO commits SELECT number, 0, epoch, %(data)s FROM run
RETURNING run, true, CASE WHEN %(me)s::text IS NULL THEN {_SYNCED} END"""

# Writing the row again, unchanged, makes this wait until whoever added the run has it on disk.
ADDED = f"""
UPDATE runs SET epoch = epoch WHERE run_id = %(run_id)s
RETURNING number, (SELECT epoch FROM commits WHERE run = number AND position = 0) = %(epoch)s,
    CASE WHEN %(me)s::text IS NULL THEN {_SYNCED} END"""

CLAIM = f"""
WITH lease AS ({_LEASE_IF_SHORT})
{statements.TAKE_OVER}
WHERE number = %(number)s AND epoch IN (%(seen)s, %(epoch)s) RETURNING commits"""

# The epoch fences an old owner. The count refuses a gap after a crash, and a commit sent twice.
PLAIN_APPEND = b"""
WITH run AS (
    UPDATE runs SET commits = commits + 1 WHERE number = $1 AND epoch = $2 AND commits = $3
    RETURNING number)
INSERT INTO commits SELECT number, $3, $2, $4 FROM run"""

# One plain commit for each of many runs. Gives the runs that took theirs.
APPEND_MANY = """
WITH run AS (
    UPDATE runs SET commits = commits + 1
    FROM unnest(%(number)s::bigint[], %(epoch)s::bigint[], %(position)s::int[], %(data)s::bytea[])
        sent (run, epoch, position, data)
    WHERE number = sent.run AND runs.epoch = sent.epoch AND commits = position
    AND number = ANY(ARRAY(SELECT number FROM runs WHERE number = ANY(%(number)s::bigint[])
        ORDER BY number DESC FOR UPDATE))
    RETURNING sent.*)
INSERT INTO commits SELECT run, position, epoch, data FROM run RETURNING run"""

APPEND = f"""
WITH run AS (
    UPDATE runs SET commits = commits + 1, {statements.SET_STATUS}
    WHERE number = %(number)s AND epoch = %(epoch)s AND commits = %(position)s
    RETURNING number, commits, epoch
), snapshot AS (
    INSERT INTO snapshots
    SELECT number, commits, %(snapshot)s::bytea FROM run WHERE %(snapshot)s::bytea IS NOT NULL
    ON CONFLICT (run) DO UPDATE SET commits = excluded.commits, data = excluded.data
), messages AS (
    UPDATE inbox SET data = NULL
    WHERE run = (SELECT number FROM run) AND id <= %(read_mail)s::bigint AND data IS NOT NULL)
INSERT INTO commits SELECT number, commits - 1, epoch, %(data)s FROM run RETURNING true"""

APPENDED = """
SELECT epoch > %(epoch)s, EXISTS (SELECT FROM commits WHERE run = number
    AND position = %(position)s AND commits.epoch = %(epoch)s AND data = %(data)s)
FROM runs WHERE number = %(number)s"""

# The log is written in order, so one synced write flushes all before it. Gives the epochs whose
# latest commits are not there to be flushed.
SYNC = f"""
WITH lease AS ({_lease()})
SELECT {_SYNCED}, ARRAY(
    SELECT epoch FROM unnest(%(numbers)s::bigint[], %(positions)s::int[], %(epochs)s::bigint[])
        sent (run, position, epoch)
    WHERE epoch IS DISTINCT FROM
        (SELECT epoch FROM commits WHERE run = sent.run AND position = sent.position))"""

ERASE = """
WITH erased AS (SELECT erase(%(numbers)s::bigint[], %(epochs)s::bigint[]) AS is_done), terms AS (
    DELETE FROM terms WHERE run = ANY(%(numbers)s::bigint[]) AND (SELECT is_done FROM erased))
SELECT is_done FROM erased"""

AFTER_LOADING = f"""
UPDATE runs SET commits = (SELECT count(*) FROM commits WHERE run = number);
SELECT setval(pg_get_serial_sequence('runs', 'number'), max(number)) FROM runs;
SELECT setval(pg_get_serial_sequence('inbox', 'id'), max(id)) FROM inbox;
SELECT setval(pg_get_serial_sequence('sessions', 'number'), max(number)) FROM sessions;
SELECT setval(pg_get_serial_sequence('facts', 'number'), max(number)) FROM facts;
SELECT {_SYNCED}"""

PARK = """
UPDATE runs SET due = CASE WHEN letters = %(letters)s THEN %(until)s::float8 ELSE due END
WHERE number = %(number)s AND epoch = %(epoch)s AND commits = %(position)s
RETURNING letters = %(letters)s"""

# A snapshot comes first, and its position is minus the number of commits that it stands for.
READ = """
SELECT piece.position, piece.data FROM runs
LEFT JOIN snapshots ON snapshots.run = number AND %(with_snapshot)s
LEFT JOIN LATERAL (
    SELECT -snapshots.commits, snapshots.data WHERE snapshots.data IS NOT NULL
    UNION ALL SELECT position, data FROM commits
    WHERE run = number AND position >= coalesce(snapshots.commits, %(start)s)
        AND position - %(start)s < %(limit)s
) piece (position, data) ON true
WHERE run_id = %(run_id)s ORDER BY 1"""

_SENT_UNTIL = "sent_until = now() + make_interval(secs => %(seconds)s)"
_IS_NEW = "commits = 1 AND owner IS NULL"
TAKE_UNSENT = f"""
UPDATE runs SET sent_due = due, {_SENT_UNTIL} WHERE number = ANY(ARRAY(
    SELECT number FROM runs WHERE {statements.IS_DUE} AND served || '' = ANY(%(names)s)
        AND {statements.IS_ITS_TURN}
        AND (sent_due IS DISTINCT FROM due OR sent_until < now())
        AND NOT EXISTS (SELECT FROM leases WHERE owner = runs.owner AND expires > now())
        AND (NOT ({_IS_NEW}) OR number = ANY(ARRAY(
            SELECT number FROM unnest(%(names)s::text[]) name, LATERAL (
                SELECT number FROM runs WHERE {statements.IS_DUE} AND served || '' = name
                    AND {_IS_NEW} AND {statements.IS_ITS_TURN}
                {statements.BY_TURN} LIMIT %(ahead)s) oldest)))
    {statements.BY_TURN} LIMIT %(limit)s FOR UPDATE SKIP LOCKED))
RETURNING run_id, served"""

ACKNOWLEDGE = f"""
UPDATE runs SET {_SENT_UNTIL} WHERE number = ANY(ARRAY(
    SELECT number FROM runs WHERE run_id = ANY(%(run_ids)s) ORDER BY number DESC FOR UPDATE))"""

# Also lets go of runs whose release was lost, and gives the held runs that have messages.
RENEW = f"""
WITH lease AS ({_lease()}), ended AS (
    DELETE FROM leases WHERE owner IN (
        SELECT owner FROM leases WHERE expires < now() - interval '1 hour' AND owner <> %(me)s
        FOR UPDATE SKIP LOCKED)
), released AS (
    UPDATE runs SET owner = NULL WHERE number IN (
        SELECT number FROM runs WHERE owner = %(me)s AND epoch <> ALL(%(epochs)s::bigint[])
        FOR UPDATE SKIP LOCKED))
SELECT run_id FROM runs
WHERE owner = %(me)s AND EXISTS (SELECT FROM inbox WHERE run = number AND data IS NOT NULL)"""


def set_up(db: "Connection") -> None:
    db.execute(_SESSION)


def identify(db: "Connection", name: str, *, create: bool) -> str:
    """Read the journal's identity, making the journal if `create`. A newer format is refused."""
    if db.execute(_EXISTS).fetchone() is None:
        if not create:
            raise MissingJournalError(
                f"There is no journal in {name} yet. Check the database's name."
            )
        db.execute(_CREATE)
    [(version,)] = db.execute("SELECT version FROM format")
    if version > FORMAT:
        raise JournalError(too_new(f"The journal in {name}", version))
    for later in range(version + 1, FORMAT + 1):
        db.execute(_UPGRADE % {"version": later, "statements": ";\n".join(_UPGRADES[later])})
    [(identity,)] = db.execute("SELECT identity FROM format")
    return str(identity)
