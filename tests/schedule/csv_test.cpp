#include <doctest/doctest.h>

#include "actorpp/schedule.hpp"
#include "tests/support/scratch.hpp"

namespace actorpp {
namespace {

using doctest::Contains;
using namespace std::string_view_literals;

Schedule read(std::string_view text) {
  const testing::Scratch scratch;
  return read_schedule_csv(scratch.write("order.csv", text));
}

TEST_CASE("a schedule written as a .csv reads back the same") {
  for (const char* name : {"gpipe", "interleaved", "zb-h2", "zbv"}) {
    const Schedule schedule = make_schedule(name, {.stages = 3, .chunks = 11});
    std::string text;
    for (const auto& actions : schedule.actions) {
      for (const Action& action : actions) text += to_string(action) + ",";
      text += '\n';
    }
    const Schedule again = read(text);
    CHECK(again.chunks == 11);
    CHECK(again.stage_of_piece == schedule.stage_of_piece);
    CHECK(again.actions == schedule.actions);
  }
}

TEST_CASE("a .csv may be saved or typed in the usual ways") {
  const Schedule clean = make_schedule("1f1b", {.stages = 2, .chunks = 2});
  for (const char* text : {
           "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1",
           "\xEF\xBB\xBF"
           "0F0,0F1,,,0B0,,0B1\r\n,1F0,1B0,1F1,1B1,,\r\n,,,,,,\r\n",
           "\n0f0, 0f1, 0b0, 0b1\n\n\"1F0\",\"1B0\",\t1F1 ,1B1\n\n",
           "0F0,(0F1;0B0)OVERLAP_F_B,0B1\n1F0,1B0,1F1,1B1\n",
       }) {
    CHECK(read(text).actions == clean.actions);
  }
}

TEST_CASE("a bad .csv is refused by file, row and column") {
  const auto check = [](std::string_view text, const char* expected) {
    CHECK_THROWS_WITH_AS(read(text), Contains(expected), InputError);
  };
  check("0F0,0B0\n\n1F0,,1X0", "order.csv: row 3, column 3: \"1X0\" is not an action");
  check("0F0,0SEND_F0,0B0", "format=\"compute_only\"");
  check("0F0;0B0", "put commas between");
  check("0F0,0B0\r1F0,1B0", "LF or CRLF");
  check("\xFF\xFE\x30\0F\0\x30\0"sv, "UTF-8");
  check("0F99999999999", "is not an action");
  check("0F2147483647", "is not an action");
  check("0F70000", "chunks is 70001");
  check("0F-1", "is not an action");
  check(" \n", "no actions");
  check("1F0,1B0", "piece 0 is missing");
  check("0F0,0B0\n,1F0,1F0,1B0", "order.csv: row 2 (stage 1), column 3: 1F0 is repeated");
  check("0F0,0I0\n1F0,1B0", "row 1 (stage 0): 0W0 is missing");
  check("0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1", "row 2 (stage 1), column 2: stuck at 1F1");
}

TEST_CASE("a .csv must be the size that was asked for") {
  const testing::Scratch scratch;
  const std::string file = scratch.write("v.CSV", "0F0,2F0,2B0,0B0\n1F0,1B0\n");
  CHECK(make_schedule(file, {.stages = 2}).stage_of_piece == std::vector{0, 1, 0});
  CHECK(piece_placements(file, 2).at(0) == std::vector{0, 1, 0});
  CHECK_THROWS_WITH(make_schedule(file, {.stages = 3}), Contains("set stages = 2"));
  CHECK_THROWS_WITH(make_schedule(file, {.stages = 2, .chunks = 4}), Contains("set chunks = 1"));
  CHECK_THROWS_WITH(make_schedule(file, {.stages = 2, .virtual_stages = 2}), Contains("3 pieces"));
  CHECK_THROWS_WITH(make_schedule(file + ".csv", {}), Contains("No such file"));
  CHECK_THROWS_WITH(read_schedule_csv(scratch.path()), Contains("Is a directory"));
}

}  // namespace
}  // namespace actorpp
