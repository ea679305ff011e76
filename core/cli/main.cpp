// The shardwright command.
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <shardwright/error.hpp>
#include <utility>

#include "api/cpp/asking_tokenizer.hpp"
#include "base/account_text.hpp"
#include "cli/arguments.hpp"
#include "cli/python.hpp"
#include "cli/terminal.hpp"

namespace shardwright::cli {
namespace {

constexpr int exit_no = 1;
constexpr int exit_error = 2;

std::atomic<int> received_signal = 0;

/// The first signal asks the job to stop. A second ends the process at once.
void catch_signals() {
  struct sigaction action {};
  action.sa_handler = [](int signal) { received_signal = signal; };
  action.sa_flags = static_cast<int>(SA_RESETHAND);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction before {};
    // nohup's choice stands.
    if (sigaction(signal, nullptr, &before) == 0 && (signal != SIGHUP || before.sa_handler != SIG_IGN))
      sigaction(signal, &action, nullptr);
  }
  // Passing a limit on file size is then an ordinary write error.
  std::signal(SIGXFSZ, SIG_IGN);
}

int run(int argc, char** argv, Terminal& terminal) {
  // Otherwise OpenBLAS starts a spinning thread on every core as it loads, though the kernels never use them.
  setenv("OPENBLAS_NUM_THREADS", "1", 1);
  std::vector<const char*> words(argv, argv + argc);
  const Data prompt = take_prompt(words);
  Host host(plugins_asked_for(static_cast<int>(words.size()), words.data()));
  AskingTokenizer::add_to(host.registry(), ask_python);
  Invocation invocation = parse_arguments(static_cast<int>(words.size()), words.data(), host);
  if (!prompt.is_null()) invocation.job.set({{"prompt", prompt}});
  if (invocation.command.empty()) {
    terminal.result(invocation.message);
    return 0;
  }
  const Data settings = invocation.job.settings(host, invocation.command);
  const bool as_json = settings.flag("json");
  bool printed_steps = false;
  Callbacks callbacks{.cancelled = [] { return received_signal == SIGINT; },
                      .preempted = [] { return received_signal == SIGTERM || received_signal == SIGHUP; }};
  callbacks.account = [&](const Account& account) {
    for (const std::string& line : account_lines(account.changed)) {
      if (!settings.flag("quiet")) terminal.message("changed", line);
    }
    for (const std::string& line : account_lines(account.left_out)) terminal.message("left out", line);
  };
  if (!settings.flag("quiet")) {
    callbacks.note = [&](const std::string& text) { terminal.message("note", text); };
    callbacks.progress = [&](const std::string& task, std::int64_t done, std::int64_t total) {
      terminal.progress(task, done, total);
    };
  }
  if (!as_json) {
    callbacks.step = [&](const std::string& command, const Result& result) {
      terminal.result((printed_steps ? "\n== " : "== ") + command + "\n" + result.text);
      printed_steps = true;
    };
  }
  callbacks.read_line = [is_first = true](std::string& line) mutable {
    if (!std::getline(std::cin, line)) return false;
    if (std::exchange(is_first, false) && line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
    return true;
  };
  callbacks.write_line = [&](const std::string& line) { terminal.result(line + "\n"); };
  if (!settings.has("runtime")) invocation.job.set({{"runtime", "auto"}});
  catch_signals();
  const Result result = invocation.job.run(host, invocation.command, callbacks);
  if (!printed_steps && !result.data.is_null()) terminal.result(as_json ? result.data.json(2) + "\n" : result.text);
  return result.ok ? 0 : exit_no;
}

}  // namespace
}  // namespace shardwright::cli

int main(int argc, char** argv) {
  using namespace shardwright;
  cli::Terminal terminal;
  try {
    return cli::run(argc, argv, terminal);
  } catch (const Cancelled&) {
    terminal.message("interrupted", "no half-written output was put in place");
    // Dying of the signal is what tells a calling script to stop too.
    std::raise(cli::received_signal);
  } catch (const EchoedError&) {
    return cli::exit_error;
  } catch (const std::bad_alloc&) {
    terminal.message("error", "out of memory");
  } catch (const std::exception& problem) {
    terminal.message("error", problem.what());
  } catch (...) {
    terminal.message("error", "a plugin threw something that is no std::exception");
  }
  return cli::exit_error;
}
