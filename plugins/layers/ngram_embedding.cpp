// An embedding of the n-grams that end at each token. Each head hashes them into its own stretch of one large table,
// and the heads' rows are joined. The table may be stored in `parts`, each of which is cut by rows.
#include <shardwright/checked.hpp>
#include <shardwright/plugin.hpp>

namespace {
using namespace shardwright;

/// Keep the search for primes short.
constexpr std::int64_t most_heads = 4096;
constexpr std::int64_t most_rows = std::int64_t{1} << 32;

bool is_prime(std::int64_t number) {
  for (std::int64_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) return false;
  }
  return number > 1;
}

std::int64_t divided_up(std::int64_t size, std::int64_t by) { return (size - 1) / by + 1; }

/// The heads' stretches are as long as the primes from `vocab` on, but for those that `earlier` such layers have taken.
std::int64_t rows_of_table(const Data& attributes, std::int64_t heads) {
  const std::int64_t skipped =
      checked_multiply(heads, attributes.has("earlier") ? attributes["earlier"].as_count(0) : 0);
  std::int64_t size = attributes.at("vocab").as_count();
  if (heads > most_heads || skipped > most_heads || size > most_rows)
    throw Error("the table has too many heads or rows", {.where = attributes["vocab"].origin()});
  std::int64_t rows = 0;
  for (std::int64_t head = -skipped; head < heads; ++head, ++size) {
    while (!is_prime(size)) ++size;
    if (head >= 0) rows += size;
  }
  const std::int64_t multiple = attributes.has("multiple") ? attributes["multiple"].as_count() : 1;
  return checked_multiply(divided_up(rows, multiple), multiple);
}

std::string role_of_part(std::int64_t number) { return "part#" + std::to_string(number); }

/// The rows from `first` on of a table of `total`. Other ids yield zeros.
class TablePart final : public Layer {
 public:
  std::vector<std::string> attributes() const override { return {"vocab", "hidden", "first", "total"}; }

  void declare(const Data& /*attributes*/, Declaration& holds) const override {
    holds.parameter("weight", {"vocab", "hidden"});
  }

  Value forward(Graph& g, Value ids) const override {
    return g.op("embedding", {ids, g.parameter("weight")},
                {{"first", g.attributes()["first"]}, {"total", g.attributes()["total"]}});
  }

  Example example(const Pick& pick) const override {
    return {{{pick(1, 3), pick(1, 4)}},
            {{"vocab", pick(4, 9)}, {"hidden", pick(1, 9)}, {"first", pick(0, 3)}, {"total", 12}},
            {{0, 12}}};
  }
};

class NgramEmbedding final : public Layer {
 public:
  std::vector<std::string> attributes() const override {
    return {"length", "heads", "hidden", "vocab", "earlier", "multiple", "parts", "boundary"};
  }

  void declare(const Data& attributes, Declaration& holds) const override {
    const std::int64_t past = attributes.at("length").as_count(2) - 1;
    const std::int64_t heads = checked_multiply(past, attributes.at("heads").as_count());
    const std::int64_t hidden = attributes.at("hidden").as_count();
    if (hidden % heads != 0) {
      throw Error(std::to_string(hidden) + " features cannot be shared equally among " + std::to_string(heads) +
                      " heads of n-grams",
                  {.where = attributes["hidden"].origin()});
    }
    holds.dim("past", {past});
    holds.dim("all_heads", {heads});
    holds.parameter("multipliers", {"length"});
    holds.parameter("sizes", {"all_heads"});
    holds.parameter("offsets", {"all_heads"});
    holds.state("history", {"past"});

    const std::int64_t rows = rows_of_table(attributes, heads);
    const auto table = [&](const std::string& role, std::int64_t first, std::int64_t size) {
      holds.child(role, "table_part", {{"vocab", size}, {"hidden", hidden / heads}, {"first", first}, {"total", rows}},
                  {});
    };
    if (!attributes.has("parts")) return table("table", 0, rows);
    const std::int64_t each = divided_up(rows, attributes["parts"].as_count());
    for (std::int64_t first = 0; first < rows; first += each)
      table(role_of_part(first / each), first, std::min(each, rows - first));
  }

  Value forward(Graph& g, Value ids) const override {
    const std::vector<Value> hashed =
        g.ops("hash_ngrams",
              {ids, g.state("history"), g.parameter("multipliers"), g.parameter("sizes"), g.parameter("offsets")},
              {{"boundary", g.attributes().at("boundary")}});
    g.update("history", hashed[1]);
    Value rows = g.call(g.has("table") ? "table" : role_of_part(0), {hashed[0]});
    for (std::int64_t i = 1; g.has(role_of_part(i)); ++i)
      rows = g.op("add_partial", {rows, g.call(role_of_part(i), {hashed[0]})});
    return g.op("reshape", {rows}, {{"shape", Shape{0, 0, -1}}});
  }

  Example example(const Pick& pick) const override {
    const std::int64_t length = pick(2, 3);
    Example example{
        {{pick(1, 3), pick(1, 5)}},
        {{"length", length}, {"heads", 2}, {"hidden", 4 * pick(1, 2)}, {"vocab", pick(5, 9)}, {"boundary", 2}},
        {{0, 6}}};
    if (pick(0, 1) == 1) example.attributes.set("parts", pick(1, 3));
    return example;
  }
};

}  // namespace

SHARDWRIGHT_PLUGIN("ngram_embedding", registry) {
  registry.add_layer<TablePart>("table_part", {"weight"})
      .pattern("tp1d", "row", {{"weight", cut("vocab")}})
      .pattern("tp1d", "col", {{"weight", cut("hidden")}});
  Patterns& table = registry.add_layer<NgramEmbedding>("ngram_embedding", {"table", "part"});
  for (const char* mode : {"row", "col"})
    table.pattern("tp1d", mode, {{"table", in_mode(mode)}, {"part", in_mode(mode)}});
}
