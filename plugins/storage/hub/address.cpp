#include "address.hpp"

#include <algorithm>
#include <array>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "../http/url.hpp"

namespace shardwright::hub {
namespace {

bool is_name(const std::string& word) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return !word.empty() && word.front() != '.' && std::ranges::all_of(word, allowed);
}

}  // namespace

Address Address::of(const std::filesystem::path& path) {
  const auto refuse = [&](const std::string& cause) {
    // Some tools take a token there.
    const std::string owner = path.has_relative_path() ? path.relative_path().begin()->string() : "";
    const bool may_hold_token = owner.find_first_of(":@") != std::string::npos;
    throw Error(may_hold_token ? "cannot use the hf:// address" : "cannot use hf:/" + path.string(),
                {.cause = cause,
                 .works = std::string("hf://ORG/NAME, or hf://ORG/NAME@REVISION/FOLDER") +
                          (may_hold_token ? ", with any token in HF_TOKEN" : "")});
  };
  std::vector<std::string> steps = split(path.relative_path().string(), '/');
  std::erase(steps, "");
  Address address;
  std::size_t next = 0;
  const auto step = [&](std::size_t ahead) { return next + ahead < steps.size() ? steps[next + ahead] : ""; };
  if (step(0) == "buckets") refuse("the Hub's buckets have no commits to pin, and are not read");
  if (contains(std::array{"models", "datasets", "spaces", "kernels"}, step(0))) address.kind = steps[next++];

  const std::string last = step(1);
  const std::size_t at = last.find('@');
  if (!is_name(step(0)) || !is_name(last.substr(0, at)))
    refuse("a repository has an owner and a name, of letters, digits, `-`, `_` and `.`");
  address.id = step(0) + "/" + last.substr(0, at);
  next += 2;
  if (at != std::string::npos) {
    address.revision = http::unescape(last.substr(at + 1));
    if (address.revision.find_first_not_of('.') == std::string::npos) refuse("no revision follows the `@`");
    // Any other slash in a revision is typed as %2F.
    if (address.revision == "refs" &&
        ((step(0) == "pr" && is_digits(step(1))) || (step(0) == "convert" && is_name(step(1))))) {
      address.revision += "/" + step(0) + "/" + step(1);
      next += 2;
    }
  }
  steps.resize(next);
  address.root = "/" + join(steps, "/");
  return address;
}

std::string Address::typed(const std::string& file) const {
  return "hf:/" + root.string() + (file.empty() ? "" : "/" + file);
}

}  // namespace shardwright::hub
