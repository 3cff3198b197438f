#include "actorpp/front_end.hpp"

#include <fmt/format.h>

#include "comm/mpi_calls.hpp"
#include "commands/built_with.hpp"
#include "device/failure.hpp"
#include "report/metrics.hpp"

namespace actorpp {

Versions versions() {
  // CAF and NCCL both write 2.28.9 as 22809.
  const auto dotted = [](int code) {
    return code == 0 ? "" : fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
  };
  return {ACTORPP_VERSION, ACTORPP_LIBTORCH_VERSION, dotted(ACTORPP_CAF_VERSION), mpi_version(),
          dotted(ACTORPP_NCCL_VERSION)};
}

std::string error_text(const std::exception& error) { return text_of(error); }

void describe_errors_with(std::optional<std::string> (*describe)(const std::exception&)) {
  error_describer = describe;
}

std::string event_json(const Event& event) { return report::event_line(event); }

}  // namespace actorpp
