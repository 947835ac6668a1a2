#pragma once

#include <string>
#include <string_view>

#include "failure/collectives/call_log.hpp"

// The bytes of the records in a log of calls. docs/formats.md describes them.
namespace rankwise::failure {

std::string encode(const CallLogOwner& owner);
std::string encode(const Call& call);
std::string encode(const Blocked& blocked);
std::string encode(const Completion& completion);
std::string encode(const Incident& incident);

/// These throw Error for bytes that `encode` cannot have made.
CallLogOwner decode_owner(std::string_view record);
Happening decode_happening(std::string_view record);

}  // namespace rankwise::failure
