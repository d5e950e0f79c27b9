"""Reaching a Temporal that takes only TLS, as a hosted one does."""

import asyncio
import ssl
import subprocess
from contextlib import closing, suppress

import pytest

from treadle import InputError, RemoteError
from treadle.cluster.dispatcher import TemporalDispatcher
from treadle.journal import open_journal

KEY = "tmprl-s3cret-key"
NEW_CERTIFICATE = """
    openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test
    -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE
"""


@pytest.fixture
async def secured(temporal, tmp_path):
    """The address of a TLS proxy in front of Temporal. Its certificate is `cert.pem`."""
    subprocess.run(NEW_CERTIFICATE.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    context.set_alpn_protocols(["h2"])

    async def copy(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def relay(reader, writer):
        behind = await asyncio.open_connection("127.0.0.1", temporal.port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(copy(reader, behind[1]), copy(behind[0], writer))

    with closing(await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)) as proxy:
        yield f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"


async def test_tls_and_the_api_key_come_from_temporals_variables(
    secured, postgres_url, tmp_path, monkeypatch
):
    monkeypatch.setenv("TEMPORAL_API_KEY", KEY)
    dispatcher = TemporalDispatcher(open_journal(postgres_url), ["job"], secured)
    with pytest.raises(RemoteError, match=r"over TLS.*TEMPORAL_TLS") as untrusted:
        await dispatcher.start()
    assert KEY not in f"{untrusted.value} {untrusted.value.__cause__}"

    monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", str(tmp_path / "missing.pem"))
    with pytest.raises(InputError, match=r"missing\.pem"):
        await dispatcher.start()

    monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", str(tmp_path / "cert.pem"))
    await dispatcher.start()
    await dispatcher.stop(0)
    assert dispatcher.client.api_key == KEY
