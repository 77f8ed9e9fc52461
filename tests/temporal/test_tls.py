"""The development server speaks no TLS, so these go through a proxy that does."""

import asyncio
import ssl
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from par_host import ParError
from support.temporal import shared_temporal
from support.temporal_hosts import Cluster, call, flow

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("temporal")]


def write_certificate(folder):
    key, now, pem = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC), serialization.Encoding.PEM
    name = x509.Name.from_rfc4514_string("CN=test")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    (folder / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "key.pem").write_bytes(secret)


@asynccontextmanager
async def mutual_tls_proxy(folder):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=folder / "cert.pem")
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    writers, relays = [], []

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def relay(reader, writer):
        relays.append(asyncio.current_task())
        back, forth = await asyncio.open_connection("127.0.0.1", shared_temporal().port)
        writers.extend([writer, forth])
        await asyncio.gather(copy(reader, forth), copy(back, writer))

    server = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
        for writer in writers:
            writer.transport.abort()
        await asyncio.gather(*relays)


async def test_a_run_goes_over_mutual_tls(tmp_path):
    write_certificate(tmp_path)
    cluster, files = Cluster(tmp_path), {"tls_ca": "cert.pem", "tls_cert": "cert.pem", "tls_key": "key.pem"}
    async with mutual_tls_proxy(tmp_path) as address, cluster.host(worker=True, address=address, **files) as host:
        assert (await host.workflows.run(flow(call("pay", "a")))).output == "a"


@pytest.mark.parametrize("setting", [{"tls": True}, {"api_key": "hush-hush"}, {"tls_ca": "absent.pem"}])
async def test_tls_never_falls_back_to_plain_text(tmp_path, setting):
    async with Cluster(tmp_path).host(**setting) as host:
        with pytest.raises(ParError, match="TLS") as raised:
            await host.workflows.run(flow(call("pay", "a")))
    assert "hush" not in str(raised.value)
