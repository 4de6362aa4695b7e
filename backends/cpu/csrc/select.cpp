// Chooses each token's best keys. The kernels rank a few tokens' keys at a time, and a radix search finds the best.
#include <mutex>

#include "operations.h"
#include "threads.h"

namespace hal {
namespace {

// Tokens are ranked together only while they have no more ranks than this, which bounds each thread's memory.
constexpr i64 kMostRanks = 1 << 19;
// In multiply-adds: below this, waking a thread costs more than it saves.
constexpr double kSmallestPiece = 1 << 22;
// Reading a key and staging it take about as long as multiplying it by this many queries.
constexpr i64 kQueriesPerRead = 12;

// The keys that a token must rank: none, if it gets all that it sees.
Span contested(const Batch& batch, i64 seq, i64 token) {
  const Span keys = batch.visible(seq, 0, token);
  return batch.options.mask || keys.size() > batch.options.top_k ? keys : Span{};
}

// The leading tokens that see nearly the same keys, and so can share their reads.
Ranks leading_run(const Batch& batch, i64 seq, Span tokens) {
  Ranks run{seq, {tokens.begin, tokens.begin + 1}, contested(batch, seq, tokens.begin)};
  for (i64 fewest = run.keys.size(); run.tokens.end < tokens.end; ++run.tokens.end) {
    const Span keys = contested(batch, seq, run.tokens.end), both = run.keys.joined(keys);
    fewest = std::min(fewest, keys.size());
    if (both.size() > fewest + fewest / 8 + kSplitAlign || both.size() * (run.tokens.size() + 1) > kMostRanks) break;
    run.keys = both;
  }
  return run;
}

// Writes the positions of the best `wanted` of `keys` in rising order, and returns their end. It overwrites `ranks`.
// `positions` is as long, and is working memory.
std::int32_t* write_best(std::uint32_t* ranks, Span keys, i64 wanted, std::int32_t* positions, std::int32_t* out) {
  constexpr std::uint32_t kBins = 1 << 11;
  i64 count = keys.size(), ties = 0;
  std::iota(positions, positions + count, std::int32_t(keys.begin));
  // Each round finds more bits of the last rank that is chosen, and drops the keys below it.
  std::uint32_t last = kHiddenRank;
  for (const int shift : {21, 10, 0}) {
    if (keys.size() <= wanted) break;
    std::int32_t counts[kBins + 1] = {};
    for (i64 i = 0; i < count; ++i) ++counts[std::min((ranks[i] - last) >> shift, kBins)];
    std::uint32_t bin = kBins;
    for (ties = wanted; counts[bin] < ties; --bin) ties -= counts[bin];
    last += bin << shift;
    const i64 before = std::exchange(count, 0);
    for (i64 i = 0; i < before; ++i) {
      const std::uint32_t rank = ranks[i];
      ranks[count] = rank, positions[count] = positions[i];
      count += rank >= last;
    }
  }
  if (last == kHiddenRank) ties = 0;
  for (i64 i = 0; i < count; ++i) {
    if (ranks[i] > last || ties-- > 0) *out++ = positions[i];
  }
  return out;
}

void choose(const Batch& batch, const Ranks& ranks, std::int32_t* positions, std::int32_t* out) {
  const i64 top_k = batch.options.top_k;
  for (i64 token = ranks.tokens.begin; token < ranks.tokens.end; ++token) {
    const Span keys = batch.visible(ranks.seq, 0, token);
    std::int32_t *const line = out + token * top_k, *end;
    if (contested(batch, ranks.seq, token).empty()) {
      std::iota(line, end = line + keys.size(), std::int32_t(keys.begin));
    } else {
      end = write_best(ranks.at(token, keys.begin), keys, top_k, positions, line);
    }
    std::fill(end, line + top_k, -1);
  }
}

// Hands out the runs' keys in order, in pieces that shrink as the work runs out. A run holds a buffer from its first
// piece until its keys are chosen. Each run before the current one then has a thread in it, so a buffer for each
// thread is enough.
class Pieces {
 public:
  struct Run {
    Ranks ranks;
    double key_cost;
    i64 handed_out = 0, ranked = 0;  // of its keys
  };

  Pieces(std::vector<Run>& runs, double cost, std::vector<std::uint32_t*> buffers)
      : runs(runs), left(cost), threads(int(buffers.size())), buffers(std::move(buffers)) {}

  // The run is null if none is left.
  std::pair<Run*, Span> take() {
    const std::lock_guard<std::mutex> locked(mutex);
    if (current == runs.size()) return {};
    Run& run = runs[current];
    const Span rest{run.ranks.keys.begin + run.handed_out, run.ranks.keys.end};
    if (!run.handed_out) run.ranks.data = buffers.back(), buffers.pop_back();
    const double grain = threads > 1 ? std::max(left / (2 * threads), kSmallestPiece) : kInf;
    const i64 count = i64(std::min<double>(std::ceil(grain / run.key_cost), rest.size()));
    const Span keys = rest.within({rest.begin, rest.begin + round_up(count, kSplitAlign)});
    run.handed_out += keys.size(), left -= keys.size() * run.key_cost;
    current += keys.end == rest.end;
    return {&run, keys};
  }

  // Returns whether these were the run's last keys to be ranked.
  bool finish(Run& run, Span keys) {
    const std::lock_guard<std::mutex> locked(mutex);
    return (run.ranked += keys.size()) == run.ranks.keys.size();
  }

  void release(const Run& run) {
    const std::lock_guard<std::mutex> locked(mutex);
    buffers.push_back(run.ranks.data);
  }

 private:
  std::mutex mutex;
  std::vector<Run>& runs;
  std::size_t current = 0;
  double left;
  const int threads;
  std::vector<std::uint32_t*> buffers;  // the free ones
};

}  // namespace

void select_keys(const Attention& kernel, const Call& call, const float* weights, std::int32_t* out, int threads) {
  const Batch& batch = call.batch;
  const i64 heads = batch.options.group;
  // One thread chooses for a whole run, so each should have a run of its own if there are tokens enough.
  const i64 most_tokens = std::max<i64>(std::min(kUnitQueries / heads, batch.q_starts.back() / threads), 1);
  std::vector<Pieces::Run> runs;
  i64 most_queries = 0, most_keys = 0, most_ranks = 0;
  double cost = 0;
  for (i64 seq = 0; seq < batch.seqs; ++seq) {
    for (Span rest = batch.tokens(seq); !rest.empty();) {
      const Ranks ranks = leading_run(batch, seq, rest.within({rest.begin, rest.begin + most_tokens}));
      const i64 queries = ranks.tokens.size() * heads;
      runs.push_back({ranks, double(queries + kQueriesPerRead) * call.cache.key.dim});
      cost += runs.back().key_cost * ranks.keys.size() + 16. * ranks.tokens.size() * batch.options.top_k;
      most_queries = std::max(most_queries, queries), most_keys = std::max(most_keys, ranks.stride());
      most_ranks = std::max(most_ranks, ranks.tokens.size() * ranks.stride());
      rest.begin = ranks.tokens.end;
    }
  }

  const int useful = int(std::clamp<double>(cost / kSmallestPiece, 1, threads));
  const i64 thread_floats = most_ranks + most_keys + kernel.rank_floats(call.cache, most_queries);
  float* const memory = workspace(thread_floats * useful);
  std::vector<std::uint32_t*> buffers;
  for (int i = 0; i < useful; ++i) buffers.push_back(reinterpret_cast<std::uint32_t*>(memory + i * thread_floats));
  Pieces pieces(runs, cost, std::move(buffers));
  on_threads(threads, useful, true, [&](int thread, int) {
    float *const positions = memory + thread * thread_floats + most_ranks, *const scratch = positions + most_keys;
    while (true) {
      const auto [run, keys] = pieces.take();
      if (!run) return;
      if (!keys.empty()) kernel.rank(call, weights, run->ranks, keys, scratch);
      if (!pieces.finish(*run, keys)) continue;
      choose(batch, run->ranks, reinterpret_cast<std::int32_t*>(positions), out);
      pieces.release(*run);
    }
  });
}

}  // namespace hal
