import re

import pytest

from oomguard._diagnosis.wordings import FIXES, HINTS, WORDINGS, Kind

ROWS = (*WORDINGS, *HINTS)

# One message a line, after its program or "-". They are made up, in the shape of the real ones.
MESSAGES = {
    "fatal": """
- CUDA error: an illegal memory access was encountered
- CUDA error: an illegal instruction was encountered
- CUDA out of memory. CUDA error: device-side assert triggered
- CUDA error: unspecified launch failure
- CUDA error: uncorrectable NVLink error detected during the execution
- CUDA error: the launch timed out and was terminated
- CUDA error: misaligned address
- CUDA error: hardware stack error
- CUDA error: invalid program counter
- CUDA error: tensor memory not completely freed
- CUDA error: unknown error
""",
    "host_oom": """
slurm error: Detected 2 oom_kill events in StepId=7.0. Some of the step tasks have been OOM Killed.
slurm slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.batch cgroup.
slurm slurmstepd: error: Step 7.0 exceeded memory limit (900 > 800), being killed
slurm srun: error: node3: tasks 0-3: Out Of Memory
slurm State: OUT_OF_MEMORY (exit code 0)
slurm 7.batch  batch  OUT_OF_ME+  0:125
pbs =>> PBS: job killed: vmem 900kb exceeded limit 800kb
pbs Job exceeded a memory resource limit (vmem, pvmem, etc.). Job was aborted
lsf TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.
sge job 7.1 exceeds job master hard limit "h_vmem" of queue "all.q"
container trainer-0  0/1  OOMKilled  0  4m
container "OOMKilled": true,
container The node was low on resource: memory. Container trainer was using 9Gi
host train.scope: systemd-oomd killed 3 process(es) in this unit.
host Memory cgroup out of memory: Killed process 41 (python) total-vm:900kB
host python invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0
ray ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.
ray 10 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers crashed
spark Container killed by YARN for exceeding memory limits. 9 GB of 8 GB physical memory used.
spark Container [pid=41] is running beyond physical memory limits.
spark java.lang.OutOfMemoryError: Java heap space
dask distributed.nanny - WARNING - Worker exceeded 95% memory budget. Restarting
sagemaker ClientError: Please use an instance type with more memory
notebook Your session crashed after using all available RAM.
notebook Your notebook tried to allocate more memory than is available. It has restarted.
- DefaultCPUAllocator: can't allocate memory: you tried to allocate 64 bytes.
- Caught RuntimeError in pin memory thread for device 1. CUDA error: out of memory
- failed to alloc 4096 bytes on host: CUDA_ERROR_OUT_OF_MEMORY: out of memory
- could not allocate pinned host memory of size: 4096
- DataLoader worker (pid 41) is killed by signal: Killed.
- ERROR: Unexpected bus error encountered in worker.
- unable to allocate shared memory(shm) for file </torch_1_2_3>: No space left on device (28)
- unable to mmap 64 bytes from file <model.safetensors>: Cannot allocate memory (12)
- Couldn't open shared file mapping: <torch_1_2_3>, error code: <1455>
- NCCL WARN Error: failed to extend shm/nccl-aB3 to 4096 bytes
- Native API returns: 38 (UR_RESULT_ERROR_OUT_OF_HOST_MEMORY)
- MemoryError: Unable to allocate 9.00 GiB for an array with shape (9, 1073741824)
ollama Error: model requires more system memory (9.0 GiB) than is available (4.0 GiB)
llama.cpp ggml_gallocr_reserve_n: failed to allocate CPU buffer of size 4096
llama.cpp ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate buffer of size 4096
transformers ValueError: The current `device_map` had weights offloaded to the disk.
transformers ValueError: You are trying to offload the whole model to the disk.
tensorflow OOM when allocating tensor with shape[8,8] and type float on /task:0/device:CPU:0
lightgbm lightgbm.basic.LightGBMError: bad allocation
images error: (-4:Insufficient memory) Failed to allocate 4096 bytes
images OpenCV Error: Insufficient memory (Failed to allocate 4096 bytes)
images OSError: out of memory when reading image file
tables ParserError: Error tokenizing data. C error: out of memory
tables pyarrow.lib.ArrowMemoryError: realloc of size 4096 failed
host memory allocation of 4096 bytes failed
openblas OpenBLAS error: Memory allocation still failed after 10 retries, giving up.
host clCreateBuffer: CL_OUT_OF_HOST_MEMORY
host vk::Device::createBuffer: ErrorOutOfHostMemory
- ImportError: DLL load failed: The paging file is too small for this operation to complete.
- OSError: [WinError 1455] ???
windows OSError: [WinError 1450] ???
windows OSError: ??? (os error 1455)
windows DLL load failed: Not enough memory resources are available to process this command.
windows Insufficient system resources exist to complete the requested service.
windows DLL load failed: \u5185\u5b58\u8d44\u6e90\u4e0d\u8db3
windows \u5b58\u50a8\u7a7a\u95f4\u4e0d\u8db3\uff0c\u65e0\u6cd5\u5904\u7406\u6b64\u547d\u4ee4
windows DLL load failed: \u9875\u9762\u6587\u4ef6\u592a\u5c0f
windows \u0424\u0430\u0439\u043b \u043f\u043e\u0434\u043a\u0430\u0447\u043a\u0438 \
\u0441\u043b\u0438\u0448\u043a\u043e\u043c \u043c\u0430\u043b
windows Recursos insuficientes en el sistema para completar el servicio solicitado
- OSError: [Errno 12] Cannot allocate memory
host mmap() failed: Cannot allocate memory
- terminate called after throwing an instance of 'std::bad_alloc'
host Non-zero status code returned while running Conv node. Status Message: bad allocation
host rows = list(reader) MemoryError
host rows = list(reader) MemoryError Traceback (most recent call last): EOFError
host MemoryError  Traceback (most recent call last) ----> 1 rows = list(reader) MemoryError:
deepspeed [launch.py:1:sigkill_handler] ['python', 'train.py'] exits with return code = -9
joblib or by an excessive memory usage causing the Operating System to kill the worker.
sge failed 37 : qmaster enforced h_rt, h_cpu, or h_vmem limit
notebook The kernel for My notebook.ipynb appears to have died. It will restart automatically.
host failed (exitcode: -9) local_rank: 0 (pid: 41)
host trainer exited with code 137
host traceback : Signal 9 (SIGKILL) received by PID 41
host ProcessExitedException: process 0 terminated with signal SIGKILL
host Command '['python', 'train.py']' died with <Signals.SIGKILL: 9>.
host run.sh: line 4:    41 Killed    python train.py
host 12/90 [00:03<00:21, 3.6it/s]Killed
host loss 0.31 Killed (base) me@box:~$ ls
host Killed: 9
""",
    "device_oom": """
vllm ValueError: No available memory for the cache blocks.
vllm is larger than the maximum number of tokens that can be stored in KV cache (2048).
vllm (8.00 GiB KV cache is needed, which is larger than the available KV cache memory (2.00 GiB).
vllm CUDA out of memory occurred when warming up sampler with 256 dummy requests.
vllm_startup Free memory on device (2/8 GiB) on startup is less than desired GPU memory utilization
vllm_swap RuntimeError: Aborted due to the lack of CPU swap space.
sglang RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.
sglang RuntimeError: Prefill out of memory. Try to lower your batch size.
tgi Not enough memory to handle 2048 prefill tokens.
tensorrt_llm CUDA runtime error in ::cudaMallocAsync(ptr, n, stream): out of memory
ollama Error: llama runner process has terminated: cudaMalloc failed: out of memory
llama.cpp allocating 512.00 MiB on device 0: cudaMalloc failed: out of memory
llama.cpp error loading model: unable to allocate CUDA0 buffer
llama.cpp ggml_vulkan: Device memory allocation of size 4096 failed.
ctranslate2 RuntimeError: CUDA failed with error out of memory
transformers ValueError: Some modules are dispatched on the CPU or the disk.
bitsandbytes Error out of memory at line 9 in file ops.cu
ultralytics WARNING CUDA OutOfMemoryError in TaskAlignedAssigner, using CPU
ultralytics WARNING CUDA out of memory in TaskAlignedAssigner with batch_size=8
tensorrt [TRT] [E] Error Code 2: OutOfMemory (no further information)
tensorrt Requested amount of GPU memory (4096 bytes) could not be allocated.
tensorrt Cuda Error in allocate: 2 (out of memory)
onnxruntime Failed to allocate memory for requested buffer of size 4096
onnxruntime Available memory of 0 is smaller than requested bytes of 4096
xla RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 9.00G of 8.00G hbm.
xla Attempting to reserve 2.00G. That was not possible. There are 1.00G free
xla XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4096 bytes.
tensorflow OOM when allocating tensor with shape[8,8] and type float on /task:0/device:GPU:0
tensorflow Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.00GiB (rounded to 1)
tensorflow ResourceExhaustedError: {{function_node f}} failed to allocate memory [Op:Mul]
tensorflow InternalError: Dst tensor is not initialized.
paddle MemoryError: ---- C++ Traceback ---- Out of memory error on GPU 1. Cannot allocate 8MB
batch pooled_storage_manager.h:9: cudaMalloc retry failed: out of memory
caffe Check failed: error == cudaSuccess (2 vs. 0)  out of memory
batch Could not allocate tensor with 64 bytes. There is not enough GPU video memory available!
cupy OutOfMemoryError: Out of memory allocating 4,096 bytes (allocated so far: 8,192 bytes).
xgboost Memory allocation error on worker 0: std::bad_alloc: cudaErrorMemoryAllocation
rapids MemoryError  Traceback (most recent call last) MemoryError: std::bad_alloc: RMM failure at
rapids MemoryError: std::bad_alloc: out_of_memory: CUDA error at: cuda_memory_resource.hpp
catboost (NCudaLib::TOutOfMemoryError) Error: Out of memory. Requested 9 MB; Free 1 MB
faiss StandardGpuResources: alloc fail type FlatData dev 0 (cudaMalloc error out of memory [2])
faiss Failed to cudaMalloc 4096 bytes on device 0 (error 2 out of memory)
arrays MemoryError: cuMemAlloc failed: out of memory
arrays CudaAPIError: [2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY
images error: (-217:Gpu API call) out of memory in function 'allocate'
arrays clEnqueueNDRangeKernel: CL_MEM_OBJECT_ALLOCATION_FAILURE
arrays vk::Device::allocateMemory: ErrorOutOfDeviceMemory
metal Attempting to allocate 9 bytes which is greater than the maximum allowed buffer size of 8
metal Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)
batch EL0004: [PID: 41] Failed to allocate memory.
- torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB.
- NCCL WARN Cuda failure 2 'out of memory'
- HIP error: out of memory
- NPU out of memory. Tried to allocate 3.00 GiB
- MPS backend out of memory (MPS allocated: 1.00 GB)
- RuntimeError: Invalid buffer size: 30.00 GiB
- torch.OutOfMemoryError: Allocation on device
- Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)
- std::bad_alloc: cudaErrorMemoryAllocation
- error: 'hipErrorOutOfMemory'(2)
""",
    "maybe_oom": """
- FIND was unable to find an engine to execute this computation
- cuDNN error: CUDNN_STATUS_EXECUTION_FAILED
- CUSPARSE_STATUS_ALLOC_FAILED
- CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`
- cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR
- cuFFT error: CUFFT_ALLOC_FAILED
- NVML_SUCCESS == r INTERNAL ASSERT FAILED
- UR backend returns:40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)
arrays clEnqueueNDRangeKernel: CL_OUT_OF_RESOURCES
""",
    "other": """
- XPU out of memory. Tried to allocate more than 1EB memory.
time_limit *** JOB 7 ON node3 CANCELLED AT 2025-01-01T00:00:00 DUE TO TIME LIMIT ***
disk OSError: [Errno 28] No space left on device
disk OSError: [Errno 122] Disk quota exceeded
open_files OSError: [Errno 24] Too many open files
- OutOfResources: out of resource: shared memory, Required: 9, Hardware limit: 8.
- CUDA error: too many resources requested for launch
- CUDA error: no kernel image is available for execution on the device
- CUDA error: invalid device ordinal
- The NVIDIA driver on your system is too old (found version 11040).
- AssertionError: Torch not compiled with CUDA enabled
- Cuda failure 1 'invalid argument'
- The size of tensor a (3) must match the size of tensor b (4) at non-singleton dimension 1
- mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)
- shape '[2, 3]' is invalid for input of size 7
- Expected all tensors to be on the same device, but found at least two devices
- step() has already been called since the last update().
python ModuleNotFoundError: No module named 'timm'
python AttributeError: module 'torch' has no attribute 'OutOfMemoryError'
""",
}
SAMPLES = [
    (message, kind, None if program == "-" else program)
    for kind, lines in MESSAGES.items()
    for program, message in (line.split(" ", 1) for line in lines.strip().splitlines())
]

UNRECOGNISED = """
Namespace(oom_observer=False, gpu_memory_utilization=0.9, mem_fraction_static=0.8, swap_space=4)
{"retry_on_out_of_memory": true, "out_of_memory": 0} out_of_memory = False
finished 900 steps, 0 OOM, 0 killed
"OOMKilled": false, "ExitCode": 0
last_terminated_reason{reason="OOMKilled"} 0
oom_kill 0 oom_kill_disable 0
slurmstepd: Exceeded step memory limit at some point.
0 Workers (tasks / actors) killed due to memory pressure (OOM), 2 Workers crashed
Started systemd-oomd.service - Userspace Out-Of-Memory (OOM) Killer.
Available KV cache memory: 12.00 GiB. GPU KV cache size: 90,000 tokens
Decode out of memory happened. #retracted_reqs: 1
ran out of memory trying to allocate 1.00GiB with freed_by_count=0. this is not a failure
Some parameters are on the meta device because they were offloaded to the disk and cpu.
except MemoryError: pass
except (MemoryError, torch.OutOfMemoryError) as error:
ImportError: libgomp.so.1: cannot allocate memory in static TLS block
[launch.py:1:sigkill_handler] Killing subprocess 41, exits with return code = 1
Sending process 41 closing signal SIGKILL
an excessive memory usage causing the Operating System to kill the worker. {SIGSEGV(-11)}
sample 3: the knight killed the dragon and was very skilled
exit code 1370
Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE)
DataLoader worker (pid(s) 41) exited unexpectedly
"""


def matching(message):
    text = " ".join(message.lower().split())
    return [row for row in ROWS if re.search(row.pattern, text)]


@pytest.mark.parametrize(("message", "kind", "program"), SAMPLES)
def test_the_first_row_that_matches_decides(message, kind, program):
    assert [(row.kind.value, row.program) for row in matching(message)[:1]] == [(kind, program)]


def test_every_row_decides_some_sample():
    assert set(ROWS) == {row for message, _, _ in SAMPLES for row in matching(message)[:1]}


@pytest.mark.parametrize("line", UNRECOGNISED.strip().splitlines())
def test_harmless_lines_and_mere_consequences_match_nothing(line):
    assert matching(line) == []


def test_rows_have_sources_and_programs_have_fixes():
    assert all(row.source for row in ROWS)
    assert {row.program for row in ROWS} - {None} == set(FIXES)
    assert all(1 <= len(fixes) <= 2 and "".join(fixes).isascii() for fixes in FIXES.values())


def test_graver_kinds_come_first():
    assert HINTS[0].program == "time_limit"  # it explains a kill
    order = [Kind.FATAL, Kind.OTHER, Kind.HOST_OOM, Kind.DEVICE_OOM, Kind.MAYBE_OOM]
    for rows, kinds in ((WORDINGS, order), (HINTS[1:], [Kind.HOST_OOM, Kind.OTHER])):
        ranks = [kinds.index(row.kind) for row in rows]
        assert ranks == sorted(ranks)


def test_patterns_begin_with_plain_text_and_repeat_within_bounds():
    for row in ROWS:
        assert re.match(r"([^\\.()\[|?*+{^$]|\\\W){3}", row.pattern), row
        assert not re.search(r"(?<!\\)[*+]|,\}", row.pattern), row
        assert not re.search(r"(?<!\\)[A-Z]", row.pattern), row
