"""The environment of the embedded backend's process, where the user has set nothing else."""

TUNING = {
    # An idle OpenMP thread spins for about 2 ms. The default starves agents on the same cores, and
    # with less it would sleep between tokens, and a virtual machine is slow to wake it.
    "GOMP_SPINCOUNT": "100000",
    "KMP_BLOCKTIME": "0",
    # Otherwise glibc maps each large tensor afresh, and page faults cost more than the arithmetic.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    # oneDNN and torch each keep compiled kernels for a thousand batch sizes, which adds up.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256",
    "LRU_CACHE_CAPACITY": "256",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
