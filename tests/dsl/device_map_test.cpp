#include "dsl/settings.hpp"
#include "tests/dsl/refused.hpp"

namespace actorpp {
namespace {

using testing::check_refused;

std::string with_map(const std::string& map) { return "[pipeline]\ndevice_map = " + map + "\n"; }

TEST_CASE("a map of ranges sets the stages and layers, in model order") {
  const Topology topology = Topology::parse(with_map("'0: 3-12, 2:0-3,1:12-12'"), "t.toml");
  CHECK(topology.pipeline.stages == 3);
  CHECK(topology.pipeline.ordinals == std::vector{2, 0, 1});
  CHECK(std::get<std::vector<int>>(topology.pipeline.layers) == std::vector{3, 9, 0});
  CHECK(topology.origins.at("pipeline.layers") == "t.toml:2");
  CHECK(value_text(topology, "pipeline.device_map") == "\"2:0-3,0:3-12,1:12-12\"");
  CHECK(differing_keys(topology, Topology::parse(topology.to_toml(), "t.toml")).empty());
}

TEST_CASE("a gap or an overlap is refused with a map that has none") {
  check_refused(with_map("'0:0-3,1:4-12'"), {"t.toml:2", "gap: block 3 is", "\"0:0-3,1:3-12\""});
  check_refused(with_map("'0:2-3,1:3-12'"), {"gap: blocks 0 to 1 are", "\"0:0-3,1:3-12\""});
  check_refused(with_map("'0:0-5,1:3-12'"), {"overlap: blocks 3 to 4", "\"0:0-5,1:5-12\""});
  check_refused(with_map("'0:0-3,0:3-12'"), {"device 0 appears twice"});
}

TEST_CASE("a map that cannot be read is refused") {
  for (const std::string map : {"0", "0:3", "0:3-1", "a:0-3", "0:0-3,,1:3-4", "-1:0-3", ",",
                                "0:0-99999999999", "0:0-3;1:3-4", "balanced"}) {
    check_refused(with_map("'" + map + "'"), {"t.toml:2", "DEVICE:FIRST-END"});
  }
  std::string many;
  for (int stage = 0; stage <= max_stages; ++stage) many += std::to_string(stage) + ":0-0,";
  check_refused(with_map("'" + many + "'"), {"4096 stages"});
  check_refused(with_map("['gpu0']"), {"\"cuda:N\""});
  check_refused(with_map("[0, 1]"), {"[\"cuda:0\", \"cuda:1\"]"});
  check_refused(with_map("[]"), {"a device for each worker"});
}

TEST_CASE("a map must agree with the other keys") {
  const std::string ranges = with_map("'0:0-3,1:3-12'");
  check_refused(ranges + "stages = 3", {"t.toml:2", "stages = 2", "pipeline.stages (t.toml:3)"});
  check_refused(ranges, {"layers = [3, 9]", "pipeline.layers (--set)"}, {"pipeline.layers=even"});
  check_refused(ranges + "virtual_stages = 3", {"pipeline.virtual_stages"});
  check_refused(with_map("['cuda:0']") + "device = 'cpu'", {"pipeline.device (t.toml:3)"});
  CHECK(Topology::parse(ranges + "stages = 2\nlayers = [3, 9]", "t").pipeline.stages == 2);
}

TEST_CASE("a list of devices is kept in one spelling") {
  CHECK(Topology::parse(with_map("['CUDA:01', 'cpu']"), "t").pipeline.devices ==
        std::vector<std::string>{"cuda:1", "cpu"});
}

}  // namespace
}  // namespace actorpp
