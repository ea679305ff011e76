#include <fmt/format.h>

#include <shardwright/command.hpp>
#include <shardwright/text.hpp>

#include "job/input.hpp"
#include "job/single_files.hpp"
#include "settings/settings.hpp"

namespace shardwright {

const Registry& Session::registry() const { return context_->registry; }
const Data& Session::settings() const { return context_->settings; }
Work& Session::work() const { return context_->work; }

std::shared_ptr<const OpenModel> Session::open_model() const {
  struct Opened {
    explicit Opened(std::shared_ptr<const Context> given) : context(std::move(given)), input(*context, "model") {}
    std::shared_ptr<const Context> context;
    Input input;
  };
  const auto opened = std::make_shared<const Opened>(context_);
  return {opened, &opened->input};
}

Session Session::with(Data settings) const {
  struct Changed {
    Changed(const Context& outer, Data own) : settings(std::move(own)), context(outer.with(settings)) {}
    Data settings;
    Context context;
  };
  const auto changed = std::make_shared<const Changed>(*context_, std::move(settings));
  return Session({changed, &changed->context});
}

Data Session::ask(const std::string& command) const {
  Callbacks callbacks = work().callbacks();
  callbacks.note = {};
  Work unheard(work().threads(), callbacks);
  const CurrentWork current(&unheard);
  const Context quiet{registry(), settings(), unheard, context_->processes, context_->originals, context_->account};
  return registry().get<Command>(command).run(Session(std::make_shared<const Context>(quiet))).data;
}

void Session::refuse_settings(const std::vector<std::string>& keys, std::string_view mode) const {
  for (const std::string& key : keys) {
    const Data& value = setting_at(settings(), key);
    if (value.is_null()) continue;
    const std::string flag = split(Options(registry()).at(key).flag, ',').back();
    throw Error(fmt::format("{} takes no {}", mode, flag.empty() ? key : flag),
                {.where = value.origin(), .works = "leave it out"});
  }
}

void Session::guard_files(const Data::List& paths) const { shardwright::guard_files(*context_, paths); }

void Session::write_file(const Data& path, std::string_view text) const {
  shardwright::write_file(*context_, path, text);
}

}  // namespace shardwright
