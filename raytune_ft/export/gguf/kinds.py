"""The number formats that a GGUF file can be exported in."""

from typing import Literal

Kind = Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0"]

WRITTEN_DIRECTLY = ("f32", "f16", "bf16", "q8_0")  # the others come from llama-quantize
DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}  # of those that are not quantised
