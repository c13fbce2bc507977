from collections.abc import Callable, Mapping, Sequence

class Backend:
    def saved(self, op: str, is_double: bool, sizes: Sequence[Mapping[str, float]], /) -> int: ...
    def run(
        self,
        op: str,
        is_double: bool,
        sizes: Sequence[Mapping[str, float]],
        values: list[dict[str, int]],
        grads: list[dict[str, int]],
        block: int,
        block_bytes: int,
        allocate: Callable[[int], int],
        threads: int,
        device: int,
        stream: int,
        chunk_bytes: int,
        /,
    ) -> None: ...

BACKENDS: dict[str, Backend]
COVARIANCES: tuple[str, ...]
CUDA_ARCHITECTURES: str
FAST_BFLOAT16: bool

def cuda_runtime_version() -> int: ...
def cuda_driver_version() -> int: ...
