// A tokenizer that puts each question to Python as JSON. api/python/shardwright/_text.py answers.
#pragma once

#include <functional>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/open_model.hpp>
#include <shardwright/registry.hpp>
#include <shardwright/tokenizer.hpp>
#include <utility>

namespace shardwright {

class AskingTokenizer final : public Tokenizer {
 public:
  using Ask = std::function<std::string(const std::string& request)>;

  explicit AskingTokenizer(Ask ask) : ask_(std::move(ask)) {}

  /// Unless a plugin has brought another.
  static void add_to(Registry& registry, Ask ask) {
    if (registry.names<Tokenizer>().empty()) registry.add<AskingTokenizer>(default_extension, std::move(ask));
  }

  std::vector<std::int64_t> encode(const Files& files, const std::string& text) const override {
    return answer(files, {{"encode", text}}).as_ints();
  }

  std::vector<std::string> decode(const Files& files,
                                  const std::vector<std::vector<std::int64_t>>& sequences) const override {
    return answer(files, {{"decode", sequences}}).as_texts();
  }

 private:
  Data answer(const Files& files, Data request) const {
    request.set("files", Data::Table(files.begin(), files.end()));
    const Data reply = parse_json(ask_(request.json()), "the tokenizer's answer");
    if (!reply.has("error")) return reply.at("answer");
    throw Error(reply.text("error"), {.cause = reply.text("cause"), .works = reply.text("works")});
  }

  Ask ask_;
};

}  // namespace shardwright
