// Which Hub is asked, and with which token: the settings of huggingface_hub.
#pragma once

#include <string>

#include "../http/url.hpp"

namespace shardwright::hub {

struct Account {
  /// Its path has no closing slash, so it may be empty.
  http::Url endpoint{};
  /// Empty if none is sent.
  std::string token{};
  /// The variable or the file that gave the token, or else why none is sent.
  std::string token_source{};
  /// The variable that forbids the network, if one does.
  std::string offline_variable{};

  static Account from_environment();
};

}  // namespace shardwright::hub
