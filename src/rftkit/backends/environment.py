"""The environment of the embedded backend's process, where the user has set nothing else."""

TUNING = {
    # Idle OpenMP threads spin for a long time by default, which starves agents on the same cores.
    "GOMP_SPINCOUNT": "10000",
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
