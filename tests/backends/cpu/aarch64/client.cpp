// Takes the place of the kernels in the native module, and has server.cpp run each operation.
// HAL_KERNEL_SERVER is the shell command that starts the server.
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <mutex>
#include <sstream>
#include <string>

#include "wire.h"

namespace hal {
namespace {

struct Sender {
  std::string message;
  std::vector<Region> regions;

  template <class T>
  void value(const T& from) {
    message.append(reinterpret_cast<const char*>(&from), sizeof(T));
  }

  template <class T>
  void list(const std::vector<T>& from) {
    value(from.size());
    message.append(reinterpret_cast<const char*>(from.data()), from.size() * sizeof(T));
  }

  // Tensors that overlap, such as packed keys and values, share a region.
  void buffer(const void* pointer, i64 bytes, bool written) {
    if (!pointer) return;
    Region added{std::uintptr_t(pointer), std::uintptr_t(pointer) + bytes, written};
    for (auto other = regions.begin(); other != regions.end();) {
      if (other->end <= added.begin || added.end <= other->begin) {
        ++other;
        continue;
      }
      added = {std::min(added.begin, other->begin), std::max(added.end, other->end), added.written || other->written};
      other = regions.erase(other);
    }
    regions.push_back(added);
  }
};

// A server that dies costs one call, and the next starts another.
class Server {
 public:
  std::string call(Request& request) {
    Sender body, head;
    request.pass_over(body), head.list(body.regions);
    const std::lock_guard lock(mutex);
    if (owner != getpid()) start();
    try {
      send_all(socket, head.message.data(), head.message.size());
      for (const Region& region : body.regions) send_all(socket, (char*)region.begin, region.end - region.begin);
      send_all(socket, body.message.data(), body.message.size());
      std::size_t length;
      receive_all(socket, &length, sizeof length);
      std::string answer(length, ' ');
      receive_all(socket, answer.data(), length);
      for (const Region& region : body.regions) {
        if (region.written) receive_all(socket, (char*)region.begin, region.end - region.begin);
      }
      return answer;
    } catch (const Hangup&) {
      int status = 0;
      close(socket), waitpid(process, &status, 0), owner = 0;
      const char* cause = WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it exited";
      throw std::runtime_error(std::string("The kernels' server died: ") + cause);
    }
  }

 private:
  std::mutex mutex;
  pid_t owner = 0, process = 0;
  int socket = -1;

  void start() {
    int ends[2];
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions), posix_spawn_file_actions_adddup2(&actions, ends[1], 0);
    const char* command[] = {"sh", "-c", "ulimit -c 0; eval exec \"$HAL_KERNEL_SERVER\"", nullptr};
    posix_spawnp(&process, command[0], &actions, nullptr, const_cast<char**>(command), environ);
    posix_spawn_file_actions_destroy(&actions), close(ends[1]);
    socket = ends[0], owner = getpid();
  }
} server;

// A set's stand-ins have its index. Their schedules go unused, since the server makes its own.
constexpr int kMostIsas = 8;
Isa isas[kMostIsas];
Attention kernels[kMostIsas];

template <int... index>
void fill_isas(std::integer_sequence<int, index...>) {
  ((kernels[index].panel_queries = 64), ...);
  ((isas[index].attention = [](const Cache&, Format) -> const Attention* { return &kernels[index]; }), ...);
}

void send_call(Request& request, const Call& call) {
  request.batch = call.batch;
  // Its reference to its batch, which the server does not read, keeps a `Call` from being assigned.
  new (&request.call) Call(call);
  server.call(request);
}

void send_rows(Request&& request, const Cache& cache, const std::vector<i64>& slots, Format dtype, Rows key,
               Rows value) {
  request.call.cache = cache, request.call.dtype = dtype, request.slots = slots;
  request.key = key, request.value = value;
  server.call(request);
}

}  // namespace

std::vector<const Isa*> supported_isas(std::string_view) {
  static const std::vector<const Isa*> found = [] {
    fill_isas(std::make_integer_sequence<int, kMostIsas>());
    Request request{Operation::isas};
    std::istringstream names(server.call(request));
    std::vector<const Isa*> named;
    for (std::string name; names >> name; named.push_back(&isas[named.size()])) {
      isas[named.size()].name = strdup(name.c_str());
    }
    return named;
  }();
  return found;
}

void attend(const Attention& kernel, const Call& call, const Schedule& schedule) {
  Request request{Operation::attend, int(&kernel - kernels), schedule.threads};
  send_call(request, call);
}

void add_scores(const Attention& kernel, const Call& call, const Scores& scores, int threads) {
  Request request{Operation::scores, int(&kernel - kernels), threads};
  request.scores = scores;
  send_call(request, call);
}

void select_keys(const Attention& kernel, const Call& call, const float* weights, std::int32_t* out, int threads) {
  Request request{Operation::select, int(&kernel - kernels), threads};
  request.weights = weights, request.selected = out;
  send_call(request, call);
}

void write_rows(const Isa& isa, const Cache& cache, const std::vector<i64>& slots, Format dtype, Rows key, Rows value,
                int threads) {
  send_rows({Operation::write, int(&isa - isas), threads}, cache, slots, dtype, key, value);
}

void read_rows(const Isa& isa, const Cache& cache, const std::vector<i64>& slots, Rows key, Rows value, int threads) {
  const Format dtype = cache.is_verbatim() ? cache.key.format : Format::float32;
  send_rows({Operation::read, int(&isa - isas), threads}, cache, slots, dtype, key, value);
}

}  // namespace hal
