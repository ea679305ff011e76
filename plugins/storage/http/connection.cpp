#include "connection.hpp"

#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <shardwright/error.hpp>
#include <shardwright/text.hpp>

#include "environment.hpp"

namespace shardwright::http {
namespace {

constexpr long buffer_bytes = 256 << 10;
constexpr std::size_t max_header_bytes = 256 << 10;
/// A download that brings less within a time-out has stalled.
constexpr std::int64_t least_download_bytes = 1024;

CURLM* new_multi() {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started != CURLE_OK) throw Error("cannot start libcurl", {.cause = curl_easy_strerror(started)});
  return curl_multi_init();
}

const char* or_null(const std::string& text) { return text.empty() ? nullptr : text.c_str(); }

std::string trimmed(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return std::string(text.substr(first, text.find_last_not_of(" \t\r\n") + 1 - first));
}

/// What libcurl's callbacks share during one exchange.
class Transfer {
 public:
  Transfer(CURLM* multi, CURL* easy, const Exchange& exchange, Reply& reply)
      : multi_(multi), easy_(easy), exchange_(exchange), request_(exchange.request), reply_(reply) {}
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  ~Transfer() {
    curl_multi_remove_handle(multi_, easy_);
    curl_easy_reset(easy_);
    curl_slist_free_all(headers_);
  }

  Mishap run() {
    set_route();
    set_message();
    set_callbacks();
    require_ok(curl_multi_add_handle(multi_, easy_));
    for (int running = 1;;) {
      require_ok(curl_multi_perform(multi_, &running));
      if (running == 0) break;
      exchange_.poll();
      if (has_stalled()) return {Mishap::Kind::silent, "it timed out: the server has gone silent"};
      require_ok(curl_multi_poll(multi_, nullptr, 0, 100, nullptr));
    }
    if (thrown_) std::rethrow_exception(thrown_);
    int left = 0;
    const CURLMsg* end = curl_multi_info_read(multi_, &left);
    return mishap_of(end != nullptr ? end->data.result : CURLE_RECV_ERROR);
  }

 private:
  using Clock = std::chrono::steady_clock;

  static void require_ok(CURLMcode code) {
    if (code != CURLM_OK) throw Error("libcurl has failed", {.cause = curl_multi_strerror(code)});
  }

  template <class Value>
  void set(CURLoption option, Value value) {
    if (const CURLcode code = curl_easy_setopt(easy_, option, value); code != CURLE_OK)
      throw Error("libcurl refuses an option", {.cause = curl_easy_strerror(code)});
  }

  void set_route() {
    set(CURLOPT_URL, exchange_.url.with_user().c_str());
    set(CURLOPT_PATH_AS_IS, 1L);
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
    set(CURLOPT_CONNECTTIMEOUT_MS, static_cast<long>(exchange_.connect_timeout.count()));
    set(CURLOPT_BUFFERSIZE, buffer_bytes);
    set(CURLOPT_UPLOAD_BUFFERSIZE, buffer_bytes);
    set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    for (const CURLoption option : {CURLOPT_CAINFO, CURLOPT_PROXY_CAINFO}) set(option, or_null(exchange_.trust.file));
    for (const CURLoption option : {CURLOPT_CAPATH, CURLOPT_PROXY_CAPATH}) set(option, or_null(exchange_.trust.folder));
    // libcurl reads the other proxy variables itself, but this one only in lower case.
    if (exchange_.url.scheme == "http" && environment("http_proxy").empty())
      set(CURLOPT_PROXY, or_null(environment("HTTP_PROXY")));
  }

  void add_line(const std::string& line) {
    curl_slist* longer = curl_slist_append(headers_, line.c_str());
    if (longer == nullptr) throw std::bad_alloc();
    headers_ = longer;
  }

  void set_message() {
    std::vector<std::string> given;
    for (const Headers* headers : {&request_.headers, &request_.credentials}) {
      for (const auto& [name, value] : *headers) {
        if (value.find_first_of(std::string_view("\r\n\0", 3)) != std::string::npos)
          throw Error("cannot send the header " + name, {.cause = "its value has a line break"});
        add_line(value.empty() ? name + ";" : name + ": " + value);
        given.push_back(lower(name));
      }
    }
    // A name with no value takes away what libcurl would add.
    for (const std::string_view line :
         {"Accept-Encoding: identity", "User-Agent: shardwright", "Content-Type:", "Expect:"}) {
      if (!contains(given, lower(line.substr(0, line.find(':'))))) add_line(std::string(line));
    }
    set(CURLOPT_HTTPHEADER, headers_);
    set(CURLOPT_CUSTOMREQUEST, request_.method.c_str());
    if (request_.method == "HEAD") set(CURLOPT_NOBODY, 1L);
    if (request_.method == "PUT" || request_.method == "POST" || !request_.body.empty()) {
      set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request_.body.size()));
      set(CURLOPT_POSTFIELDS, request_.body.empty() ? "" : reinterpret_cast<const char*>(request_.body.data()));
    }
  }

  void set_callbacks() {
    set(CURLOPT_ERRORBUFFER, error_.data());
    set(CURLOPT_HEADERFUNCTION, &receive<&Transfer::take_header>);
    set(CURLOPT_WRITEFUNCTION, &receive<&Transfer::take_body>);
    set(CURLOPT_OPENSOCKETFUNCTION, &open_socket);
    set(CURLOPT_PREREQFUNCTION, &before_request);
    for (const CURLoption option : {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_OPENSOCKETDATA, CURLOPT_PREREQDATA})
      set(option, this);
  }

  /// No exception may pass through libcurl.
  template <bool (Transfer::*take)(std::string_view)>
  static std::size_t receive(char* bytes, std::size_t /*one*/, std::size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    try {
      transfer.received_bytes_ += static_cast<std::int64_t>(size);
      return (transfer.*take)({bytes, size}) ? size : 0;
    } catch (...) {
      transfer.thrown_ = std::current_exception();
      return 0;
    }
  }

  bool take_header(std::string_view line) {
    header_bytes_ += line.size();
    if (header_bytes_ > max_header_bytes) return false;
    if (line.starts_with("HTTP/")) {
      long status = 0;
      curl_easy_getinfo(easy_, CURLINFO_RESPONSE_CODE, &status);
      reply_.status = static_cast<int>(status);
      reply_.headers.clear();
    } else if (const std::size_t colon = line.find(':'); colon != std::string_view::npos) {
      reply_.headers.emplace_back(lower(line.substr(0, colon)), trimmed(line.substr(colon + 1)));
    }
    return true;
  }

  bool take_body(std::string_view bytes) {
    has_enough_ = !exchange_.take(bytes);
    return !has_enough_;
  }

  /// Only here is it known what a name has resolved to.
  static curl_socket_t open_socket(void* self, curlsocktype /*purpose*/, curl_sockaddr* address) {
    std::array<char, NI_MAXHOST> host{};
    if (getnameinfo(&address->addr, address->addrlen, host.data(), NI_MAXHOST, nullptr, 0, NI_NUMERICHOST) != 0)
      return CURL_SOCKET_BAD;
    if (!is_metadata_address(host.data()))
      return socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
    static_cast<Transfer*>(self)->is_forbidden_ = true;
    return CURL_SOCKET_BAD;
  }

  /// libcurl sends a request again if a reused connection closes. Whoever writes must know of a second attempt.
  static int before_request(void* self, char* /*ip*/, char* /*own_ip*/, int /*port*/, int /*own_port*/) {
    auto& transfer = *static_cast<Transfer*>(self);
    transfer.last_sign_of_life_ = Clock::now();
    const bool only_reads = transfer.request_.method == "GET" || transfer.request_.method == "HEAD";
    return ++transfer.requests_ == 1 || only_reads ? CURL_PREREQFUNC_OK : CURL_PREREQFUNC_ABORT;
  }

  bool has_stalled() {
    curl_off_t sent_bytes = 0;
    curl_easy_getinfo(easy_, CURLINFO_SIZE_UPLOAD_T, &sent_bytes);
    // A server that is joining an upload's parts sends only a space now and then.
    if (sent_bytes + received_bytes_ - seen_bytes_ >= (request_.method == "GET" ? least_download_bytes : 1)) {
      seen_bytes_ = sent_bytes + received_bytes_;
      last_sign_of_life_ = Clock::now();
    }
    return requests_ > 0 && Clock::now() - last_sign_of_life_ > exchange_.silence_timeout;
  }

  Mishap mishap_of(CURLcode code) const {
    if (code == CURLE_OK || has_enough_) return {};
    if (is_forbidden_ && requests_ == 0) return {Mishap::Kind::forbidden};
    if (code == CURLE_ABORTED_BY_CALLBACK) return {Mishap::Kind::broken, "the connection closed without a reply"};
    if (code == CURLE_PARTIAL_FILE) return {Mishap::Kind::broken, "the reply was cut off"};
    // libcurl quotes a proxy's address whole, password and all.
    const std::string detail = error_.data();
    const std::string text = detail.empty() || contains(detail, '@') ? curl_easy_strerror(code) : detail;
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
      return {Mishap::Kind::untrusted, text};
    return {requests_ == 0 ? Mishap::Kind::unreachable : Mishap::Kind::broken, text};
  }

  CURLM* multi_;
  CURL* easy_;
  const Exchange& exchange_;
  const Request& request_;
  Reply& reply_;
  curl_slist* headers_ = nullptr;
  std::array<char, CURL_ERROR_SIZE> error_{};
  std::exception_ptr thrown_;
  int requests_ = 0;
  std::size_t header_bytes_ = 0;
  std::int64_t received_bytes_ = 0;
  std::int64_t seen_bytes_ = 0;
  Clock::time_point last_sign_of_life_;
  bool has_enough_ = false;
  bool is_forbidden_ = false;
};

}  // namespace

Connection::Connection() : multi_(new_multi(), curl_multi_cleanup), easy_(curl_easy_init(), curl_easy_cleanup) {
  if (!multi_ || !easy_) throw std::bad_alloc();
}

Mishap Connection::perform(const Exchange& exchange, Reply& reply) {
  // Through a proxy, the socket would not tell.
  if (is_metadata_address(exchange.url.host)) return {Mishap::Kind::forbidden};
  return Transfer(multi_.get(), easy_.get(), exchange, reply).run();
}

}  // namespace shardwright::http
