"""Programs that know nothing of uvm. Each uses about 1 GiB of GPU memory, and prints its result.

python programs.py NAME
"""

import hashlib
import os
import sys


def digest(*arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def network(layers):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch

    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    with torch.device("cuda"):
        blocks = [[torch.nn.Linear(2048, 2048), torch.nn.LayerNorm(2048)] for _ in range(layers)]
        return torch, torch.nn.Sequential(*[part for block in blocks for part in block])


def inference():
    torch, model = network(64)
    with torch.no_grad():
        inputs = [torch.randn(rows, 2048, device="cuda") for rows in (1024, 1, 1024, 1, 1024)]
        return digest(*(model(batch).cpu().numpy() for batch in inputs))


def training():
    torch, model = network(14)
    optimizer = torch.optim.AdamW(model.parameters())
    data = torch.utils.data.TensorDataset(torch.randn(6 * 512, 2048))
    # The workers are forked after CUDA has started.
    loader = torch.utils.data.DataLoader(
        data, 512, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    for (batch,) in loader:
        batch = batch.cuda(non_blocking=True)
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return digest(*(parameter.detach().cpu().numpy() for parameter in model.parameters()))


def compiled():
    torch, model = network(64)
    with torch.no_grad():
        graph = torch.compile(model[:8], mode="reduce-overhead")
        inputs = [torch.randn(512, 2048, device="cuda") for _ in range(6)]
        # The eager layers move memory between the replays of the graph.
        result = digest(*(model[8:](graph(batch)).cpu().numpy() for batch in inputs))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    return result


def cupy():
    import cupy as cp

    cp.random.seed(0)
    matrices = [cp.random.rand(4096, 4096, dtype=cp.float32) / 2048 for _ in range(14)]
    product = matrices[0]
    for matrix in matrices * 3:
        product = product @ matrix
    return digest(product.get(), cp.sort(product[0]).get(), cp.fft.fft(product[1]).get())


def jax():
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    import jax
    import numpy as np

    keys = jax.random.split(jax.random.key(0), 14)
    matrices = [jax.random.normal(key, (4096, 4096)) / 64 for key in keys]
    assert matrices[0].device.platform == "gpu"
    layer, state = jax.jit(lambda x, w: jax.numpy.tanh(x @ w)), matrices[0]
    for matrix in matrices * 3:
        state = layer(state, matrix)
    return digest(np.asarray(state))


def numba():
    import numpy as np

    # Numba's CUDA target still asks for this name, which NumPy 2.5 has removed.
    np.row_stack = np.vstack
    from numba import cuda

    @cuda.jit
    def mix(into, other):
        index = cuda.grid(1)
        into[index] = into[index] * 3 + other[other.size - 1 - index]

    arrays = [cuda.to_device(np.arange(1 << 24, dtype=np.uint64) + start) for start in range(8)]
    for step in range(48):
        mix[1 << 16, 256](arrays[step % 8], arrays[(step + 1) % 8])
    return digest(*(array.copy_to_host() for array in arrays))


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
