// Timings that need the inside of the library. Prints seconds: the median of several rounds.
//   spmd forward MODEL TOKENS TP THREADS   one forward pass with the weights in memory, then its bare sgemm calls
//   spmd decode MODEL TOKENS [FIRST]       one decoded token, from FIRST on, on one thread, then its bare sgemv calls
//   spmd rules                             one uncached inference for each op and mesh
#include <cblas.h>
#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "job/samples.hpp"
#include "job/weights.hpp"

namespace {
using namespace shardwright;

constexpr int rounds = 5;

/// Each task's median, taking turns, after one round to warm up.
std::vector<double> medians(const std::vector<std::function<void()>>& tasks) {
  std::vector<std::vector<double>> seconds(tasks.size());
  for (int round = 0; round <= rounds; ++round) {
    for (std::size_t t = 0; t < tasks.size(); ++t) {
      const auto start = std::chrono::steady_clock::now();
      tasks[t]();
      if (round > 0)
        seconds[t].push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
  }
  std::vector<double> middles;
  for (auto& all : seconds) {
    std::ranges::sort(all);
    middles.push_back(all[rounds / 2]);
  }
  return middles;
}

/// The program's products with weights, as plain BLAS calls on memory of their own.
class BareProducts {
 public:
  explicit BareProducts(const Program& program) {
    for (const Instruction& instruction : program.instructions) {
      if (instruction.name != "matmul") continue;
      const Shape& weight = program.values[instruction.inputs[1]].shape;
      const Shape& result = program.values[instruction.outputs[0]].shape;
      products_.push_back({int(count(result) / result.back()), int(result.back()), int(count(weight) / result.back()),
                           instruction.attributes.flag("trans_y"), memory_.take(4 * count(weight))});
      std::fill_n(floats(products_.back().weight), count(weight), 0.01F);
    }
    std::fill_n(floats(in_), scratch_floats, 0.5F);
  }

  void run(int threads) {
    openblas_set_num_threads(threads);
    for (const auto& [m, n, k, transposed, weight] : products_) {
      if (m == 1) {
        cblas_sgemv(CblasRowMajor, transposed ? CblasNoTrans : CblasTrans, transposed ? n : k, transposed ? k : n, 1,
                    floats(weight), transposed ? k : n, floats(in_), 1, 0, floats(out_), 1);
      } else {
        cblas_sgemm(CblasRowMajor, CblasNoTrans, transposed ? CblasTrans : CblasNoTrans, m, n, k, 1, floats(in_), k,
                    floats(weight), transposed ? k : n, 0, floats(out_), n);
      }
    }
    openblas_set_num_threads(1);
  }

 private:
  struct Product {
    int m, n, k;
    bool transposed;
    Block weight;
  };
  static constexpr std::int64_t scratch_floats = 1 << 24;
  static float* floats(const Block& block) { return reinterpret_cast<float*>(block.get()); }

  Memory memory_;
  std::vector<Product> products_;
  Block in_ = memory_.take(4 * scratch_floats);
  Block out_ = memory_.take(4 * scratch_floats);
};

void time_model(const Host& host, const std::string& model, std::int64_t tokens, std::int64_t tp, int threads,
                bool decodes, std::int64_t first = 0) {
  Job job;
  job.set({{"model", model}, {"mesh", {{"tp", tp}}}});
  const Data settings = job.settings();
  const Callbacks silent;
  Work work(threads, silent);
  ProcessGroup processes;
  Originals originals;
  Account account;
  const Context context{host.registry(), settings, work, processes, originals, account};
  const Input input(context, "model");
  const Model tree = input.model();
  const Plan cut = input.plan(tree);
  Weights weights(input, cut, work);
  ThreadPool pool(threads);
  Memory memory;
  Cluster cluster(cut.mesh, processes, pool, memory);
  Executor executor(cluster, host.registry(), *tree.root, weights.reader(), true);
  const TraceOptions options{.inputs = sample_shapes(tree, {}, 1, decodes ? 1 : tokens),
                             .capacity = decodes ? first + tokens : 0};
  const Program program = trace(host.registry(), tree, cut, options);
  const Inputs inputs = random_inputs(tree, options.inputs);
  BareProducts bare(program);

  const std::int64_t passes = decodes ? tokens : 1;
  const auto ours = [&] {
    for (std::int64_t position = 0; position < passes; ++position) {
      // Decoding needs the logits in one place. A forward pass leaves them on the ranks.
      if (decodes) {
        executor.run(program, inputs, first + position);
      } else {
        executor.start(program, inputs);
        executor.advance();
      }
    }
  };
  const auto theirs = [&] {
    for (std::int64_t pass = 0; pass < passes; ++pass) bare.run(threads);
  };
  const bool is_alone = std::getenv("WITHOUT_BARE") != nullptr;
  for (const double seconds : is_alone ? medians({ours}) : medians({ours, theirs}))
    fmt::print("{} ", seconds / static_cast<double>(passes));
  fmt::print("{}\n", openblas_get_corename());
}

/// The last mesh axis cuts the weight's columns, the table's rows or the heads; the others cut the batch.
void time_rules(const Host& host) {
  for (const Shape& sizes : {Shape{4}, Shape{2, 4}, Shape{2, 2, 2}}) {
    std::vector<Axis> axes;
    std::vector<Cut> batch;
    for (const std::int64_t size : sizes) {
      axes.push_back({std::to_string(axes.size()), size});
      batch.push_back({{axes.back().name}});
    }
    const std::vector<Cut> last{batch.back()};
    batch.pop_back();
    const Mesh mesh(axes);
    const Operand heads{{8, 512, 16, 64}, {{batch, {}, last, {}}}};
    const std::vector<std::pair<std::string, std::vector<Operand>>> cases{
        {"matmul", {{{512, 1024}, {{batch, {}}}}, {{1024, 4096}, {{{}, last}}}}},
        {"embedding", {{{8, 512}, {{batch, {}}}}, {{32000, 1024}, {{last, {}}}}}},
        {"flash_attention", {heads, heads, heads}}};
    for (const auto& one : cases) {
      constexpr int calls = 2000;
      const Data attributes;
      const auto infer = [&] {
        for (int call = 0; call < calls; ++call)
          host.registry().get<Op>(one.first).infer({Direction::forward, mesh, attributes, one.second});
      };
      fmt::print("{}\n", medians({infer})[0] / calls);
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  const Host host({.shipped = BUILD_FOLDER "/plugins"});
  if (words.at(1) == "rules") time_rules(host);
  if (words.at(1) == "decode")
    time_model(host, words.at(2), std::stoi(words.at(3)), 1, 1, true, argc > 4 ? std::stoi(words[4]) : 0);
  if (words.at(1) == "forward")
    time_model(host, words.at(2), std::stoi(words.at(3)), std::stoi(words.at(4)), std::stoi(words.at(5)), false);
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 2;
}
