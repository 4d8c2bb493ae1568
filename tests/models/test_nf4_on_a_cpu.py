"""QLoRA on a CPU with AVX512-BF16, where bitsandbytes would repack the weights for inference and drop gradients."""

import pytest

from tests.jobs import logged, run_here, sums, write_job, write_rows


@pytest.mark.parametrize("speed", ["auto", "off"])
def test_evaluating_before_training_changes_no_gradient(tmp_path, tiny_llama, monkeypatch, speed):
    rows = write_rows(tmp_path / "rows.jsonl", sums(8))
    stage = {"kind": "sft", "data": rows, "validation": 0.25, "train": {"max_steps": 2}}
    job = write_job(tmp_path, {"path": tiny_llama, "quantize": "nf4"}, {"s": stage}, speed=speed)

    def gradient_norms(has_bf16):
        monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: has_bf16)
        return logged(run_here(job, out=tmp_path / str(has_bf16))["s"], "grad_norm")

    assert gradient_norms(True) == gradient_norms(False)
