#include "client.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <ctime>
#include <mutex>
#include <optional>
#include <random>
#include <shardwright/text.hpp>
#include <shardwright/work.hpp>
#include <thread>

#include "connection.hpp"

namespace shardwright::http {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr int default_attempts = 10;
constexpr int max_redirects = 10;
/// Of the region, the keys or the address. More than these count as attempts, so that they end.
constexpr int max_free_changes = 2;
constexpr std::size_t max_refusal_bytes = 64 << 10;
/// An attempt that brought this much of a range is not counted.
constexpr std::int64_t good_progress_bytes = 256 << 10;
/// A time-out costs far more than another failure, so fewer are sat through.
constexpr int least_silences_borne = 4;

// A server that has never answered is more likely absent than busy.
constexpr int max_attempts_at_first_contact = 3;
constexpr std::chrono::milliseconds first_contact_timeout{6000};

// In time-outs. By default: a quarter of a second, five seconds, and six minutes, which outlasts the Hub's rate limit.
constexpr double first_pause = 1.0 / 120;
constexpr double longest_pause = 1.0 / 6;
constexpr double max_asked_pauses = 12;

double number_from_environment(const char* name, double otherwise, double least, const std::string& works) {
  const std::string text = environment(name);
  if (text.empty()) return otherwise;
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  if (*end == 0 && number >= least && number <= 1e6) return number;
  throw Error(std::string("cannot use ") + name + "=" + one_line(text), {.works = works});
}

bool may_pass(int status) {
  return status == 408 || status == 429 || (status >= 500 && status != 501 && status != 505);
}

/// How long the server asks to be left alone.
Seconds asked_pause(const Reply& reply) {
  const std::string after = reply.header("retry-after");
  if (is_digits(after)) return Seconds(std::min(std::strtod(after.c_str(), nullptr), 1e9));
  if (const std::time_t date = curl_getdate(after.c_str(), nullptr); date > 0)
    return Seconds(std::max<std::time_t>(date - std::time(nullptr), 0));
  // As in `"resolvers";r=0;t=55`. It comes with every reply, and matters once no requests remain.
  std::string limit = reply.header("ratelimit");
  std::erase(limit, ' ');
  const std::size_t at = limit.find(";r=0;t=");
  if (reply.status != 429 || at == std::string::npos) return Seconds(0);
  return Seconds(std::clamp(std::strtol(limit.c_str() + at + 7, nullptr, 10), 0L, 1'000'000'000L));
}

void add_secrets_of(const Url& url, std::vector<std::string>& secrets) {
  // Shorter values are no signatures, and hiding them would garble a message.
  constexpr std::size_t least_secret_bytes = 12;
  for (const std::string& part : split(url.user, ':')) secrets.push_back(part);
  if (lower(url.query).find("sig") == std::string::npos && lower(url.query).find("token") == std::string::npos) return;
  secrets.push_back(url.query);
  for (const std::string& parameter : split(url.query, '&')) {
    if (std::string value = parameter.substr(parameter.find('=') + 1); value.size() >= least_secret_bytes)
      secrets.push_back(std::move(value));
  }
}

std::vector<std::string> secrets_of(const Request& request) {
  std::vector<std::string> secrets = request.secrets;
  for (const auto& [name, value] : request.credentials) {
    secrets.push_back(value);
    secrets.push_back(value.substr(value.find_last_of(' ') + 1));
  }
  return secrets;
}

}  // namespace

Url redirect_target(const Reply& redirect, const std::string& failure) {
  const std::optional<Url> target = parse_url(redirect.header("location"), redirect.url);
  const std::string start = redirect.summary() + ", a redirect ";
  if (!target) throw Error(failure, {.cause = start + "to an address that is not http or https"});
  if (target->scheme == "http" && parse_url(redirect.url)->scheme == "https")
    throw Error(failure, {.cause = start + "from https to " + target->origin() + ", which is not encrypted"});
  return *target;
}

struct Client::Shared {
  std::mutex mutex;
  std::vector<std::unique_ptr<Connection>> idle;
  std::atomic<bool> has_been_answered = false;
  /// How many calls have given up, why the last did, and until when that cuts others short.
  std::atomic<int> failures = 0;
  std::optional<Error> last_failure;
  Clock::time_point failing_until;
};

/// One call, from its first attempt to its last.
class Client::Attempts {
 public:
  Attempts(const Client& client, const Call& call, const ByteRange& range = {}, const Accept* accept = nullptr)
      : client_(client), shared_(client.shared_.get()), call_(call), rest_(range), accept_(accept) {
    const std::lock_guard lock(shared_.mutex);
    earlier_failures_ = shared_.failures;
    allowed_ = Clock::now() < shared_.failing_until ? 1 : client.attempts_;
  }

  Reply run() {
    for (;;) {
      poll();
      const std::int64_t from_bytes = rest_.offset_bytes;
      const Mishap mishap = attempt();
      const Repeat repeat = mishap.kind == Mishap::Kind::none ? verdict() : Repeat::later;
      if (repeat == Repeat::changed && ++changes_ <= max_free_changes) continue;
      if (repeat == Repeat::no) {
        const std::lock_guard lock(shared_.mutex);
        shared_.failing_until = {};
        return std::move(reply_);
      }
      if (rest_.offset_bytes - from_bytes < good_progress_bytes) pause_or_give_up(mishap);
    }
  }

 private:
  Repeat verdict() const {
    if (may_pass(reply_.status)) return Repeat::later;
    return call_.should_repeat ? call_.should_repeat(reply_) : Repeat::no;
  }

  void poll() const {
    check_for_stop();
    if (shared_.failures == earlier_failures_) return;
    const std::lock_guard lock(shared_.mutex);
    throw Error(*shared_.last_failure);
  }

  Mishap attempt() {
    Request request = call_.request();
    if (accept_ != nullptr) {
      const std::int64_t last = rest_.offset_bytes + std::ssize(rest_.out) - 1;
      request.headers.emplace_back("Range", "bytes=" + std::to_string(rest_.offset_bytes) + "-" + std::to_string(last));
    }
    const std::optional<Url> first = parse_url(request.url);
    if (!first) throw Error(call_.failure, {.cause = "its address is not http or https", .works = advice()});
    reply_ = {.first_url = request.url, .secrets = secrets_of(request)};
    url_ = *first;
    for (int redirects = 0; redirects <= max_redirects; ++redirects) {
      Mishap mishap = exchange(request);
      if (mishap.kind != Mishap::Kind::none || !request.follows_redirects || !reply_.is_redirect()) return mishap;
      url_ = redirect_target(reply_, call_.failure);
      if (url_.origin() != first->origin()) request.credentials.clear();
    }
    throw Error(call_.failure, {.cause = reply_.summary() + ", and the redirects do not end", .works = advice()});
  }

  Mishap exchange(const Request& request) {
    reply_ = {.url = url_.with_user(), .first_url = reply_.first_url, .secrets = reply_.secrets};
    add_secrets_of(url_, reply_.secrets);
    is_accepted_ = false;
    const ByteRange asked = rest_;
    const auto timeout = client_.timeout_;
    std::unique_ptr<Connection> connection = borrow();
    Mishap mishap = connection->perform(
        {request, url_, client_.trust_, shared_.has_been_answered ? timeout : std::min(timeout, first_contact_timeout),
         timeout, [&](std::string_view bytes) { return take(bytes); }, [&] { poll(); }},
        reply_);
    give_back(std::move(connection));
    if (reply_.status != 0) shared_.has_been_answered = true;
    if (accept_ == nullptr || !reply_.is_success()) return mishap;
    if (is_accepted_ && rest_.out.empty()) return {};
    if (mishap.kind != Mishap::Kind::none) return mishap;
    if (!is_accepted_) (*accept_)(reply_, asked);
    return {Mishap::Kind::broken, "the reply was cut off"};
  }

  std::unique_ptr<Connection> borrow() const {
    const std::lock_guard lock(shared_.mutex);
    if (shared_.idle.empty()) return std::make_unique<Connection>();
    std::unique_ptr<Connection> connection = std::move(shared_.idle.back());
    shared_.idle.pop_back();
    return connection;
  }

  void give_back(std::unique_ptr<Connection> connection) const {
    const std::lock_guard lock(shared_.mutex);
    shared_.idle.push_back(std::move(connection));
  }

  bool take(std::string_view bytes) {
    if (!reply_.is_success()) {
      reply_.body += bytes;
      return reply_.body.size() < max_refusal_bytes;
    }
    if (accept_ == nullptr) {
      if (std::ssize(reply_.body) + std::ssize(bytes) > call_.max_body_bytes)
        throw Error(call_.failure,
                    {.cause = reply_.summary() + " with more than " + human_bytes(call_.max_body_bytes)});
      reply_.body += bytes;
      return true;
    }
    if (!is_accepted_) (*accept_)(reply_, rest_);
    is_accepted_ = true;
    if (bytes.size() > rest_.out.size())
      throw Error(call_.failure, {.cause = reply_.summary() + " with more bytes than were asked for"});
    std::memcpy(rest_.out.data(), bytes.data(), bytes.size());
    rest_ = {rest_.offset_bytes + std::ssize(bytes), rest_.out.subspan(bytes.size())};
    return true;
  }

  void pause_or_give_up(const Mishap& mishap) {
    if (mishap.kind == Mishap::Kind::forbidden) {
      give_up(url_.origin() + " is a link-local or instance-metadata address, and those are never contacted", advice());
    }
    if (mishap.kind == Mishap::Kind::untrusted) {
      const auto& variables = client_.settings_.ca_variables;
      give_up("the certificate of " + url_.origin() + " cannot be trusted: " + reply_.quote(mishap.text),
              "if a private authority signed it, set " + (variables.empty() ? "SSL_CERT_FILE" : variables.front()) +
                  " to a file with that authority's certificate");
    }
    ++made_;
    if (mishap.kind == Mishap::Kind::silent) ++silences_;
    const bool is_absent = mishap.kind == Mishap::Kind::unreachable && !shared_.has_been_answered;
    if (made_ >= allowed_ || (is_absent && made_ >= max_attempts_at_first_contact) ||
        silences_ >= std::max(least_silences_borne, allowed_ / 3)) {
      give_up(describe(mishap) + "; gave up after " + plural(made_, "attempt"),
              mishap.kind == Mishap::Kind::unreachable
                  ? advice()
                  : "try again later; SHARDWRIGHT_HTTP_ATTEMPTS and SHARDWRIGHT_HTTP_TIMEOUT give a server longer");
    }
    const Seconds timeout = client_.timeout_;
    const Seconds asked = asked_pause(reply_);
    const std::string how_long = plural(std::llround(asked.count()), "second");
    asked_pauses_ += asked;
    if (asked_pauses_ > timeout * max_asked_pauses)
      give_up(describe(mishap) + "; it asks for a pause of " + how_long, "try again after that");
    if (Work* work = current_work(); work != nullptr && asked > timeout * longest_pause)
      work->note(reply_.summary() + ": waiting " + how_long + ", as it asks");
    // Requests that failed together must not come back together.
    std::random_device device;
    const double jitter = std::uniform_real_distribution(0.5, 1.0)(device);
    sleep(asked + timeout * jitter * std::min(std::ldexp(first_pause, std::min(made_ - 1, 30)), longest_pause));
  }

  void sleep(Seconds pause) const {
    const auto end = Clock::now() + pause;
    for (Seconds left = pause; left.count() > 0; left = end - Clock::now()) {
      std::this_thread::sleep_for(std::min(left, Seconds(0.1)));
      poll();
    }
  }

  std::string describe(const Mishap& mishap) const {
    if (mishap.kind == Mishap::Kind::unreachable)
      return "cannot reach " + url_.origin() + ": " + reply_.quote(mishap.text);
    if (mishap.kind != Mishap::Kind::none)
      return "a request to " + url_.origin() + " failed: " + reply_.quote(mishap.text);
    const std::string said = reply_.quote(reply_.body);
    return reply_.summary() + (reply_.status == 429 ? " (too many requests)" : "") + (said.empty() ? "" : ": " + said);
  }

  std::string advice() const { return client_.settings_.if_unreachable; }

  [[noreturn]] void give_up(const std::string& cause, const std::string& works) const {
    const std::lock_guard lock(shared_.mutex);
    // A call that had only one attempt is a consequence, and must not stop whatever cleans up.
    if (allowed_ == client_.attempts_) {
      shared_.last_failure.emplace(call_.failure, Explanation{.cause = cause, .works = works});
      shared_.failing_until = Clock::now() + client_.timeout_;
      ++shared_.failures;
    }
    throw Error(call_.failure, {.cause = cause, .works = works});
  }

  const Client& client_;
  Shared& shared_;
  const Call& call_;
  /// Of a download, what has not come yet.
  ByteRange rest_;
  const Accept* accept_;
  bool is_accepted_ = false;
  int earlier_failures_ = 0;
  int allowed_ = 0;
  int made_ = 0;
  int changes_ = 0;
  int silences_ = 0;
  Seconds asked_pauses_{0};
  Url url_;
  Reply reply_;
};

Client::Client(Settings settings)
    : settings_(std::move(settings)),
      trust_(find_trust(settings_.ca_variables, settings_.ca_file)),
      attempts_(static_cast<int>(number_from_environment("SHARDWRIGHT_HTTP_ATTEMPTS",
                                                         settings_.attempts > 0 ? settings_.attempts : default_attempts,
                                                         1, "a count, such as 10"))),
      timeout_(
          std::llround(1000 * number_from_environment("SHARDWRIGHT_HTTP_TIMEOUT", 30, 0.001, "seconds, such as 30"))) {}

Client::~Client() = default;

Reply Client::send(const Call& call) const { return Attempts(*this, call).run(); }

Reply Client::download(const Call& call, const ByteRange& range, const Accept& accept) const {
  return range.out.empty() ? Reply{.status = 206} : Attempts(*this, call, range, &accept).run();
}

}  // namespace shardwright::http
