#include "data/part.hpp"

#include <nlohmann/json.hpp>

namespace actorpp::data {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Contents, count, token_bytes, index_offset, hash)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Part, file, file_bytes, cached, contents, end_of_turn_tokens)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RecordCounts, records, cut, dropped, unscored)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PreparedSource, parts, weight, packs)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Prepared, sources, counts)

std::string to_text(const Prepared& prepared) { return nlohmann::json(prepared).dump(); }

Prepared prepared_from_text(const std::string& text) { return nlohmann::json::parse(text); }

std::string to_text(const Part& part) { return nlohmann::json(part).dump(); }

Part part_from_text(const std::string& text) { return nlohmann::json::parse(text); }

}  // namespace actorpp::data
