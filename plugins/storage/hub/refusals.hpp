// Why the Hub refuses a request, and what to do about it.
#pragma once

#include <shardwright/error.hpp>

#include "../http/message.hpp"
#include "account.hpp"
#include "address.hpp"

namespace shardwright::hub {

/// `is_listed` if the request was for a file that the listing has.
Explanation explain(const http::Reply& reply, const Address& address, const Account& account, bool is_listed);

}  // namespace shardwright::hub
