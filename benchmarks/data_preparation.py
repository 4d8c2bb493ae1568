"""Times the preparing of generated chat rows, and prints a digest of the result to compare checkouts by.

python benchmarks/data_preparation.py --rows 200000
PYTHONPATH=OTHER_CHECKOUT python benchmarks/data_preparation.py --rows 200000
"""

import argparse
import hashlib
import json
import os
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

WORDS = (
    "the of and to in is that for it as with was on be by at this have from or one had not but what all were when we "
    "there can an your which their said if do will each about how up out them then many some so these would other "
    "parcel invoice gradient Tuesday library approximately question 17 2048 3.5% naïve (see below), e.g. well-known"
)


def write_chats(file: Path, rows: int) -> None:
    """One to three exchanges, of about 200 tokens in all. Every third row has a system prompt."""
    draw, words = random.Random(0), WORDS.split()

    def said(role: str, shortest: int, longest: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(words, k=draw.randint(shortest, longest))) + "."}

    with file.open("w", encoding="utf-8") as out:
        for number in range(rows):
            messages = [said("system", 5, 15)] * (number % 3 == 0)
            for _ in range(draw.choice([1, 1, 2, 3])):
                messages += [said("user", 5, 30), said("assistant", 10, 80)]
            print(json.dumps({"id": number, "messages": messages}), file=out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()

    from transformers import AutoTokenizer

    import raytune_ft
    from raytune_ft.data.prepare import prepare
    from raytune_ft.data.rendering_settings import Rendering
    from raytune_ft.data.sources import as_sources

    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RAYTUNE_FT_CACHE"] = folder
        write_chats(file := Path(folder, "chats.jsonl"), arguments.rows)
        began, cpu_before = time.perf_counter(), sum(os.times()[:4])
        prepared = prepare("sft", as_sources(file), tokenizer, Rendering(max_length=2048))
        seconds, cpu_seconds = time.perf_counter() - began, sum(os.times()[:4]) - cpu_before
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        digest = hashlib.sha256()
        for batch in prepared.train.select_columns(["input_ids", "labels"]).with_format("arrow").iter(10_000):
            for column in batch.columns:
                digest.update(column.combine_chunks().flatten().to_numpy().tobytes())
    found = {"seconds": round(seconds, 1), "cpu_seconds": round(cpu_seconds, 1), "peak_mb": peak // 10**6}
    found |= {"tokens": prepared.report.tokens, "digest": digest.hexdigest()[:12]}
    print(Path(raytune_ft.__file__).parents[1], json.dumps(found))


if __name__ == "__main__":
    main()
