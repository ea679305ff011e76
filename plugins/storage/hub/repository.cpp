#include "repository.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <shardwright/files.hpp>
#include <shardwright/text.hpp>

#include "../http/reader.hpp"
#include "refusals.hpp"

namespace shardwright::hub {
namespace {

constexpr int max_renamings = 10;
// The Hub's own limit is 100,000 files, and a page has a thousand.
constexpr std::size_t max_pages = 10'000;
constexpr std::size_t max_entries = 1'000'000;
constexpr std::size_t max_path_bytes = 4096;

bool is_sha256(const std::string& text) {
  return text.size() == 64 && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

std::string text_in(const Data& table, std::string_view key) {
  return table.is_table() && table[key].is_text() ? table[key].as_text() : "";
}

bool stays_inside(const std::string& path) {
  const std::vector<std::string> steps = split(path, '/');
  return path.size() < max_path_bytes && !contains(path, '\0') && !contains(steps, "") && !contains(steps, ".") &&
         !contains(steps, "..");
}

/// From `Link: <address>; rel="next"`. Empty after the last page.
std::string next_link(const http::Reply& reply) {
  for (const auto& [name, value] : reply.headers) {
    if (name != "link") continue;
    for (const std::string& link : split(value, '<')) {
      const std::size_t end = link.find('>');
      if (end == std::string::npos) continue;
      std::string parameters = lower(link.substr(end));
      std::erase_if(parameters, [](char c) { return c == ' ' || c == '"' || c == '\''; });
      if (parameters.find(";rel=next") != std::string::npos) return link.substr(0, end);
    }
  }
  return {};
}

}  // namespace

Repository::Repository(Address address, Account account)
    : address_(std::move(address)),
      account_(std::move(account)),
      client_(std::make_shared<const http::Client>(http::Settings{
          .if_unreachable = "check the network, HF_ENDPOINT and HTTPS_PROXY; a model in the cache is named without "
                            "hf://"})) {
  if (!account_.offline_variable.empty()) {
    throw Error("cannot read " + address_.typed(),
                {.cause = account_.offline_variable + " forbids the network",
                 .works = "unset it; or " + address_.id + " without hf://, if that is in the cache"});
  }
  commit_ = find_commit();
  list("");
  // Git has no empty folder, so a mirror that lists one has not gone into it.
  for (auto entry = std::next(entries_.begin()); entry != entries_.end(); ++entry) {
    if (!entry->second.is_folder) continue;
    const auto below = entries_.lower_bound(entry->first + "/");
    if (below == entries_.end() || !below->first.starts_with(entry->first + "/")) list(entry->first);
  }
}

http::Request Repository::request_for(const std::string& url) const {
  http::Request request{.url = url, .secrets = {account_.token}, .follows_redirects = true};
  std::optional<http::Url> parsed = http::parse_url(url);
  if (!parsed || parsed->origin() != account_.endpoint.origin()) return request;
  parsed->user = account_.endpoint.user;
  request.url = parsed->with_user();
  if (!account_.token.empty()) request.credentials = {{"Authorization", "Bearer " + account_.token}};
  return request;
}

std::string Repository::api_url(const std::string& below) const {
  return account_.endpoint.string() + "/api/" + address_.kind + "/" + address_.id + below;
}

std::string Repository::resolve_url(const std::string& file) const {
  return account_.endpoint.string() + address_.page() + "/resolve/" + commit_ + "/" + http::escape_path(file);
}

Error Repository::refusal(const std::string& file, const http::Reply& reply) const {
  return Error("cannot read " + address_.typed(file), explain(reply, address_, account_, !file.empty()));
}

Error Repository::nonsense(const http::Reply& reply, const std::string& what) const {
  return Error("cannot read " + address_.typed(),
               {.cause = reply.summary() + " with " + what, .works = "check that HF_ENDPOINT is a Hub, and any proxy"});
}

http::Reply Repository::get(const std::string& url) const {
  http::Reply reply =
      client_->send({.failure = "cannot read " + address_.typed(), .request = [&] { return request_for(url); }});
  if (!reply.is_success()) throw refusal("", reply);
  return reply;
}

Data Repository::json_in(const http::Reply& reply) const {
  try {
    return parse_json(reply.body, "the reply");
  } catch (const Error&) {
    throw nonsense(reply, "something other than JSON: " + reply.quote(reply.body));
  }
}

std::string Repository::find_commit() const {
  const http::Reply reply =
      get(api_url(address_.revision.empty() ? "" : "/revision/" + http::escape(address_.revision)));
  std::string commit = text_in(json_in(reply), "sha");
  if (commit.empty() || http::escape(commit) != commit || contains(commit, '.')) throw nonsense(reply, "no commit");
  return commit;
}

void Repository::list(const std::string& folder) {
  std::string url =
      api_url("/tree/" + commit_ + (folder.empty() ? "" : "/" + http::escape(folder)) + "?recursive=true");
  for (std::set<std::string> seen;;) {
    const http::Reply reply = get(url);
    const Data page = json_in(reply);
    if (!page.is_list()) throw nonsense(reply, "no list of files");
    for (const Data& listed : page.as_list()) add(listed, reply);
    const std::string link = next_link(reply);
    if (link.empty()) return;
    std::optional<http::Url> next = http::parse_url(link, reply.url);
    if (!next) throw nonsense(reply, "a next page that is not http or https");
    // A mirror may pass on the Hub's own link. Its query says where to go on, and no other host is asked.
    if (const http::Url own = *http::parse_url(reply.url); next->origin() != own.origin()) {
      const std::string query = next->query;
      (next = own)->query = query;
    }
    url = next->string();
    if (!seen.insert(url).second || seen.size() > max_pages) throw nonsense(reply, "a listing that does not end");
  }
}

void Repository::add(const Data& listed, const http::Reply& reply) {
  const std::string path = text_in(listed, "path");
  if (!stays_inside(path))
    throw nonsense(reply, "the name \"" + reply.quote(path) + "\", which could lead out of the repository's folder");
  Entry entry{.is_folder = text_in(listed, "type") == "directory"};
  if (!entry.is_folder) {
    if (!listed["size"].is_int() || listed["size"].as_int() < 0)
      throw nonsense(reply, "no size for " + reply.quote(path));
    entry.size_bytes = listed["size"].as_int();
    entry.hash = text_in(listed["lfs"], "oid");
  }
  const auto insert = [&](const std::string& name, const Entry& one) {
    if (entries_.try_emplace(name, one).first->second.is_folder != one.is_folder)
      throw nonsense(reply, reply.quote(name) + " as both a file and a folder");
  };
  insert(path, entry);
  for (std::size_t slash = path.find('/'); slash != std::string::npos; slash = path.find('/', slash + 1))
    insert(path.substr(0, slash), {.is_folder = true});
  if (entries_.size() > max_entries) throw nonsense(reply, "a listing that does not end");
}

Repository::Whereabouts& Repository::whereabouts(const std::string& file) const {
  Known& known = known_.get();
  const std::lock_guard lock(known.mutex);
  return known.files[file];
}

http::Request Repository::download(const std::string& file) const {
  Whereabouts& found = whereabouts(file);
  const auto lock = http::wait_for_lock(found.mutex);
  if (found.url.empty()) resolve(file, found);
  return request_for(found.url);
}

bool Repository::has_expired(const std::string& file, const http::Reply& reply) const {
  if (!contains(std::array{400, 401, 403, 404, 410}, reply.status)) return false;
  // The Hub's own word on a file is final.
  if (!reply.header("x-error-code").empty() || reply.url == request_for(resolve_url(file)).url) return false;
  Whereabouts& found = whereabouts(file);
  const auto lock = http::wait_for_lock(found.mutex);
  // Another request may have met it first.
  if (request_for(found.url).url == reply.first_url) found.url.clear();
  return true;
}

void Repository::resolve(const std::string& file, Whereabouts& found) const {
  const std::string failure = "cannot read " + address_.typed(file);
  std::string url = resolve_url(file);
  for (int renamings = 0;; ++renamings) {
    http::Request request = request_for(url);
    request.method = "HEAD";
    request.follows_redirects = false;
    const http::Reply reply = client_->send({.failure = failure, .request = [&] { return request; }});
    if (!reply.is_success() && !reply.is_redirect()) throw refusal(file, reply);
    require_as_listed(file, reply, found);
    if (reply.is_success()) break;
    const http::Url target = http::redirect_target(reply, failure);
    url = target.string();
    // Only a redirect to a repository's new name says nothing of the file, and stays on the Hub.
    if (!reply.header("x-linked-etag").empty() || target.origin() != account_.endpoint.origin()) break;
    if (renamings == max_renamings) throw nonsense(reply, "redirects that do not end");
  }
  found.url = url;
}

void Repository::require_as_listed(const std::string& file, const http::Reply& reply, Whereabouts& found) const {
  const auto require = [&](const std::string& what, const std::string& before, const std::string& now) {
    if (before.empty() || now.empty() || before == now) return;
    throw Error(address_.typed(file) + " changed while it was being read",
                {.cause = "its " + what + " was " + reply.quote(before) + ", and is now " + reply.quote(now),
                 .works = "run again; if it persists, check the mirror in HF_ENDPOINT"});
  };
  const Entry& entry = entries_.at(file);
  const std::string etag = http::bare_etag(reply.header("x-linked-etag"));
  require("commit", commit_, reply.header("x-repo-commit"));
  require("size", std::to_string(entry.size_bytes), reply.header("x-linked-size"));
  // Without access to a gated repository, a hash is listed as asterisks.
  if (is_sha256(entry.hash) && is_sha256(etag)) require("hash", entry.hash, etag);
  require("hash", found.linked_etag, etag);
  if (!etag.empty()) found.linked_etag = etag;
}

}  // namespace shardwright::hub
