"""Answer a question from this project's own docs, and name the pages that the model was shown."""

import asyncio
import sys
from pathlib import Path

from par_host import DocumentService, Host, ParError, printable

HERE = Path(__file__).resolve().parent
DOCS = HERE.parent.parent / "docs"


async def ask(host: Host, question: str) -> str:
    documents = host.get(DocumentService)
    async for file in documents.ingest(DOCS):  # after the first time, only what has changed is read
        if file.status == "failed":
            print(printable(f"{file.source}: {file.reason}"), file=sys.stderr)
    result = await host.agents.invoke("assistant", question)
    pages = dict.fromkeys(Path(passage.source) for passage in await documents.sources(result.session_id))
    return "\n".join(
        [result.text, "", "Sources:", *(f"- {page.relative_to(DOCS.parent).as_posix()}" for page in pages)]
    )


async def main() -> None:
    async with Host.from_file(HERE / "compose.toml") as host:
        print(printable(await ask(host, " ".join(sys.argv[1:]) or "What happens to a tool call after a crash?")))


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except ParError as error:
        sys.exit(printable(str(error)))
