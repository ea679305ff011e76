#include "refusal.hpp"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <array>
#include <shardwright/text.hpp>

namespace shardwright::s3 {
namespace {

std::string code_of_status(int status) {
  switch (status) {
    case 403:
      return "AccessDenied";
    case 404:
      return "NoSuchKey";
    case 412:
      return "PreconditionFailed";
    case 501:
      return "NotImplemented";
    default:
      return "";
  }
}

/// The right that a policy must give.
std::string action_of(const Request& request) {
  if (request.query.contains("list-type")) return "s3:ListBucket";
  if (request.method == "DELETE" && request.query.contains("uploadId")) return "s3:AbortMultipartUpload";
  if (request.method == "DELETE" || request.query.contains("delete")) return "s3:DeleteObject";
  if (request.method == "PUT" || request.method == "POST") return "s3:PutObject";
  if (request.query.contains("uploads")) return "s3:ListBucketMultipartUploads";
  return request.query.contains("uploadId") ? "s3:ListMultipartUploadParts" : "s3:GetObject";
}

class Explainer {
 public:
  Explainer(const http::Reply& reply, const Request& request, const Settings& settings, const Keys& keys)
      : reply_(reply),
        request_(request),
        settings_(settings),
        keys_(keys),
        refusal_(refusal_in(reply, request).value_or(Refusal{})) {}

  Explanation explain() const {
    if (is_wrong_region(reply_, refusal_)) return wrong_region();
    if (reply_.is_redirect()) return redirected();
    if (is("InvalidAccessKeyId")) return unknown_key();
    if (is("SignatureDoesNotMatch"))
      return about_keys("the secret key does not belong to the key id", "the secret that was issued with that id");
    if (is("ExpiredToken") || is("TokenRefreshRequired")) return about_keys("the session token has expired", renewing);
    if (is("InvalidToken") || is("InvalidTokenId") || is("InvalidSecurity"))
      return about_keys("the session token is not valid", "the AWS_SESSION_TOKEN that was issued with these keys");
    if (is("RequestTimeTooSkewed")) return skewed_clock();
    if (is("NoSuchBucket")) return missing_bucket();
    if (is("InvalidObjectState")) return archived();
    if (reply_.status == 401 || reply_.status == 403 || is("AccessDenied")) return denied();
    return {.cause = said(), .works = reply_.body.empty() || !refusal_.code.empty() ? "" : other_endpoint};
  }

 private:
  static constexpr const char* renewing =
      "new credentials in AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN; or in a profile, which a "
      "running job reads again";
  static constexpr const char* other_endpoint = "AWS_ENDPOINT_URL set to the address of the bucket's S3 server";

  bool is(std::string_view code) const { return refusal_.code == code; }

  std::string said() const {
    std::string text = reply_.summary();
    if (!refusal_.code.empty()) text += ' ' + reply_.quote(refusal_.code);
    if (!refusal_.message.empty()) text += ": " + reply_.quote(refusal_.message);
    return text;
  }

  std::string because(const std::string& cause) const { return fmt::format("{} ({})", cause, said()); }

  Explanation about_keys(const std::string& cause, const std::string& works) const {
    return {.where = keys_.origin, .cause = because(cause), .works = works};
  }

  Explanation unknown_key() const {
    std::string works = "another key in AWS_ACCESS_KEY_ID, or another AWS_PROFILE";
    // So AWS marks temporary keys.
    if (keys_.id.starts_with("ASIA") && keys_.token.empty())
      works = "AWS_SESSION_TOKEN too, since the key is temporary";
    if (!settings_.endpoint) works += "; or AWS_ENDPOINT_URL, if the bucket is not at AWS";
    return about_keys("the server does not know the access key", works);
  }

  Explanation wrong_region() const {
    if (refusal_.region.empty() || refusal_.region == settings_.region) {
      const std::string region = refusal_.region.empty() ? "the bucket's region" : refusal_.region;
      return {.where = settings_.endpoint ? settings_.endpoint_origin : settings_.region_origin,
              .cause = because("this is the wrong region or endpoint for the bucket"),
              .works = fmt::format("AWS_REGION set to {}, and any AWS_ENDPOINT_URL to a server there", region)};
    }
    return {.where = settings_.region_origin,
            .cause = because(fmt::format("the bucket is in the region {}, not {}", refusal_.region, settings_.region)),
            .works = "AWS_REGION=" + refusal_.region};
  }

  Explanation redirected() const {
    const auto target = http::parse_url(reply_.header("location"), reply_.url);
    return {.where = settings_.endpoint_origin,
            .cause = because(fmt::format("the server redirects to {}, and keys go only to the endpoint",
                                         target ? reply_.quote(target->origin()) : "another address")),
            .works = other_endpoint};
  }

  Explanation skewed_clock() const {
    const std::string theirs = reply_.quote(reply_.header("date"));
    return {.cause = because(fmt::format("this machine's clock says {:%d %b %Y %H:%M:%S} GMT, and the server's {}",
                                         fmt::gmtime(std::time(nullptr)), theirs.empty() ? "differs" : theirs)),
            .works = "set the clock, since a signature holds for only 15 minutes"};
  }

  Explanation missing_bucket() const {
    return {.cause = because(fmt::format("there is no bucket `{}`", request_.place.bucket)),
            .works = fmt::format("another bucket; `aws s3 mb s3://{}` to make it; or AWS_ENDPOINT_URL, if it is on "
                                 "another server",
                                 request_.place.bucket)};
  }

  Explanation archived() const {
    return {.cause = because("the object is archived"),
            .works = "restore it with `aws s3api restore-object`, and run this again once that is done"};
  }

  Explanation denied() const {
    if (keys_.id.empty()) {
      return {.cause = because(fmt::format(
                  "access is denied, and the request was not signed, since no credentials are in {}", keys_.origin)),
              .works =
                  "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; for the role of an instance or a "
                  "container, run this first: " +
                  exporting_command("default")};
    }
    return about_keys(
        "access is denied",
        fmt::format("credentials whose policy allows {} there, in AWS_ACCESS_KEY_ID or another AWS_PROFILE",
                    action_of(request_)));
  }

  const http::Reply& reply_;
  const Request& request_;
  const Settings& settings_;
  const Keys& keys_;
  Refusal refusal_;
};

}  // namespace

bool Refusal::may_pass() const {
  return contains(std::array{"InternalError", "ServiceUnavailable", "SlowDown", "Throttling", "ThrottlingException",
                             "RequestLimitExceeded", "RequestTimeout", "OperationAborted", "ConditionalRequestConflict",
                             "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"},
                  code);
}

std::optional<Refusal> refusal_in(const http::Reply& reply, const Request& request) {
  // A slow write sends its 200 before it knows how it ends. What a GET brings is data, whatever it says.
  const bool is_object = request.method == "GET" && request.query.empty();
  if (reply.is_success() && (is_object || reply.body.find("<Error") == std::string::npos)) return std::nullopt;
  pugi::xml_document document;
  document.load_buffer(reply.body.data(), reply.body.size());
  const pugi::xml_node error = document.child("Error");
  if (reply.is_success() && !error) return std::nullopt;
  Refusal refusal{error.child_value("Code"), error.child_value("Message"), reply.header("x-amz-bucket-region")};
  if (reply.body.empty()) refusal.code = code_of_status(reply.status);
  if (refusal.region.empty()) refusal.region = error.child_value("Region");
  if (!is_region(refusal.region) || reply.quote(refusal.region) != refusal.region) refusal.region.clear();
  return refusal;
}

std::string failure_of(const Request& request) {
  const auto prefix = request.query.find("prefix");
  const bool lists = request.place.key.empty() && prefix != request.query.end();
  return fmt::format("cannot {} {}", request.verb,
                     (lists ? Place{request.place.bucket, prefix->second} : request.place).string());
}

bool is_wrong_region(const http::Reply& reply, const Refusal& refusal) {
  if (refusal.code == "PermanentRedirect" || refusal.code == "IllegalLocationConstraintException") return true;
  if (refusal.code == "AuthorizationHeaderMalformed")
    return !refusal.region.empty() || refusal.message.find("region") != std::string::npos;
  return !refusal.region.empty() && (reply.is_redirect() || refusal.code == "InvalidRegion");
}

Error explained(const http::Reply& reply, const Request& request, const Settings& settings, const Keys& keys) {
  return Error(failure_of(request), Explainer(reply, request, settings, keys).explain());
}

}  // namespace shardwright::s3
