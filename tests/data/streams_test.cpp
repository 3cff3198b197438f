#include "data/hub.hpp"
#include "data/part.hpp"
#include "tests/data/fixture.hpp"
#include "tests/support/tensor_test.hpp"

namespace actorpp::testing {
namespace {

template <class Plain>
std::string packed(const std::vector<Plain>& values) {
  return std::string(data::bytes_of(values.data(), values.size()));
}

/// The index of two sequences, the first of 3 tokens.
std::string megatron_index(char type, int64_t token_bytes, int32_t second_length = 6) {
  return std::string("MMIDIDX\0\0", 9) + packed<uint64_t>({1}) + type + packed<uint64_t>({2, 3}) +
         packed<int32_t>({3, second_length}) + packed<int64_t>({0, 3 * token_bytes, 0, 1, 2});
}

TEST_CASE_FIXTURE(DataFixture, "text is cut into windows, and the remainder dropped") {
  use("a.txt", "abcdéfghi");
  const Values values = epoch();
  CHECK(ids_of(values, "tokens") == ids_of("abcdéfg"));
  CHECK(ids_of(values, "targets") == Ids{'b', 'c', 'd', -100, 0xA9, 'f', 'g', -100});
  CHECK(open().scored_tokens({0, 2}) == 6);
}

TEST_CASE_FIXTURE(DataFixture, "a byte order mark and CRLF leave the clean text") {
  // The last CRLF straddles two blocks of the reader.
  const std::string filler((1 << 20) - 10, 'x');
  use("clean.txt", "a\n\nb" + filler + "\nc\rdefg");
  const Ids clean = ids_of(epoch(), "tokens");
  const std::string fingerprint = open().fingerprint();
  use("SAVED.TXT", "\xEF\xBB\xBF" + ("a\r\n\r\nb" + filler) + "\r\nc\rdefg");
  CHECK(ids_of(epoch(), "tokens") == clean);
  CHECK(open().fingerprint() == fingerprint);
  topology.data.seq_len = 5;
  CHECK(open().fingerprint() != fingerprint);
}

TEST_CASE_FIXTURE(DataFixture, "neighbouring text files read as one, however many there are") {
  std::string joined;
  for (int file = 0; file < 200; ++file) {
    const std::string text = std::to_string(100 + file);
    topology.data.train.push_back(scratch.write(text + ".md", text));
    joined += text;
  }
  topology.data.train.push_back(scratch.write("a.jsonl", R"({"text": "ab"} {"text": "c"})"));
  topology.data.train.push_back(scratch.write("last.txt", "vwxyz"));
  CHECK(ids_of(epoch(), "tokens") == ids_of(joined + "abcvwxy"));
}

TEST_CASE_FIXTURE(DataFixture, "records under a text file's name are pointed out") {
  use("a.jsonl.txt", R"({"text": "abc"})");
  prepare();
  CHECK_SAYS(notes, "is read as plain text");
}

TEST_CASE_FIXTURE(DataFixture, "text that cannot be trained on is refused") {
  CHECK_SAYS(refused("a.txt", "abc"), "a.txt: has 3 tokens, fewer than one window");
  CHECK_SAYS(refused("a.txt", ""), "a.txt: is empty");
  CHECK_SAYS(refused("a.jsonl.GZ", "abcdefgh"), "cannot read it as gzip");
  CHECK_SAYS(refused("a.ZIP", "abcdefgh"), ".zip files are not read");
  topology.data.train = {scratch.path() / "absent.txt"};
  CHECK_SAYS(refusal([&] { prepare(); }), "absent.txt does not exist");
  topology.data.train = {scratch.path() / "empty"};
  std::filesystem::create_directory(scratch.path() / "empty");
  CHECK_SAYS(refusal([&] { prepare(); }), "this folder has no data files");
  model.vocab_size = 100;
  CHECK_SAYS(refused("a.txt", "abcd"), "256 tokens, more than the model's vocabulary of 100");
  topology.model.source = scratch.path();
  CHECK_SAYS(refused("a.txt", "abcd"), "has no tokenizer");
}

TEST_CASE_FIXTURE(DataFixture, "Megatron files are windows, by either name or by their prefix") {
  model.vocab_size = 50000;
  scratch.write("a.bin", packed<uint16_t>({1, 2, 3, 4, 40000, 6, 7, 8, 9}));
  scratch.write("a.idx", megatron_index(8, 2));
  scratch.write("B.BIN", packed<int32_t>({1, 2, 3, 4, 40000, 6, 7, 8, 9}));
  scratch.write("B.IDX", megatron_index(4, 4));
  for (const char* name : {"a.bin", "a.idx", "a", "B.BIN", "B"}) {
    topology.data.train = {scratch.path() / name};
    CHECK(ids_of(epoch(), "tokens") == Ids{1, 2, 3, 4, 40000, 6, 7, 8});
  }
}

TEST_CASE_FIXTURE(DataFixture, "damaged Megatron files are refused") {
  const std::string tokens = packed<int32_t>({1, 2, 3, 4, 5, 6, 7, 8, 9});
  const std::string index = megatron_index(4, 4);
  CHECK_SAYS(refused("a.bin", tokens), "needs a.idx");
  CHECK_SAYS(refused("a.idx", index.substr(0, 20)), "a.idx: is cut off");
  CHECK_SAYS(refused("a.idx", index.substr(0, index.size() - 1)), "a.idx: is cut off");
  CHECK_SAYS(refused("a.idx", "X" + index), "is not a Megatron index");
  CHECK_SAYS(refused("a.idx", megatron_index(7, 4)), "not an integer type");
  CHECK_SAYS(refused("a.idx", megatron_index(4, 2)), "sequence 1 does not follow");
  scratch.write("a.idx", index);
  CHECK_SAYS(refused("a.bin", tokens.substr(4)), "a.bin: has 32 bytes, but a.idx describes 36");
  CHECK_SAYS(refused("a.bin", tokens.substr(4) + packed<int32_t>({256})), "256 at position 8");
  CHECK_SAYS(refused("a.bin", packed<int32_t>({-1}) + tokens.substr(4)), "-1 at position 0");

  std::vector<uint16_t> several_blocks(600003);
  several_blocks[600001] = 300;
  scratch.write("a.idx", megatron_index(8, 2, 600000));
  CHECK_SAYS(refused("a.bin", packed(several_blocks)), "300 at position 600001");
}

TEST_CASE("bytes decode to valid UTF-8") {
  const TextCodec bytes({});
  CHECK(bytes.decode(bytes.encode("é \"語\"\n")) == "é \"語\"\n");
  CHECK(bytes.decode({'a', 0xC3, 'b', 300}) == "a\uFFFDb\uFFFD");
}

}  // namespace
}  // namespace actorpp::testing
