#include "profile.hpp"

#include <fmt/format.h>

#include <boost/algorithm/string/trim.hpp>
#include <shardwright/error.hpp>
#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

#include "../http/environment.hpp"

namespace shardwright::s3 {
namespace {

using Sections = std::map<std::string, Section>;

constexpr std::int64_t max_settings_file_bytes = 16 << 20;

std::string without_blanks(const std::string& text) { return boost::trim_copy(text, std::locale::classic()); }

/// The dialect of Python's configparser, where deeper lines go on with the setting above. INI libraries do not nest so,
/// and inih cuts a line at 200 bytes, which no session token fits.
class IniReader {
 public:
  explicit IniReader(std::string path) : path_(std::move(path)) {}

  Sections read() {
    std::error_code unreadable;
    if (!std::filesystem::is_regular_file(path_, unreadable)) return {};
    for (const std::string& line : split(read_text_file(path_, max_settings_file_bytes), '\n')) add_line(line);
    if (auto common = sections_.extract("DEFAULT")) {
      for (auto& [name, section] : sections_) section.values.merge(Section(common.mapped()).values);
    }
    return std::move(sections_);
  }

 private:
  /// The line may hold a secret, so it is not shown.
  [[noreturn]] void refuse(const std::string& cause) const {
    throw Error("cannot read the AWS settings",
                {.where = fmt::format("{}:{}", path_, line_number_),
                 .cause = cause,
                 .works = "each `[profile]` once, and below it each `name = value` once, on one line"});
  }

  void add_line(const std::string& line) {
    ++line_number_;
    const std::string text = without_blanks(line);
    if (text.empty() || text[0] == '#' || text[0] == ';') return;
    const std::size_t indent = line.find_first_not_of(" \t");
    if (!setting_.empty() && indent > indent_) return add_deeper(text);
    indent_ = indent;
    setting_.clear();
    if (text[0] == '[' && contains(text, ']')) {
      const auto [section, is_new] = sections_.try_emplace(text.substr(1, text.rfind(']') - 1));
      if (!is_new) refuse("an earlier section has the same name");
      section_ = &section->second;
    } else {
      setting_ = add_setting("", text);
    }
  }

  void add_deeper(const std::string& text) {
    std::string& above = section_->values[setting_];
    if (above.empty()) {
      add_setting(setting_ + '.', text);
    } else {
      above += '\n' + text;
    }
  }

  std::string add_setting(const std::string& prefix, const std::string& text) {
    const std::size_t mark = text.find_first_of("=:");
    if (mark == 0 || mark == std::string::npos) refuse("this line is neither a section nor a setting");
    if (section_ == nullptr) refuse("this setting comes before any section");
    std::string name = prefix + lower(without_blanks(text.substr(0, mark)));
    if (!section_->values.emplace(name, without_blanks(text.substr(mark + 1))).second)
      refuse("its section already has this setting");
    return name;
  }

  std::string path_;
  Sections sections_;
  Section* section_ = nullptr;
  std::string setting_;
  std::size_t indent_ = 0;
  std::size_t line_number_ = 0;
};

std::string settings_path(const char* name, const std::string& usual) {
  const std::string given = variable(name);
  return typed_path(given.empty() ? usual : given, {}).string();
}

/// The config file's sections `[KIND NAME]`, by name. A name may be in quotes.
Sections sections_of_kind(const Sections& config, const std::string& kind) {
  Sections found;
  if (kind == "profile" && config.contains("default")) found["default"] = config.at("default");
  for (const auto& [title, section] : config) {
    if (!title.starts_with(kind + ' ') && !title.starts_with(kind + '\t')) continue;
    found[boost::trim_copy_if(title.substr(kind.size()), boost::is_any_of(" \t\"'"))] = section;
  }
  return found;
}

std::vector<std::string> titles_of(const Sections& sections) {
  std::vector<std::string> titles;
  for (const auto& [title, section] : sections) titles.push_back(title);
  return titles;
}

Section services_of(const Profile& profile, const Sections& config) {
  const std::string name = profile["services"];
  if (name.empty()) return {};
  const Sections services = sections_of_kind(config, "services");
  if (services.contains(name)) return services.at(name);
  throw Error(fmt::format("there is no `[services {}]` in {}", name, profile.config_path),
              {.where = profile.origin_of("services"), .works = "add that section, or remove the setting"});
}

}  // namespace

std::string Section::operator[](const std::string& name) const {
  const auto found = values.find(name);
  return found == values.end() ? "" : found->second;
}

std::string Profile::operator[](const std::string& setting) const {
  std::string value = credentials.values.contains(setting) ? credentials[setting] : config[setting];
  if (!contains(value, '\n')) return value;
  // The further lines may be keys, so no error may come to show the value.
  throw Error("cannot read the AWS settings", {.where = origin_of(setting),
                                               .cause = "the lines below it are indented, and so continue its value",
                                               .works = "each `name = value` on one line, all with the same indent"});
}

std::string Profile::origin_of(const std::string& setting) const {
  return fmt::format("`{}` of the profile `{}` in {}", setting, name,
                     credentials.values.contains(setting) ? credentials_path : config_path);
}

std::string variable(const char* name) { return without_blanks(http::environment(name)); }

Profile read_profile() {
  const char* chooser = variable("AWS_DEFAULT_PROFILE").empty() ? "AWS_PROFILE" : "AWS_DEFAULT_PROFILE";
  const std::string chosen = variable(chooser);
  Profile profile{.name = chosen.empty() ? "default" : chosen,
                  .credentials_path = settings_path("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
                  .config_path = settings_path("AWS_CONFIG_FILE", "~/.aws/config")};
  Sections credentials = IniReader(profile.credentials_path).read();
  const Sections config = IniReader(profile.config_path).read();
  Sections profiles = sections_of_kind(config, "profile");
  if (!chosen.empty() && !credentials.contains(chosen) && !profiles.contains(chosen)) {
    profiles.merge(credentials);
    throw Error(fmt::format("there is no AWS profile `{}`", chosen),
                {.where = chooser,
                 .cause = fmt::format("{} has no `[{}]`, and {} no `[profile {}]`", profile.credentials_path, chosen,
                                      profile.config_path, chosen),
                 .works = profiles.empty() ? fmt::format("unset {}", chooser) : suggest(chosen, titles_of(profiles))});
  }
  profile.credentials = credentials[profile.name];
  profile.config = profiles[profile.name];
  profile.services = services_of(profile, config);
  return profile;
}

}  // namespace shardwright::s3
