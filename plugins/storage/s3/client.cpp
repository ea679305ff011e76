#include "client.hpp"

#include <fmt/format.h>

#include <atomic>
#include <mutex>
#include <shardwright/text.hpp>

#include "refusal.hpp"
#include "signing.hpp"

namespace shardwright::s3 {

/// What signs and addresses a request. A refusal may change both.
struct Sender {
  Settings settings;
  Keys keys;
};

namespace {

Sender configured_sender() {
  const Profile profile = read_profile();
  return {settings_of(profile), find_keys(profile)};
}

http::Settings http_settings(const Settings& settings) {
  return {.ca_variables = {"AWS_CA_BUNDLE"},
          .ca_file = settings.ca_bundle,
          .if_unreachable = settings.endpoint ? "check the endpoint, which is set by " + settings.endpoint_origin
                                              : "check the network and AWS_REGION; a server other than AWS's needs "
                                                "AWS_ENDPOINT_URL",
          .attempts = settings.max_attempts};
}

std::string body_hash_of(const Request& request) {
  const auto given = request.headers.find("x-amz-content-sha256");
  return given == request.headers.end() ? sha256_of(request.body) : given->second;
}

}  // namespace

struct Client::State {
  Sender now() const {
    const std::lock_guard lock(mutex.get());
    return sender;
  }

  http::Request sign(const Request& request, const std::string& body_hash, const Sender& as) {
    ++requests;
    return signed_request(request, body_hash, as.settings, as.keys);
  }

  /// Whether the files now have other keys than those that got this reply. Tools renew a session there.
  bool has_newer_keys(const http::Reply& reply) {
    const std::lock_guard lock(mutex.get());
    try {
      if (Keys keys = find_keys(read_profile()); !keys.id.empty()) sender.keys = std::move(keys);
    } catch (const Error&) {
      // The file may be half written, and the server's refusal says more.
      return false;
    }
    const auto is_new = [&](const std::string& key) { return !key.empty() && !contains(reply.secrets, key); };
    return is_new(sender.keys.secret) || is_new(sender.keys.token);
  }

  /// With no region set, the bucket's own is taken, as AWS's clients do. No host is taken from the reply.
  bool moves_to(const std::string& region, const std::string& asked) {
    const std::lock_guard lock(mutex.get());
    if (region.empty() || region == asked || !sender.settings.region_origin.empty()) return false;
    sender.settings.region = region;
    return true;
  }

  http::Repeat should_repeat(const http::Reply& reply, const Request& request, const std::string& region) {
    const std::optional<Refusal> refusal = refusal_in(reply, request);
    if (!refusal) return http::Repeat::no;
    if (is_wrong_region(reply, *refusal))
      return moves_to(refusal->region, region) ? http::Repeat::changed : http::Repeat::no;
    // Even a denial that the request expects may be due to old keys.
    if ((reply.status == 400 || reply.status == 403) && has_newer_keys(reply)) return http::Repeat::changed;
    return refusal->may_pass() && !contains(request.answers, refusal->code) ? http::Repeat::later : http::Repeat::no;
  }

  http::PerProcess<std::mutex> mutex;
  Sender sender = configured_sender();
  std::shared_ptr<const http::Client> transport = std::make_shared<http::Client>(http_settings(sender.settings));
  std::atomic<std::int64_t> requests = 0;
};

Place Place::of(const std::filesystem::path& path) {
  const std::string text = path.relative_path().string();
  const std::size_t slash = text.find('/');
  if (slash == std::string::npos) return {text, ""};
  return {text.substr(0, slash), text.substr(slash + 1, text.find_last_not_of('/') - slash)};
}

std::string Place::string() const { return one_line(fmt::format("s3://{}{}{}", bucket, key.empty() ? "" : "/", key)); }

std::string Reply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

pugi::xml_document Reply::xml(const char* root) const {
  pugi::xml_document document;
  const unsigned options = pugi::parse_default | pugi::parse_ws_pcdata_single;
  if (document.load_buffer(body.data(), body.size(), options) && document.child(root)) return document;
  throw Error(failure, {.cause = fmt::format("the server's reply is not the XML of a {}", root),
                        .works = "AWS_ENDPOINT_URL set to the address of an S3 server, not that of its console"});
}

Client::Client() : state_(std::make_shared<State>()) {}

Client::~Client() = default;

const std::shared_ptr<const http::Client>& Client::http() const { return state_->transport; }

std::int64_t Client::requests() const { return state_->requests; }

Reply Client::send(const Request& request) const {
  const std::string body_hash = body_hash_of(request);
  Sender sender;
  int attempts = 0;
  const auto attempt = [&] {
    ++attempts;
    sender = state_->now();
    return state_->sign(request, body_hash, sender);
  };
  const auto should_repeat = [&](const http::Reply& reply) {
    return state_->should_repeat(reply, request, sender.settings.region);
  };
  http::Reply reply =
      state_->transport->send({.failure = failure_of(request), .request = attempt, .should_repeat = should_repeat});
  const std::optional<Refusal> refusal = refusal_in(reply, request);
  if (refusal && !contains(request.answers, refusal->code))
    throw explained(reply, request, sender.settings, sender.keys);
  return {.code = refusal ? refusal->code : "",
          .headers = {reply.headers.begin(), reply.headers.end()},
          .body = std::move(reply.body),
          .retried = attempts > 1,
          .failure = failure_of(request)};
}

http::RemoteFile Client::pinned(const std::string& bucket, const Object& object, bool may_vanish) const {
  const auto get = std::make_shared<Request>(Request{.place = {bucket, object.key}});
  if (!object.etag.empty()) get->headers["if-match"] = object.etag;
  const auto refusal = [state = state_, get](const http::Reply& reply) {
    if (refusal_in(reply, *get).value_or(Refusal{}).code == "NoSuchKey") {
      return Error(
          get->place.string() + " changed while it was being read",
          {.cause = "it was removed", .works = "the same command again, once nothing is writing to the source"});
    }
    const Sender sender = state->now();
    return explained(reply, *get, sender.settings, sender.keys);
  };
  return {.name = get->place.string(),
          .size_bytes = object.size_bytes,
          .etag = object.etag,
          .request = [state = state_, get] { return state->sign(*get, body_hash_of(*get), state->now()); },
          .should_repeat =
              [state = state_, get](const http::Reply& reply) {
                return reply.is_success() ? http::Repeat::no
                                          : state->should_repeat(reply, *get, state->now().settings.region);
              },
          .refusal = refusal,
          .may_vanish = may_vanish};
}

}  // namespace shardwright::s3
