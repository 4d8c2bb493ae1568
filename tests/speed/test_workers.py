"""Two DDP workers on loopback. A rank that skipped a collective would hang the other."""

import gc
import os
import socket
import sys

import pytest
import torch.multiprocessing

from raytune_ft.speed.head import token_logprobs
from raytune_ft.speed.sharing import share_prefixes
from tests.speed.families import assert_same_tensors, branching_batch, gradients, model_of, with_lora
from tests.speed.trainers import assert_same_training, grpo, token_sum


def worker(rank, port, folder):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in ranks.items()}, MASTER_ADDR="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    gc.freeze()  # as tests/conftest.py does

    async def ties_on_one_rank(completion_ids, **_):
        return token_sum(completion_ids) if rank else [1.0] * len(completion_ids)

    for beta, averaged in ((0.0, ["entropy"]), (0.04, ["entropy", "kl"])):

        def trainer(beta=beta):
            return grpo(with_lora(model_of("llama")), folder, ties_on_one_rank, beta=beta, ddp_timeout=60)

        _, fast = assert_same_training(trainer, per_micro_batch=averaged)
        assert (fast.differentiated_tokens == 4) == (rank == 0 and beta == 0)

    batch, model = branching_batch(), model_of("llama")
    expected = gradients(model, token_logprobs(model, *batch).sum() / 2)
    share_prefixes(model)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    for _ in range(2):
        own_rows = [part[rank::2] for part in batch]
        assert_same_tensors(gradients(model, token_logprobs(wrapped, *own_rows).sum()), expected)
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_workers_train_the_same(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.spawn(worker, (port, str(tmp_path)), nprocs=2)
