// Runs the target that FUZZ_TARGET names: under libFuzzer, or else once on each file that is given.
#include <sys/resource.h>

#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <shardwright/error.hpp>
#include <sstream>

#include "targets.hpp"

namespace {

/// Empty if the input was accepted.
std::string refusal_of(const std::string& input) {
  static const auto& target = [] {
    // A few bytes can describe a tensor of any size.
    const rlimit most{16 << 20, 16 << 20};
    setrlimit(RLIMIT_FSIZE, &most);
    std::signal(SIGXFSZ, SIG_IGN);
    const char* name = std::getenv("FUZZ_TARGET");
    return shardwright::fuzz::targets().at(name != nullptr ? name : "");
  }();
  try {
    target(input);
    return {};
  } catch (const shardwright::Error& problem) {
    return problem.what();
  }
}

}  // namespace

#ifdef WITH_LIBFUZZER
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  refusal_of({data, data + size});
  return 0;
}
#else
int main(int argc, char** argv) try {
  for (int i = 1; i < argc; ++i) {
    std::cout << argv[i] << std::flush;
    const std::string refusal = refusal_of((std::ostringstream() << std::ifstream(argv[i]).rdbuf()).str());
    std::cout << (refusal.empty() ? " accepted\n" : " refused\n");
    std::cerr << refusal << "\n";
  }
} catch (const std::exception& problem) {
  std::cerr << problem.what() << "\n";
  return 1;
}
#endif
