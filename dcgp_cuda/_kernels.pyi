from collections.abc import Callable, Sequence

class Backend:
    def run(
        self,
        op: str,
        backward: bool,
        is_double: bool,
        sizes: Sequence[int],
        values: dict[str, int],
        grads: dict[str, int],
        allocate: Callable[[int], int],
        threads: int,
        device: int,
        stream: int,
        chunk_bytes: int,
        /,
    ) -> None: ...

BACKENDS: dict[str, Backend]
CUDA_ARCHITECTURES: str
SAVED_ALIGN: int

def cuda_runtime_version() -> int: ...
def cuda_driver_version() -> int: ...
