"""Tell from an error message whether memory ran out, and whose."""

import re
from enum import Enum


class Kind(str, Enum):
    DEVICE_OOM = "device_oom"
    MAYBE_OOM = "maybe_oom"  # a library failure that is often memory in disguise
    HOST_OOM = "host_oom"
    FATAL = "fatal"  # the CUDA context is lost
    OTHER = "other"


# The first match wins: a lost context outranks any talk of memory, and some messages say
# "out of memory" about something else.
_PATTERNS = {
    Kind.FATAL: (
        r"illegal memory access|device-side assert triggered|unspecified launch failure",
        r"uncorrectable (ECC|NVLink) error|illegal instruction was|launch timed out",
        r"misaligned address|hardware stack error|invalid program counter",
        r"tensor memory not completely freed|(CUDA|HIP) error: unknown error",
    ),
    Kind.OTHER: (r"more than 1EB",),  # a negative or overflowed size
    Kind.HOST_OOM: (
        r"DefaultCPUAllocator: (can't allocate|not enough) memory",
        r"Unable to allocate \S+ \S+ for an array|std::bad_alloc",
        r"in pin memory thread(?s:.{0,4000}?)out of memory",
        r"DataLoader worker \(pid \d+\) is killed by signal: (Bus error|Killed)",
        r"(unable to write to file </torch_|unable to allocate shared memory).{0,200}No space left",
        r"paging file is too small|WinError 1455|error code: <1455>",
        r"UR_RESULT_ERROR_OUT_OF_HOST_MEMORY",
    ),
    Kind.DEVICE_OOM: (
        r"\b(CUDA|HIP|XPU|NPU|MPS backend) out of memory",
        r"\b(CUDA|HIP)\b.{0,40}out of memory|Out of memory error on GPU",
        r"Allocation on device|Invalid buffer size: \d",
        r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|ERROR_OUT_OF_DEVICE_MEMORY",
    ),
    Kind.MAYBE_OOM: (
        r"Unable to find a valid cuDNN algorithm|unable to find an engine to execute",
        r"CUDNN_STATUS_(ALLOC_FAILED|NOT_INITIALIZED|INTERNAL_ERROR|EXECUTION_FAILED|NOT_SUPPORTED)",
        r"CU(BLAS|SPARSE|SOLVER)_STATUS_(ALLOC_FAILED|NOT_INITIALIZED)",
        r"CUFFT_(INTERNAL_ERROR|ALLOC_FAILED)|CUSOLVER_STATUS_INTERNAL_ERROR",
        r"NVML_SUCCESS == r INTERNAL ASSERT FAILED",
    ),
}
_COMPILED = {kind: re.compile("|".join(parts), re.IGNORECASE) for kind, parts in _PATTERNS.items()}


def classify(message: str, default: Kind = Kind.OTHER) -> Kind:
    """Return the kind of failure that ``message`` reports, or ``default`` for unknown wording."""
    return next((kind for kind, pattern in _COMPILED.items() if pattern.search(message)), default)
