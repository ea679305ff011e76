// What the unit tests share.
#pragma once

#include <doctest/doctest.h>

#include <cstdlib>
#include <filesystem>
#include <shardwright/error.hpp>
#include <shardwright/host.hpp>
#include <string>

namespace shardwright::testing {

inline HostOptions shipped_plugins() { return {.shipped = BUILD_FOLDER "/plugins"}; }

/// A file of the reference data beside the checkout. If it is absent the test is reported as skipped, and must return.
inline std::filesystem::path shared_file(const std::string& name) {
  std::filesystem::path path = SOURCE_FOLDER "/../shared/" + name;
  if (std::filesystem::exists(path)) return path;
  MESSAGE("SKIPPED: needs ../shared/" << name);
  return {};
}

/// The message of the Error that `action` throws; empty if it throws none.
template <class Action>
std::string error_of(Action action) {
  try {
    action();
  } catch (const Error& problem) {
    return problem.what();
  }
  return {};
}

#define CHECK_REFUSED(expression, words)                                                       \
  do {                                                                                         \
    const std::string message = ::shardwright::testing::error_of([&] { (void)(expression); }); \
    CHECK_MESSAGE(message.find(words) != std::string::npos, "the message was: " << message);   \
  } while (false)

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = std::filesystem::temp_directory_path() / "shardwright-XXXXXX";
    REQUIRE(mkdtemp(name.data()) != nullptr);
    path_ = name;
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace shardwright::testing
