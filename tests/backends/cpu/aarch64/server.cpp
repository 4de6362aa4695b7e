// Runs the operations that client.cpp sends to its standard input, until that closes. It is built for aarch64.
#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <string>

#include "rotation.h"
#include "wire.h"

namespace hal {
namespace {

constexpr int kSocket = 0;

// A region's bytes, with one end against memory that faults. Writing to it faults too, unless it is a result.
struct Copy {
  static constexpr std::size_t kGuard = 1 << 20;
  Region region;
  std::size_t bytes = region.end - region.begin, pages = round_up(bytes, getpagesize());
  char *mapped, *data;

  Copy(Region region, bool guard_start) : region(region) {
    mapped = static_cast<char*>(mmap(nullptr, pages + 2 * kGuard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (mapped == MAP_FAILED || mprotect(mapped + kGuard, pages, PROT_READ | PROT_WRITE)) throw std::bad_alloc();
    data = mapped + kGuard + (guard_start ? 0 : pages - bytes);
    receive_all(kSocket, data, bytes);
    if (!region.written) mprotect(mapped + kGuard, pages, PROT_READ);
  }
  Copy(const Copy&) = delete;
  ~Copy() { munmap(mapped, pages + 2 * kGuard); }
};

struct Receiver {
  std::deque<Copy> copies;

  explicit Receiver(bool guard_start) {
    std::vector<Region> regions;
    list(regions);
    for (const Region& region : regions) copies.emplace_back(region, guard_start);
  }

  template <class T>
  void value(T& into) {
    receive_all(kSocket, &into, sizeof(T));
  }

  template <class T>
  void list(std::vector<T>& into) {
    std::size_t count;
    value(count), into.resize(count);
    receive_all(kSocket, into.data(), count * sizeof(T));
  }

  template <class T>
  void buffer(T*& pointer, i64 bytes, bool) {
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    if (!address) return;
    const Copy& copy = *std::find_if(copies.begin(), copies.end(), [&](const Copy& each) {
      return each.region.begin <= address && address + bytes <= each.region.end;
    });
    pointer = reinterpret_cast<T*>(copy.data + (address - copy.region.begin));
  }
};

// Returns what it has to say beside the results.
std::string run(Request& request) {
  const std::vector<const Isa*> isas = supported_isas();
  std::string names;
  if (request.operation == Operation::isas) {
    for (const Isa* isa : isas) names += isa->name, names += ' ';
    return names;
  }
  const Isa& isa = *isas.at(request.isa);
  const Call& call = request.call;
  Cache& cache = request.call.cache;
  std::optional<Rotation> key_rotation, value_rotation;
  if (cache.key.rotation) {
    const int leading = cache.has_own_values() ? cache.key.dim : cache.value.dim;
    cache.key.rotation = &key_rotation.emplace(leading, cache.key.dim - leading);
    cache.value.rotation = &value_rotation.emplace(cache.value.dim, 0);
  }
  const int threads = request.threads;
  if (request.operation == Operation::write) {
    write_rows(isa, cache, request.slots, call.dtype, request.key, request.value, threads);
  } else if (request.operation == Operation::read) {
    read_rows(isa, cache, request.slots, request.key, request.value, threads);
  } else if (const Attention& kernel = *isa.attention(cache, call.dtype); request.operation == Operation::select) {
    select_keys(kernel, call, request.weights, request.selected, threads);
  } else if (request.operation == Operation::scores) {
    add_scores(kernel, call, request.scores, threads);
  } else {
    const i64 row_elements = cache.key.dim + cache.value.dim;
    attend(kernel, call, Schedule(call.batch, row_elements, threads, kernel, call.indices_by_head));
  }
  return {};
}

}  // namespace
}  // namespace hal

int main() try {
  using namespace hal;
  // Most overruns are past the end.
  for (int count = 1;; ++count) {
    Receiver wire(count % 5 == 0);
    Request request{};
    request.pass_over(wire);
    const std::string answer = run(request);
    const std::size_t length = answer.size();
    send_all(kSocket, &length, sizeof length), send_all(kSocket, answer.data(), length);
    for (const Copy& copy : wire.copies) {
      if (copy.region.written) send_all(kSocket, copy.data, copy.bytes);
    }
  }
} catch (const hal::Hangup&) {
  return 0;
}
