"""The `onnx` provider: texts a second, the event loop's longest pause, and how far batching moves a vector.

usage: python benchmarks/embeddings.py
"""

import asyncio
import statistics
import time
from pathlib import Path

from par_host import Host

MODEL = "onnx/all-MiniLM-L6-v2"
LINES = (Path(__file__).parent.parent / "tests/embeddings/retrieval.txt").read_text().splitlines()
TEXTS = [line for line in LINES if line[:1].isalpha()]


async def timed(host, texts):
    """The vectors, the seconds that they took, and the loop's longest pause meanwhile."""
    began, pause = time.perf_counter(), 0.0
    job = asyncio.create_task(host.providers.embed(MODEL, texts))
    while not job.done():
        before = time.perf_counter()
        await asyncio.wait([job], timeout=0.005)
        pause = max(pause, time.perf_counter() - before - 0.005)
    return job.result(), time.perf_counter() - began, pause


async def main():
    alone = None
    for size in 1, 16:
        async with Host.from_dict({"providers": {"onnx": {"batch_size": size}}}) as host:
            _, seconds, pause = await timed(host, ["a"])
            print(f"batch_size {size}: first call {seconds:.2f} s, longest pause {pause * 1000:.0f} ms")
            for name, texts in ("256 tokens", [" ".join(TEXTS[n : n + 40]) for n in range(32)]), ("sentences", TEXTS):
                runs = [await timed(host, texts) for _ in range(3)]
                rate, pause = len(texts) / statistics.median(run[1] for run in runs), max(run[2] for run in runs)
                print(f"  {name}: {rate:.0f} texts/s, longest pause {pause * 1000:.0f} ms")
        alone = alone or runs[0][0]
        cosines = [sum(a * b for a, b in zip(*pair, strict=True)) for pair in zip(alone, runs[0][0], strict=True)]
        print(f"  cosine with the sentence alone: median {statistics.median(cosines):.3f}, least {min(cosines):.3f}")


if __name__ == "__main__":
    asyncio.run(main())
