// Stands in front of `allocate` in one of PyTorch's allocators. When that has emptied its cache and
// still refuses, this hands out pinned host memory, which kernels reach by the same address.
//
// It includes no header of PyTorch's or CUDA's, so one binary serves every version: what it assumes
// of their layout is in `DataPtr` and the slots below, and `oomguard_attach` checks it. It decides
// nothing, and never calls Python, which would deadlock on the GIL and swallow signals. Python sets
// the first half of `State` and reads the second.
//
// 1. A freed block may still be in use by a queued kernel, on any stream: `record_stream` ignores
//    blocks that are not the allocator's own. So it is reused or unpinned only after a wait.
// 2. `mutex` is never held while waiting for the card or pinning.
// 3. Nothing waits, pins or unpins while this thread's stream captures a CUDA graph.
#ifndef __linux__
#error "The fallback is for Linux and WSL. oomguard installs without it."
#endif

#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <typeinfo>
#include <vector>

namespace fallback {

// What is assumed of PyTorch.

struct DataPtr {  // c10::DataPtr
  void* data;
  std::unique_ptr<void, void (*)(void*)> context;
  int8_t device_type, device_index;
};
using Allocate = DataPtr (*)(void* allocator, size_t size);
constexpr int kAllocateSlot = 2;  // in c10::Allocator's virtual table, after the two destructors
constexpr char kNextMethod[] = "_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE";
constexpr int kPrefix = 2;  // entries before a table's first slot: an offset, and the type
constexpr int8_t kCuda = 1;

// What is shared with Python. Keep `native.py` in step.

using Count = std::atomic<int64_t>;
struct State {
  Count is_on;      // refused requests may spill
  Count limit;      // the most that may be taken of the host
  Count percent;    // of the host's free memory that may be taken
  Count leave;      // bytes of it that must stay free
  Count elsewhere;  // bytes that Python has taken of the same budget
  Count keep;       // twice this much may stay pinned although it is not in use
  Count batch;      // bytes to be freed before a wait is worth it
  Count lean;       // the largest workspace that a convolution may have on the host
  Count job;        // the address of the `Member`s that share the budget, or 0

  Count pinned, held, peak;                 // bytes: all, those in use, and their most
  Count overflowed;                         // those in use that are not mere copies
  Count spills, spilled, overflowed_peak;   // refused requests that were served, and their bytes
  Count workspaces;                         // of cuBLAS, that are on the host now
  Count denials, needed, allowed, unpinnable;  // requests that were not served, and the latest's why
};

struct Member { Count pid, taken; };  // one process of a job
constexpr int kMembers = 1024;

struct Calls {  // CUDA's own functions, and three from PyTorch's stable C interface. 0 is success.
  int (*pin)(void** address, size_t size, unsigned flags);
  int (*unpin)(void* address);
  int (*clear_error)();
  int (*synchronize)();
  int (*is_capturing)(void* stream, int* status);
  int (*current_stream)(int32_t device, void** stream);
  int (*enter_device)(int32_t device, void** guard);
  int (*leave_device)(void* guard);
};

constexpr int64_t kAny = INT64_MAX, kHostOnly = -1;  // allowances, beside a number of bytes
constexpr size_t kPage = 4096;
constexpr unsigned kPortableAndMapped = 3;

struct Hook {  // one attached allocator, whose object now points into `table`
  const Calls* calls;
  Allocate on_card;
  void* table[kPrefix + 256];
};

struct Block {
  void* address;
  int64_t size;
  const Calls* calls;
  int8_t device;
  int64_t queue = 0;  // if positive, all its uses come before any later work in that queue
  bool is_copy = false, is_workspace = false;
  uint64_t freed = 0;  // its number among the blocks that have been freed
};

struct Term {  // `sign` times the number after `key` in the file at `path`
  std::string path, key;
  int64_t sign;
};

struct Pool {
  std::mutex mutex;
  std::map<const void*, Block*> lent;
  std::multimap<int64_t, Block> spare;  // by size
  uint64_t frees = 0, waited_for = 0;   // blocks freed up to the latter are idle
  int64_t unwaited = 0;                 // bytes freed since
};
using Lock = std::lock_guard<std::mutex>;

State state;
Pool* pool = new Pool;  // never destroyed: tensors are freed during exit
auto& gauges = *new std::map<int, std::vector<Term>>;  // each adds up to some free memory
thread_local int64_t allowance = kAny, queue = 0;

void raise_to(Count& most, int64_t value) { most = std::max(most.load(), value); }

// The host's budget.

bool read(const Term& term, int64_t& sum) {
  std::unique_ptr<FILE, int (*)(FILE*)> file(fopen(term.path.c_str(), "re"), fclose);
  for (char line[256]; file && fgets(line, sizeof line, file.get());) {
    if (strncmp(line, term.key.c_str(), term.key.size())) continue;
    char *start = line + term.key.size(), *end;
    long long number = strtoll(start, &end, 10);
    if (end == start || number > kAny / 4096) return false;  // it stands for "no limit"
    return sum += term.sign * number, true;
  }
  return false;
}

// Tell the job that this process is about to take `more`. Return what its other processes have.
int64_t others(int64_t more) {
  int64_t sum = 0, pid = getpid();
  if (auto* job = reinterpret_cast<Member*>(state.job.load())) {
    job[pid % kMembers].pid = pid, job[pid % kMembers].taken = state.pinned + state.elsewhere + more;
    for (Member* each = job; each < job + kMembers; ++each) {
      if (each->taken && each->pid != pid && !kill(each->pid, 0)) sum += each->taken;
    }
  }
  return sum;
}

int64_t budget(int64_t more) {
  Lock lock(pool->mutex);
  int64_t theirs = others(more), taken = state.pinned + state.elsewhere + theirs, most = state.limit;
  for (auto& [index, terms] : gauges) {
    int64_t free = 0;
    if (!std::all_of(terms.begin(), terms.end(), [&](auto& term) { return read(term, free); })) continue;
    free = std::max<int64_t>(free, 0);
    most = std::min({most, taken + std::max<int64_t>(free - state.leave, 0), (taken + free) / 100 * state.percent});
  }
  return std::max<int64_t>(most - theirs, 0);
}

// Spare blocks.

bool is_capturing(const Calls* calls, int8_t device) {
  void* stream = nullptr;
  int status = 0;
  return !calls->current_stream(device, &stream) && !calls->is_capturing(stream, &status) && status;
}

void wait_for_cards() {
  std::set<std::pair<const Calls*, int8_t>> cards;
  uint64_t frees;
  {
    Lock lock(pool->mutex);
    frees = pool->frees, pool->unwaited = 0;
    for (auto& [size, block] : pool->spare) {
      if (block.freed > pool->waited_for) cards.emplace(block.calls, block.device);
    }
  }
  for (auto [calls, device] : cards) {
    void* guard = nullptr;
    if (is_capturing(calls, device) || calls->enter_device(device, &guard)) return;  // rule 3
    calls->synchronize();
    calls->leave_device(guard);
  }
  Lock lock(pool->mutex);
  pool->waited_for = std::max(pool->waited_for, frees);
}

// Give spare blocks to the system, the oldest first, until at most `most` bytes are pinned.
void trim(int64_t most) {
  if (state.pinned <= std::max(most, state.held.load())) return;
  wait_for_cards();
  std::vector<Block> gone;
  {
    Lock lock(pool->mutex);
    std::map<uint64_t, decltype(pool->spare)::iterator> by_age;
    for (auto each = pool->spare.begin(); each != pool->spare.end(); ++each) by_age[each->second.freed] = each;
    for (auto [freed, each] : by_age) {
      if (state.pinned <= most || freed > pool->waited_for) break;
      if (is_capturing(each->second.calls, each->second.device)) break;
      gone.push_back(each->second);
      state.pinned -= each->first;
      pool->spare.erase(each);
    }
  }
  for (const Block& block : gone) block.calls->unpin(block.address);
  others(0);
}

// Take a spare block that suits `wanted`. `is_pending` says whether a wait would bring one.
bool reuse(Block& wanted, bool& is_pending) {
  Lock lock(pool->mutex);
  // A step's joined outputs, which have no queue, are few and change their size with the batch.
  auto last = pool->spare.upper_bound(wanted.queue < 0 ? 4 * wanted.size : wanted.size + wanted.size / 2);
  for (auto each = pool->spare.lower_bound(wanted.size); each != last; ++each) {
    const Block& block = each->second;
    if (block.calls != wanted.calls) continue;
    bool is_in_line = block.queue > 0 && block.queue == wanted.queue && block.device == wanted.device;
    if (block.freed <= pool->waited_for || is_in_line) {  // rule 1
      wanted.address = block.address, wanted.size = block.size;
      pool->spare.erase(each);
      return true;
    }
    is_pending = true;
  }
  return false;
}

bool deny(int64_t size, int64_t allowed, bool is_unpinnable) {
  state.needed = state.held + state.elsewhere + size, state.allowed = allowed;
  state.unpinnable = is_unpinnable;
  return false;
}

bool pin(Block& block) {
  if (!block.calls->pin(&block.address, block.size, kPortableAndMapped)) return true;
  block.calls->clear_error();  // or PyTorch's next call would report it
  return false;
}

// Find memory for `block`: a spare one, one that a wait frees, or a new one.
bool find(Block& block) {
  if (state.held + state.elsewhere + block.size > state.limit) return deny(block.size, state.limit, false);
  bool is_pending = false;
  if (reuse(block, is_pending)) return true;
  int64_t most = budget(block.size), room = most - state.elsewhere - block.size;
  if (is_pending && (pool->unwaited >= state.batch || state.pinned > room)) {
    wait_for_cards();
    if (reuse(block, is_pending)) return true;
  }
  if (state.held > room) return deny(block.size, most, false);
  trim(room);
  state.pinned += block.size;  // beforehand, so that other threads count it
  if (pin(block) || (trim(0), pin(block))) return true;
  state.pinned -= block.size;
  return deny(block.size, state.pinned, true);
}

void give_back(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  {
    Lock lock(pool->mutex);
    if (!pool->lent.erase(block->address)) return;  // it was inherited through a fork
    state.held -= block->size, state.overflowed -= block->size * !block->is_copy;
    state.workspaces -= block->is_workspace;
    block->freed = ++pool->frees, pool->unwaited += block->size;
    pool->spare.emplace(block->size, *block);
  }
  int64_t in_use = state.keep ? std::max({state.keep.load(), state.peak.load(), state.batch.load()}) : state.held.load();
  if (state.pinned > 2 * in_use) trim(in_use + in_use / 2);  // not just enough: each trim waits
}

// Who is asking. Only exported functions have names, but these are always among the callers.

enum class Caller { kUnknown, kTensor, kConvolution, kCublas };

Caller caller_at(void* address) {
  Dl_info found;
  if (!dladdr(address, &found) || !found.dli_sname) return Caller::kUnknown;
  auto has = [&](const char* word) { return strstr(found.dli_sname, word); };
  if (has("CUDABlas")) return Caller::kCublas;
  if (has("empty") || has("resize") || has("Storage") || has("storage")) return Caller::kTensor;
  return has("convolution") ? Caller::kConvolution : Caller::kUnknown;
}

Caller nearest_caller() {
  thread_local std::map<void*, Caller> known;  // dladdr takes a millisecond in a large library
  void* frames[24];
  for (int i = 0, count = backtrace(frames, 24); i < count; ++i) {
    auto [entry, is_new] = known.try_emplace(frames[i]);
    if (is_new) entry->second = caller_at(frames[i]);
    if (entry->second != Caller::kUnknown) return entry->second;
  }
  return Caller::kUnknown;
}

// Allocating.

// Put host memory into `empty`, which names the device. Return false if there is none to be had.
bool lend(const Hook& hook, DataPtr& empty, size_t size, bool is_workspace) {
  if (size > kAny / 4 || is_capturing(hook.calls, empty.device_index)) return false;
  auto block = std::make_unique<Block>(Block{nullptr, int64_t((size + kPage - 1) / kPage * kPage), hook.calls, empty.device_index});
  block->queue = queue, block->is_copy = queue, block->is_workspace = is_workspace;
  int64_t pinned = state.pinned;
  bool is_found = find(*block);
  if (!is_found || state.pinned != pinned) others(0);
  if (!is_found) return false;
  Lock lock(pool->mutex);
  raise_to(state.peak, state.held += block->size);
  raise_to(state.overflowed_peak, state.overflowed += block->size * !block->is_copy);
  state.workspaces += is_workspace;
  pool->lent[empty.data = block->address] = block.get();
  // The context is not the address, so `raw_allocate`, which would free it wrongly, rejects it.
  empty.context = {block.release(), give_back};
  return true;
}

DataPtr allocate(void* allocator, size_t size) {
  char* table = *static_cast<char**>(allocator) - kPrefix * sizeof(void*);
  const Hook& hook = *reinterpret_cast<Hook*>(table - offsetof(Hook, table));
  if (allowance == kHostOnly && size) {
    DataPtr found = hook.on_card(allocator, 0);
    if (!lend(hook, found, size, false)) throw std::runtime_error("oomguard: the host is full");
    return found;
  }
  try {
    return hook.on_card(allocator, size);
  } catch (const std::exception& error) {
    bool may_spill = state.is_on && size <= uint64_t(allowance);
    if (!may_spill || !strstr(typeid(error).name(), "OutOfMemoryError")) throw;
    DataPtr found = hook.on_card(allocator, 0);
    Caller caller = found.device_type == kCuda ? nearest_caller() : Caller::kTensor;
    // Given the error, PyTorch picks one of cuDNN's leaner engines. It would remember this one.
    if (caller == Caller::kConvolution && int64_t(size) > state.lean) throw;
    if (!lend(hook, found, size, caller == Caller::kCublas)) {
      ++state.denials;
      throw;
    }
    if (allowance != kAny) allowance -= size;
    state.spilled += size, ++state.spills;
    return found;
  }
}

// Attaching.

bool has_known_order(void** slots) {
  Dl_info next;
  return dladdr(slots[kAllocateSlot + 1], &next) && next.dli_sname && !strcmp(next.dli_sname, kNextMethod);
}

// Have the CPU's allocator fill in a DataPtr, with room to spare, and see that the fields are ours.
bool has_known_fields(void* allocator) {
  void** slots = *static_cast<void***>(allocator);
  alignas(DataPtr) unsigned char bytes[8 * sizeof(DataPtr)];
  memset(bytes, 0x55, sizeof bytes);
  auto* found = new (bytes) DataPtr(reinterpret_cast<Allocate>(slots[kAllocateSlot])(allocator, 1));
  Dl_info deleter;
  bool is_known = found->data && found->data == found->context.get() && found->device_type == 0 &&
                  found->device_index == -1 && bytes[sizeof(DataPtr)] == 0x55 &&
                  dladdr(reinterpret_cast<void*>(found->context.get_deleter()), &deleter);
  if (is_known) found->~DataPtr();
  return is_known;
}

void start_afresh() {  // in a forked child, which cannot use CUDA's memory, and may not free it
  pool = new Pool;
  state.is_on = state.pinned = state.held = state.overflowed = state.workspaces = 0;
}

}  // namespace fallback

using namespace fallback;

extern "C" {

State* oomguard_state(size_t size) { return size == sizeof state ? &state : nullptr; }

// Give `allocator` a copy of its virtual table in which `allocate` is ours. Return 0 and leave it
// alone if it, or the CPU's default allocator, is not laid out as expected. `calls` must stay.
int oomguard_attach(void* allocator, void* cpu_allocator, const Calls* calls) {
  void**& slots = *static_cast<void***>(allocator);
  if (slots[kAllocateSlot] == reinterpret_cast<void*>(allocate)) return 1;
  if (!has_known_order(slots) || !has_known_order(*static_cast<void***>(cpu_allocator))) return 0;
  if (!has_known_fields(cpu_allocator)) return 0;
  auto hook = std::make_unique<Hook>(Hook{calls, reinterpret_cast<Allocate>(slots[kAllocateSlot]), {}});
  int length = 0;  // the table ends no later than the first entry that points into no library
  for (Dl_info where; dladdr(slots[length], &where);) {
    if (++length == int(std::size(hook->table)) - kPrefix) return 0;
  }
  std::copy(slots - kPrefix, slots + length, hook->table);
  hook->table[kPrefix + kAllocateSlot] = reinterpret_cast<void*>(allocate);
  [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, start_afresh);
  __atomic_store_n(&slots, hook.release()->table + kPrefix, __ATOMIC_RELEASE);
  return 1;
}

// Add a term to a gauge of the host's free memory. With no `path`, forget all gauges.
void oomguard_gauge(int gauge, const char* path, const char* key, int64_t sign) {
  Lock lock(pool->mutex);
  path ? gauges[gauge].push_back({path, key, sign}) : gauges.clear();
}

// Set the bytes that this thread may yet spill, and the queue of its copies. Return the former's old value.
int64_t oomguard_allow(int64_t bytes, int64_t for_queue) {
  queue = for_queue;
  return std::swap(allowance, bytes), bytes;
}

int oomguard_holds(const void* address) {
  Lock lock(pool->mutex);
  return pool->lent.count(address);
}

// Say that the block at `address` is used outside the queue that it was taken for.
void oomguard_share(const void* address) {
  Lock lock(pool->mutex);
  if (auto found = pool->lent.find(address); found != pool->lent.end()) found->second->queue = 0;
}

int64_t oomguard_others(int64_t more) { return others(more); }

void oomguard_trim(int64_t most) { trim(most); }

// Keep nothing for later steps. Its argument lets it serve as a weak reference's callback.
void oomguard_release(void*) {
  state.keep = 0, state.peak = state.held.load();
  trim(0);
}

}  // extern "C"
