"""Peak memory of preparing a CPT corpus, at several sizes of generated text.

python benchmarks/cpt_memory.py 50 500
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

DOCUMENTS_PER_ROW_GROUP = 2000


def write_corpus(folder: Path, megabytes: int) -> None:
    """Parquet files of documents of 100 to 1,500 words, drawn by Zipf's law from a made-up vocabulary."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)
    syllables = [consonant + vowel for consonant in "bcdfghlmnprstvw" for vowel in "aeiou"]
    words = np.array(["".join(random.choice(syllables, random.integers(1, 4))) for _ in range(30_000)], dtype=object)
    left, part = megabytes * 10**6, 0
    while left > 0:
        texts: list[str] = []
        while left > 0 and len(texts) < 5 * DOCUMENTS_PER_ROW_GROUP:
            texts.append(" ".join(words[random.zipf(1.2, random.integers(100, 1500)) % len(words)]))
            left -= len(texts[-1])
        pq.write_table(pa.table({"text": texts}), folder / f"{part:04}.parquet", row_group_size=DOCUMENTS_PER_ROW_GROUP)
        part += 1


def peak_megabytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 10**6)


def measure(folder: Path, tokenizer_name: str) -> dict[str, int]:
    from transformers import AutoTokenizer

    from raytune_ft.data.prepare import prepare
    from raytune_ft.data.rendering_settings import Rendering
    from raytune_ft.data.sources import as_sources

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    before = peak_megabytes()
    report = prepare("cpt", as_sources(folder), tokenizer, Rendering(max_length=2048)).report
    return {"documents": report.rows, "tokens": report.tokens, "before_mb": before, "peak_mb": peak_megabytes()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=int, nargs="*", default=[50, 500])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write:
        write_corpus(arguments.write, arguments.megabytes[0])
    elif arguments.measure:
        print(json.dumps(measure(arguments.measure, arguments.tokenizer)))
    else:
        for megabytes in arguments.megabytes:
            # A process for each step, since a peak never goes down.
            with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, __file__, str(megabytes), "--tokenizer", arguments.tokenizer]
                subprocess.run([*command, "--write", corpus], check=True)
                print(f"{megabytes} MB of text: ", end="", flush=True)
                subprocess.run(
                    [*command, "--measure", corpus], check=True, env=os.environ | {"RAYTUNE_FT_CACHE": cache}
                )


if __name__ == "__main__":
    main()
