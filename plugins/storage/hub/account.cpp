#include "account.hpp"

#include <algorithm>
#include <array>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

#include "../../huggingface/folders/hub_home.hpp"
#include "../http/environment.hpp"

namespace shardwright::hub {
namespace {

using http::environment;

bool is_on(const char* variable) {
  return contains(std::array{"1", "on", "yes", "true"}, lower(environment(variable)));
}

http::Url chosen_endpoint() {
  const std::string text = environment("HF_ENDPOINT");
  std::optional<http::Url> url = http::parse_url(text.empty() ? "https://huggingface.co" : text);
  if (!url || !url->query.empty()) {
    throw Error("cannot use HF_ENDPOINT", {.cause = "it is not an http or https address without a query",
                                           .works = "an address such as https://huggingface.co"});
  }
  url->path.erase(url->path.find_last_not_of('/') + 1);
  return *url;
}

std::string cleaned(std::string token) {
  std::erase_if(token, [](char c) { return c == '\r' || c == '\n'; });
  token.erase(token.find_last_not_of(" \t") + 1);
  return token.erase(0, token.find_first_not_of(" \t"));
}

/// The token, and its source.
std::pair<std::string, std::string> find_token() {
  if (is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
    return {"", "no token was sent, since HF_HUB_DISABLE_IMPLICIT_TOKEN is set"};
  for (const char* variable : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (std::string token = cleaned(environment(variable)); !token.empty()) return {token, variable};
  }
  const std::filesystem::path file = huggingface::place_in_home({"HF_TOKEN_PATH"}, "token");
  std::error_code absent;
  const std::string token = std::filesystem::exists(file, absent) ? cleaned(read_text_file(file, 64 << 10)) : "";
  return {token, token.empty() ? "no token was found in HF_TOKEN or " + file.string() : file.string()};
}

}  // namespace

Account Account::from_environment() {
  Account account{.endpoint = chosen_endpoint()};
  std::tie(account.token, account.token_source) = find_token();
  const char* offline = environment("HF_HUB_OFFLINE").empty() ? "TRANSFORMERS_OFFLINE" : "HF_HUB_OFFLINE";
  if (is_on(offline)) account.offline_variable = offline;
  return account;
}

}  // namespace shardwright::hub
