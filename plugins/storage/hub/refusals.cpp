#include "refusals.hpp"

#include <shardwright/text.hpp>

namespace shardwright::hub {

Explanation explain(const http::Reply& reply, const Address& address, const Account& account, bool is_listed) {
  const std::string code = reply.header("x-error-code");
  const std::string message = reply.header("x-error-message");
  const std::string said = reply.quote(message.empty() ? reply.body : message);
  const std::string answer = reply.summary() + (said.empty() ? "" : ": " + said);
  const std::string page = account.endpoint.string() + address.page();
  const std::string token =
      account.token.empty() ? account.token_source : "the token came from " + account.token_source;
  const std::string log_in = "`hf auth login`, or a token in HF_TOKEN";
  const auto because = [&](const std::string& why) { return why + "; " + token + "\n         " + answer; };

  if (code == "RevisionNotFound") {
    return {.cause = address.id + " has no such revision: " + (address.revision.empty() ? "main" : address.revision),
            .works = "a branch, tag or commit that " + page + " shows; a slash in a branch's name is typed as %2F"};
  }
  if (code == "GatedRepo") {
    return {.cause = because("the model is gated"),
            .works = "ask for access at " + page + ", and give that account's token: " + log_in};
  }
  if (reply.status == 401 && !account.token.empty() && lower(message).find("invalid credentials") != std::string::npos)
    return {.cause = because("the token is wrong or has expired"), .works = "a new one: " + log_in};
  if (code.empty() && reply.status == 404 && !is_listed && !address.revision.empty()) {
    // A mirror may not say which.
    return {.cause = because("the repository does not exist, is private, or has no such revision: " + address.revision),
            .works = "check the name and the revision at " + page + "; a private one needs a token: " + log_in};
  }
  if (code == "RepoNotFound" || reply.status == 401 || (reply.status == 404 && !is_listed)) {
    // The Hub does not tell a stranger which.
    return {.cause = because("the repository was not found: it does not exist, or it is private"),
            .works = "check the name at " + page + "; a private one needs a token that may read it: " + log_in};
  }
  if (reply.status == 403) {
    return {.cause = because("access is denied"),
            .works = "see " + page + ", and give a token that may read it, and gated repositories: " + log_in};
  }
  return {.cause = answer, .works = "see " + page + ", and check HF_ENDPOINT"};
}

}  // namespace shardwright::hub
