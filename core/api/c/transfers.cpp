// Transfers and their sides, which cross the C API as JSON.
#include <shardwright/expression.hpp>
#include <shardwright/transfer.hpp>

#include "api/c/binding.hpp"
#include "api/c/guard.hpp"
#include "api/c/handles.hpp"
#include "base/parse.hpp"

using namespace shardwright;
using namespace shardwright::capi;

namespace {

TransferSide given_side(const char* json, const char* name) {
  return side_from(parse_json(given(json, name), std::string("`") + name + "`"));
}

TransferOptions transfer_options(const Data& data) {
  data.allow_only({"colocated", "drop", "keep", "source_rank", "target_rank"});
  const auto rank = [&](const char* key) { return data.has(key) ? std::optional(data[key].as_int()) : std::nullopt; };
  return {data["colocated"].as_ints(), data["drop"].as_texts(), data["keep"].as_texts(), rank("source_rank"),
          rank("target_rank")};
}

}  // namespace

sw_error* sw_side_of_job(const sw_host* host, const sw_job* job, const char* model, char** side) {
  return guarded([&] {
    char*& made = result(side, "side");
    const Host& own = *given(host, "host")->host;
    const Job& asked = given(job, "job")->job;
    made = text_of(to_data(model == nullptr ? side_of(own, asked) : side_of(own, asked, given_side(model, "model"))));
  });
}

sw_error* sw_side_arranged(const sw_host* host, const char* held, char** side) {
  return guarded([&] {
    char*& made = result(side, "side");
    made = text_of(to_data(arranged(*given(host, "host")->host, given_side(held, "held"))));
  });
}

sw_error* sw_transfer_plan(const char* source, const char* target, const char* options, char** json) {
  return guarded([&] {
    char*& made = result(json, "json");
    made = text_of(
        to_table(plan_transfer(given_side(source, "source"), given_side(target, "target"),
                               transfer_options(options != nullptr ? parse_json(options, "`options`") : Data()))));
  });
}

sw_error* sw_transfer_values(const char* values, double* numbers, size_t count) {
  return guarded([&] {
    const Data function = given(values, "values");
    for (double& x : std::span(count == 0 ? numbers : given(numbers, "numbers"), count)) {
      const auto lookup = [&](const std::string& name, bool /*optional*/) { return name == "x" ? Data(x) : Data(); };
      x = evaluate_text(function, lookup).as_real();
    }
  });
}
