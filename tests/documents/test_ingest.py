import asyncio
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from par_host import ALL_SCOPES, CompositionError, Host, plugin
from support.agents import failing
from support.cli import par, par_child, par_process, wait_for
from support.distributions import Distributions

# A line is a row. Two lines are cues: one fails, and one hangs for as long as the file `hang` exists.
ROWS = """
    import threading, time
    from pathlib import Path
    from par_host import DocumentPart

    def load(path):
        assert threading.current_thread() is not threading.main_thread()
        for row, line in enumerate(path.read_text().splitlines(), 1):
            if line == "fail":
                raise ValueError("a bad row")
            while line == "hang" and Path("hang").exists():
                Path("hanging").touch()
                time.sleep(0.05)
            yield DocumentPart(line, row=row, metadata={"odd": row % 2})
"""


@pytest.fixture
def acme(tmp_path, monkeypatch):
    with Distributions(tmp_path / "site", monkeypatch) as site:
        site.install(
            "acme", {"par_host.loaders": {"rows": "acme_rows:load", "txt": "acme_rows:load"}}, {"acme_rows": ROWS}
        )
        yield site


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def rows(word, number):
    return "".join(f"{word} {index}\n" for index in range(number))


def hosted(**config):
    return Host.from_dict({"plugins": {"documents": config}})


async def ingest(host, *paths, **arguments):
    return {each.source: each.status async for each in host.get("documents").ingest(*paths, **arguments)}


async def stored(host):
    """Every chunk in the store, whether or not a search would show it."""
    memories = await host.memory.list(scope=ALL_SCOPES, collection=None, limit=1000)
    return sorted(each.content.strip() for each in memories if each.content)


async def test_the_store_follows_the_folder_and_only_that_folder():
    write({"n/a.md": "apples", "n/deep/B.TXT": "beans", "n/c.md": "corn", "n2/d.md": "dates"})
    async with hosted() as host:
        assert set((await ingest(host, "n", "n2")).values()) == {"added"}
        before = os.stat("n/a.md")
        write({"n/a.md": "apricot"[:6], "n/c.md": "corn"})
        os.utime("n/a.md", ns=(before.st_atime_ns, before.st_mtime_ns))
        shutil.rmtree("n/deep")
        os.remove("n2/d.md")
        assert await ingest(host, "n/") == {"n/a.md": "replaced", "n/c.md": "unchanged", "n/deep/B.TXT": "dropped"}
        assert await stored(host) == ["aprico", "corn", "dates"]
        assert await ingest(host, "n2/d.md") == {"n2/d.md": "dropped"}
        assert await host.memory.search("corn") == []
        await host.erase("default")
        assert await stored(host) == []
        assert await ingest(host, "n/c.md") == {"n/c.md": "added"}


async def test_deleted_files_are_dropped_beyond_one_page_of_records(monkeypatch):
    monkeypatch.setattr("par_plugins.documents.ingestion.BATCH", 2)
    write({f"n/{number}.md": f"text {number}" for number in range(7)})
    async with hosted() as host:
        await ingest(host, "n")
        for number in (0, 1, 2, 4, 5, 6):
            os.remove(f"n/{number}.md")
        await ingest(host, "n")
        assert await stored(host) == ["text 3"]


async def test_what_is_no_document_is_passed_over():
    write(dict.fromkeys(["n/.git/a.md", "n/node_modules/a.md", "n/~$a.docx", "n/a.png", "far/b.md", "c.md"], "text"))
    write({os.fsdecode(b"n/caf\xe9.md"): "coffee"})
    for link, target in {"n/self": ".", "n/up": "..", "n/far": "../far", "far/back": "../n"}.items():
        os.symlink(target, link)
    os.mkfifo("n/pipe.txt")
    async with hosted() as host:
        found = await ingest(host, "n")
        skipped = dict.fromkeys(["n/.git", "n/node_modules", "n/~$a.docx", "n/a.png", "n/pipe.txt"], "skipped")
        assert found == skipped | {"n/far/b.md": "added", r"n/caf\xe9.md": "added"}
        assert (await ingest(host, "n"))[r"n/caf\xe9.md"] == "unchanged"
        assert await ingest(host, "n/a.png", "n/pipe.txt") == {"n/a.png": "failed", "n/pipe.txt": "failed"}
        with failing("invalid_input"):
            await ingest(host, "")


async def test_a_folder_that_is_out_of_reach_wipes_nothing():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as drive:
        write({f"{drive}/a.md": "apples", "n/b.md": "beans"})
        os.symlink(drive, "n/drive")
        async with hosted() as host:
            await ingest(host, "n")
            os.rename("n", "away")
            assert await ingest(host, "n") == {"n": "failed"}
            write({"n/b.md": "beans"})
            os.mkdir("n/drive")  # what a mount point looks like with nothing mounted
            assert await ingest(host, "n/drive") == {"n/drive/a.md": "failed"}
            assert await stored(host) == ["apples", "beans"]
            write({"n/drive/.keep": ""})
            assert await ingest(host, "n/drive") == {"n/drive/.keep": "skipped", "n/drive/a.md": "dropped"}


async def test_a_folder_that_cannot_be_listed_fails_and_keeps_its_files(monkeypatch):
    def refuse(path):  # permissions would not stop root
        raise PermissionError(13, "Permission denied")

    write({"n/a.md": "apples"})
    async with hosted() as host:
        await ingest(host, "n")
        with monkeypatch.context() as patch:
            patch.setattr(os, "scandir", refuse)
            assert await ingest(host, "n") == {"n": "failed"}
        assert await stored(host) == ["apples"]


async def test_a_file_that_fails_late_keeps_its_earlier_chunks(acme):
    write({"a.rows": "old one\nold two"})
    async with hosted() as host:
        await ingest(host, "a.rows")
        write({"a.rows": rows("new", 300) + "fail"})
        [result] = [each async for each in host.get("documents").ingest("a.rows")]
        assert result.status == "failed" and result.reason.startswith("Its loader raised ValueError (reference ")
        assert await stored(host) == ["old one", "old two"]
        [found] = await host.get("documents").search("old", metadata={"odd": 0})
        assert (found.text, found.source, found.row, found.metadata) == ("old two", "a.rows", 2, {"odd": 0})


async def test_a_rival_loader_is_used_only_when_chosen(acme):
    write({"a.txt": "one\ntwo", "a.rows": "three"})
    acme.install("rival", {"par_host.loaders": {"rows": "not_there:load"}})
    async with hosted() as host:
        assert await ingest(host, "a.txt", "a.rows") == {"a.txt": "added", "a.rows": "failed"}
        assert await stored(host) == ["one\ntwo"]
    async with hosted(loaders={"txt": "Acme", ".rows": "acme"}) as host:
        assert await ingest(host, "a.txt", "a.rows") == {"a.txt": "replaced", "a.rows": "added"}
        assert await stored(host) == ["one", "three", "two"]
    async with hosted(loaders={"txt": "acne"}) as host:
        with failing("unknown_loader"):
            await ingest(host, "a.txt")


async def test_new_chunker_settings_cut_a_file_again():
    write({"a.txt": "one two three"})
    async with hosted() as host:
        await ingest(host, "a.txt")
    async with hosted(chunker="token", chunk_size=2, chunk_overlap=1) as host:
        assert await ingest(host, "a.txt") == {"a.txt": "replaced"}
        assert await stored(host) == ["one two", "two three"]
        [found] = await host.get("documents").search("three")
        assert (found.start, found.end) == (4, 13)
    with pytest.raises(CompositionError, match="chunk_overlap"):
        hosted(chunk_size=10, chunk_overlap=10)


async def test_encoding_overrides_detection_and_reads_the_files_again(acme):
    for name in ("a.md", "b.csv", "c.html", "d.txt"):
        Path(name).write_bytes("déjà ".encode() + b"\xff")
    write({"e.rows": "plain"})
    names = ("a.md", "b.csv", "c.html", "d.txt", "e.rows")
    async with hosted() as host:
        await ingest(host, *names)
    async with hosted(encoding="utf-8") as host:
        assert await ingest(host, *names) == dict.fromkeys(names, "replaced")
        assert await stored(host) == ["déjà \ufffd"] * 4 + ["plain"]
    for name in ("utf-9", "hex", ""):
        with pytest.raises(CompositionError, match="must name a text encoding"):
            hosted(encoding=name)


@pytest.mark.parametrize("writes", range(7))
async def test_an_interruption_before_any_write_is_made_good(acme, monkeypatch, writes):
    monkeypatch.setattr("par_plugins.documents.ingestion.BATCH", 2)
    first = {"n/a.rows": rows("old", 3), "n/b.rows": "gone"}
    write(first)
    async with hosted() as host:
        await ingest(host, "n")
        write({"n/a.rows": rows("new", 3)})
        os.remove("n/b.rows")
        allowance = iter(range(writes))

        def limited(method):
            async def call(*arguments, **keywords):
                if next(allowance, None) is None:
                    raise InterruptedError
                return await method(*arguments, **keywords)

            return call

        with monkeypatch.context() as patch, pytest.raises(InterruptedError):
            for name in ("upsert_many", "delete_many", "delete"):
                patch.setattr(host.memory.__class__, name, limited(getattr(host.memory.__class__, name)))
            await ingest(host, "n")
        seen = sorted(each.text for each in await host.get("documents").search("old new", limit=3))
        assert seen in (rows("old", 3).splitlines(), rows("new", 3).splitlines())
        write(first)
        await ingest(host, "n")
        assert await stored(host) == ["gone", "old 0", "old 1", "old 2"]


@pytest.mark.real
async def test_a_killed_ingest_resumes(acme):
    write({"compose.toml": "", "a.rows": "old text", "hang": ""})
    async with hosted() as host:
        await ingest(host, "a.rows")
        write({"a.rows": rows("text", 300) + "hang"})
        with par_process("ingest", "a.rows", env={"PYTHONPATH": str(acme.folder)}) as process:
            wait_for("hanging")
            process.kill()
            assert process.wait() == -signal.SIGKILL
        assert len(await stored(host)) > 1
        assert [each.text for each in await host.get("documents").search("text")] == ["old text"]
        write({"a.rows": rows("third", 280)})
        assert par_child("ingest", "a.rows", env={"PYTHONPATH": str(acme.folder)}).out == "1 replaced\n"
        assert await stored(host) == sorted(rows("third", 280).splitlines())


def test_the_commands_need_no_table_and_name_what_failed():
    write({"compose.toml": "", "n/a.csv": "name,town\nAna,Porto\x1b[2J\n", "n/bad.pdf": "no", "n/big.md": "x" * 101})
    done = par("ingest", "n", "typo", "--scope", "ana", "--set", "plugins.documents.max_file_bytes=100")
    assert (done.code, done.out) == (1, "1 added, 3 failed\n")
    assert "failed n/big.md: It has 101 bytes" in done.err and "failed typo: It cannot be read" in done.err
    assert "failed n/bad.pdf: It" in done.err
    [found] = par("search", "who lives in", "Porto?", "--json").json
    assert (found["source"], found["row"], "Ana" in found["text"], found["score"] > 0) == ("n/a.csv", 2, True, True)
    shown = par("search", "Porto").out
    assert shown.startswith("n/a.csv, row 2") and "\x1b" not in shown
    assert par("search", "Porto", "--scope", "ben", "--json").json == []
    assert par("search", "Porto", "--collection", "other", "--json").json == []
    done = par("ingest", "n/a.csv", "--collection", "other", "--json")
    assert (done.code, done.json) == (
        0,
        [{"source": "n/a.csv", "status": "added", "chunks": 1, "reason": "", "warnings": []}],
    )
    assert len(par("search", "Porto", "--collection", "other", "--json").json) == 1


def test_what_was_not_read_is_told_each_time_until_it_is_settled():
    write({"compose.toml": "", "n/towns.csv": "Ana,Porto\nBen,Graz\n", "n/fee.rs": "fn fee() {}", "n/Makefile": "all:"})
    write({"n/package-lock.json": "{}", "n/s1.session.jsonl": "{}"})
    for status in ("added", "unchanged"):
        done = par("ingest", "n")
        assert (done.code, done.out) == (0, f"3 {status}, 2 skipped (1 with warnings)\n")
        assert "warning n/towns.csv: A row was taken for the header" in done.err
    [file] = par("ingest", "n/towns.csv", "--json", "--set", "plugins.documents.table_header=false").json
    assert (file["status"], file["chunks"], file["warnings"]) == ("replaced", 2, [])


async def test_a_new_version_of_a_loader_reads_its_files_again(acme, monkeypatch):
    write({"a.rows": "x", "b.md": "y"})
    async with hosted() as host:
        await ingest(host, "a.rows", "b.md")
        [metadata] = Path("site").glob("acme*/METADATA")
        metadata.write_text(metadata.read_text().replace("Version: ", "Version: 9"))
        assert await ingest(host, "a.rows", "b.md") == {"a.rows": "replaced", "b.md": "unchanged"}
        monkeypatch.setattr("par_plugins.documents.formats.REVISION", 0)
        assert await ingest(host, "a.rows", "b.md") == {"a.rows": "unchanged", "b.md": "replaced"}


async def test_an_installed_loader_comes_before_a_default_and_any_extension_can_be_text(acme):
    acme.install("rival", {"par_host.loaders": {"json": "acme_rows:load"}})
    write({"a.json": '{"a": 1}', "b.dat": "plain"})
    async with hosted() as host:
        assert await ingest(host, "a.json", "b.dat") == {"a.json": "added", "b.dat": "failed"}
        assert await stored(host) == ['{"a": 1}']
    async with hosted(loaders={"json": "par-host", "dat": "par-host"}) as host:
        await ingest(host, "a.json", "b.dat")
        assert await stored(host) == ["a: 1", "plain"]


@pytest.mark.real
def test_nothing_depends_on_the_locale():
    write({"compose.toml": "", "été.txt": "Le musée"})
    env = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0"}
    for words in (["ingest", "été.txt"], ["search", "musée"]):
        done = subprocess.run([Path(sys.executable).with_name("par"), *words], env=env, capture_output=True, check=True)
    assert done.stdout.decode().startswith("été.txt") and "Le musée" in done.stdout.decode()


async def test_secrets_and_installed_files_are_skipped_unless_named():
    names = ".env compose.toml mcp.json cline_mcp_settings.json Secrets.prod.yaml db-credentials.json a_accessKeys.csv"
    secrets = dict.fromkeys([*names.split(), "id_rsa", "a.pem", "packages.lock.json", "uv.lock"], "hunter2")
    secrets["shop-4f2a.json"] = '{"private_key": "-----BEGIN PRIVATE KEY-----\\n' + "A" * 64 + '"}'
    secrets |= {"desktop.json": '{"mcpServers": {}}', "prod.toml": "[providers.openai]\napi_key = 'hunter2'"}
    kept = {"secrets.md": "Rotate them.", "secretary.txt": "Ana", "block.json": "[1]", "mcp.md": '"mcpServers": {}'}
    write({f"n/{name}": text for name, text in (secrets | kept | {"py/pyvenv.cfg": "", "py/bin/a.py": "a"}).items()})
    async with hosted() as host:
        expected = dict.fromkeys([*secrets, "py"], "skipped") | dict.fromkeys(kept, "added")
        assert await ingest(host, "n") == {f"n/{name}": status for name, status in expected.items()}
        assert "hunter2" not in str(await stored(host))
        assert await ingest(host, "n/prod.toml") == {"n/prod.toml": "added"}


@pytest.mark.parametrize(
    ("head", "repeats"), [("<th>Part<th>2031", True), ("<td>Part<td>Cost", True), ("<td>a<td>1", False)]
)
async def test_each_passage_of_a_long_table_has_its_header(head, repeats):
    rows = [f"bolt | {number}" for number in range(100, 400)]
    write({"a.html": f"<table><tr>{head}" + "".join(f"<tr><td>{row.replace(' | ', '<td>')}" for row in rows)})
    async with hosted() as host:
        await ingest(host, "a.html")
        passages = await stored(host)
    headed = sum(head[4:].replace(head[:4], " | ") + "\n" in passage for passage in passages)
    assert len(passages) > 3 and headed == (len(passages) if repeats else 1)
    assert set(rows) <= set("\n".join(passages).splitlines())


async def test_a_second_host_takes_no_chunks_from_a_file_being_ingested(acme):
    write({"a.rows": rows("first", 300) + "hang\n", "hang": ""})
    async with hosted() as one, hosted(max_file_bytes=1) as other:
        first = asyncio.create_task(ingest(one, "a.rows"))
        await asyncio.to_thread(wait_for, "hanging")
        second = asyncio.create_task(ingest(other, "a.rows"))
        await asyncio.wait([second], timeout=1)  # It has its chance to go first.
        os.remove("hang")
        assert await asyncio.gather(first, second) == [{"a.rows": "added"}, {"a.rows": "failed"}]
        assert len(await stored(one)) == 301


@pytest.mark.parametrize("chunker", ["recursive", "fixed", "token"])
async def test_no_piece_of_a_masked_value_reaches_an_embedding_model(chunker):
    sent = []

    class Hosted:
        async def embed(self, model_name, texts):
            sent.extend(texts)
            return [[1.0] for _ in texts]

    @plugin(requires=["providers"])
    def embedder(ctx):
        ctx.providers.register("hosted", Hosted())

    values = ["4111 1111 1111 1111", "(415) 555-2671", "phone: 030 1234567", "zq@zq.zq", "ZQ ZQ ZQ"]
    write({"a.txt": " ".join(f"{'word ' * gap}{value} and" for gap in range(9) for value in values)})
    documents = {"chunker": chunker, "chunk_size": 7 if chunker == "token" else 41}
    async with hosted(**documents) as host:
        await ingest(host, "a.txt")
    plugins = {"pii_mask": {"patterns": ["ZQ ZQ ZQ"]}, "documents": documents, "embedder": {"use": embedder}}
    async with Host.from_dict({"plugins": plugins, "services": {"memory": {"embedding_model": "hosted/a"}}}) as host:
        assert await ingest(host, "a.txt") == {"a.txt": "replaced"}
        assert "4111 1111 1111 1111" in " ".join(await stored(host))
    assert "[REDACTED]" in " ".join(sent)
    assert not set("".join(sent)) & set("0123456789zqZQ@")
