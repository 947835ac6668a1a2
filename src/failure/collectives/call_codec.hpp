#pragma once

#include <string>
#include <string_view>

#include "failure/collectives/call_log.hpp"

// Encodes and decodes the records of a call log. The manual's page on formats describes the bytes.
namespace rankwise::failure {

std::string encode(const CallLogOwner& owner);
std::string encode(const Call& call);
std::string encode(const Blocked& blocked);
std::string encode(const Completion& completion);
std::string encode(const Incident& incident);

/// Both decoders throw Error for bytes that `encode` cannot have made.
CallLogOwner decode_owner(std::string_view record);
CallEvent decode_event(std::string_view record);

}  // namespace rankwise::failure
