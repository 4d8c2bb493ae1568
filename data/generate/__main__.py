"""Writes the sample sets again: `python data/generate [FOLDER]`."""

import sys
from pathlib import Path
from random import Random

import agent
import instructions
import knowledge
import swarm
import tactics

if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1]
    for generator in (agent, instructions, knowledge, swarm, tactics):
        generator.write(folder, Random(42))
