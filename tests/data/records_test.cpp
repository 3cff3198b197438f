#include <thread>

#include "tests/data/fixture.hpp"
#include "tests/support/tensor_test.hpp"

namespace actorpp::testing {
namespace {

const std::string first = R"({"input_ids": [1, 2, 3]})";
const std::string second = R"({"input_ids": [4, 5, 6, 7], "labels": [4, -100, 9, 7]})";

TEST_CASE_FIXTURE(DataFixture, "a decoder's labels are shifted, and its samples packed") {
  use("a.jsonl", first + "\n" + second + "\n" + R"({"input_ids": [8]})");
  const Values values = epoch();
  CHECK(ids_of(values, "tokens") == Ids{1, 2, 3, 4, 5, 6, 7, 8});
  CHECK(ids_of(values, "lengths") == Ids{3, 4, 1});
  CHECK(ids_of(values, "targets") == Ids{2, 3, -100, -100, 9, 7, -100, -100});
  CHECK(open().scored_tokens({1, 3}) == 4);
  CHECK_SAYS(notes, "1 of 3 samples have no scored token");
}

TEST_CASE_FIXTURE(DataFixture, "an encoder-decoder reads its labels shifted right") {
  model.encoder_decoder = true;
  model.decoder_start_token = 11;
  model.decoder_pad_token = 12;
  use("a.jsonl",
      R"({"input_ids": [1], "labels": [5, -100, 6]} {"prompt": "ab", "completion": "c"})");
  const Values values = epoch();
  CHECK(ids_of(values, "tokens") == Ids{1, 'a', 'b'});
  CHECK(ids_of(values, "decoder_tokens") == Ids{11, 5, 12, 11});
  CHECK(ids_of(values, "decoder_lengths") == Ids{3, 1});
  CHECK(ids_of(values, "targets") == Ids{5, -100, 6, 'c'});
  CHECK(open().scored_tokens({0, 2}) == 3);
  CHECK_SAYS(refused("a.jsonl", first), "a.jsonl:1: T5 takes only pairs");
  CHECK_SAYS(refused("a.jsonl", R"({"text": "abc"})"), "a.jsonl:1: T5 takes only pairs");
  CHECK_SAYS(refused("a.txt", "abcdefgh"), "a.txt: T5 takes only pairs");
}

TEST_CASE_FIXTURE(DataFixture, "records as people save them give the clean file's samples") {
  use("clean.jsonl", first + "\n" + second + "\n");
  const std::string clean = open().fingerprint();
  const std::string mark = "\xEF\xBB\xBF";
  for (const std::string& text :
       {first + "\r\n" + second + "\r\n", mark + first + "\n" + mark + second,
        "\n" + first + "\n\n  \n" + second + "\n\n",
        mark + "[\n" + first + ",\n" + second + "\n]\n",
        R"({"id": {"a": [1]}, "text": "x", "labels": null, "input_ids": [1, 2.0, 3]})" + second,
        R"({"input_ids": [1, 2, 3, 0, 0], "attention_mask": [1, 1, 1, 0, 0]})" + second}) {
    CAPTURE(text);
    use("SAVED.JSON", text);
    CHECK(open().fingerprint() == clean);
  }
  use("other.jsonl", second + "\n" + first);
  CHECK(open().fingerprint() != clean);
}

TEST_CASE_FIXTURE(DataFixture, "texts as bytes are cut at the right, aloud on a cache hit too") {
  topology.data.fields = {{"prompt", "q"}, {"completion", "a"}};
  use("a.jsonl", R"({"q": "é", "a": "xyz", "text": "extra"} {"text": ""} {"text": "hi"})");
  for (int run = 0; run < 2; ++run) {
    const Values values = epoch();
    CHECK(ids_of(values, "tokens") == ids_of("éxyhi"));
    CHECK(ids_of(values, "targets") == Ids{-100, 'x', 'y', -100, 'i', -100});
    CHECK_SAYS(notes, "1 of 2 samples are longer than data.seq_len = 4");
    CHECK_SAYS(notes, "1 of 3 records are empty");
  }
  topology.data.seq_len = 5;
  CHECK(ids_of(epoch(), "tokens") == ids_of("éxyzhi"));
}

TEST_CASE_FIXTURE(DataFixture, "the form and the fields that are left out are named") {
  topology.data.fields = {{"weight", ""}};
  use("a.jsonl", R"({"text": "[[{", "weight": 2, "instruction": "a", "output": "\\", "no": null})");
  for (int run = 0; run < 2; ++run) {
    CHECK(ids_of(epoch(), "tokens") == ids_of("[[{"));
    CHECK_SAYS(notes, R"(1 records are read as "text", without "instruction", "output")"
                      "\n");
  }
  use("a.jsonl", R"({"text": "\")" + std::string(1000, '[') + R"("})");
  CHECK(ids_of(epoch(), "tokens") == ids_of("\"[[["));
}

TEST_CASE_FIXTURE(DataFixture, "a bad record is refused by file and line") {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"input_ids": [1, 2)", "the file is cut off"},
      {"{\"input_ids\": [1,\n" + first + "\n" + first, "the record is not valid JSON"},
      {"{'text': 'a'}\n", "the record is not valid JSON"},
      {"{\"text\": \"caf\xE9 au lait\"}\n", "the record is not valid JSON: invalid string: ill-f"},
      {"hello", "expected a JSON object"},
      {"[" + first + ",", "the file is cut off: its array"},
      {R"({"input_ids": [1, 256]})", R"(token 256 in "input_ids" is outside the vocabulary)"},
      {R"({"input_ids": [-100]})", "token -100"},
      {R"({"input_ids": [4294967297]})", "token 4294967297"},
      {R"({"input_ids": [1], "labels": [-1]})", R"(token -1 in "labels")"},
      {R"({"input_ids": [1, 1.5]})", R"("input_ids" must hold only integers, but item 2 is 1.5)"},
      {R"({"input_ids": "1 2"})", R"("input_ids" must be a list)"},
      {R"({"input_ids": []})", R"("input_ids" is empty)"},
      {R"({"input_ids": [1, 2, 3, 4, 5]})", R"("input_ids" has 5 tokens, more than data.seq_len)"},
      {R"({"input_ids": [1, 2], "labels": [1]})", R"("labels" has 1 items but "input_ids" has 2)"},
      {R"({"text": 5})", R"("text" must be a string, but is 5)"},
      {R"({"prompt": "a"})", R"(the record has no "completion"; its fields are ["prompt"])"},
      {R"({"prompt": null, "completion": "a"})", R"("prompt" is null)"},
      {R"({"question": "a"})", R"(the record has no "text")"},
      {R"({"messages": [{"role": "user"}]})", "message 1 needs"},
      {R"({"messages": [{"role": "user", "content": "a"}]})", "no message has the role"},
      {R"({"messages": [{"role": "assistant", "content": "a"}]})", "messages need a chat template"},
      {"{\"messages\": " + std::string(100000, '[') + std::string(100000, ']') + "}",
       "the record is nested over 128 deep"},
      // NOLINTNEXTLINE(bugprone-string-constructor): the depth must be refused before it is parsed
      {R"({"text": "a", "notes": )" + std::string(30'000'000, '['), "the record is nested over"},
      {R"({"input_ids": [1, 2], "attention_mask": [1]})", R"("attention_mask" must be a list)"},
      {R"({"input_ids": [1, 2], "loss_mask": [1, 0.5]})", R"("loss_mask" must hold only 0 and 1)"},
      {R"({"text": "ab", "completion_mask": [0, 1]})", R"("completion_mask" masks tokens)"},
      {R"({"text": "a", "weight": 2})", R"("weight" is not 1)"},
      {R"({"text": "a", "images": ["a.png"]})", R"("images" is not text)"},
      {R"({"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]})", R"("position_ids" packs)"},
      {R"({"prompt": "a", "completion": "b", "input": "c"})", R"("input" would be left out)"},
      {R"({"prompt": "a", "completion": "b", "label": false})", R"("label" marks)"},
      {R"({"messages": [{"role": "assistant", "content": "a"}], "label": 0})", R"("label" marks)"},
      {R"({"prompt": "a", "completion": "b", "tools": [{}]})", R"("tools" goes to a chat)"},
      {R"({"prompt": "a", "completion": "b", "system_prompt": "c"})", R"("system_prompt" would)"},
      {R"({"messages": [{"role": "assistant", "content": "a", "trainable": false}]})",
       R"("trainable" of message 1 is not read)"},
      {R"({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]})",
       R"("weight" of message 1 is 0.5)"},
      {R"({"messages": [{"role": "assistant", "content": "a", "masked": true}]})",
       R"("masked" of message 1 is not read)"},
  };
  for (const auto& [record, words] : cases) {
    CHECK_SAYS(refused("bad.jsonl", first + "\r\n\r\n" + record), "bad.jsonl:3: " + words);
  }
  CHECK_SAYS(refused("bad.jsonl", std::string(70000, '\n') + "?"), "bad.jsonl:70001: ");
  CHECK_SAYS(refused("bad.jsonl", ""), "bad.jsonl: is empty");
  CHECK_SAYS(refused("bad.jsonl", "[]\n"), "bad.jsonl: is empty");
  CHECK_SAYS(refused("bad.jsonl", std::string("\xFF\xFE{\0", 4)), "UTF-16");
  for (const auto& left : std::filesystem::directory_iterator(scratch.path() / "cache")) {
    CHECK(left.path().extension() == ".checked");
  }
  CHECK_SAYS(refused("bad.jsonl", R"({"input_ids": [1, 2], "labels": [1, -100]})"),
             "no sample has a scored token");
}

TEST_CASE_FIXTURE(DataFixture, "the cache is shared, checked, and needed on every rank") {
  use("a.jsonl", first + "\n" + second);
  {
    std::vector<std::jthread> jobs(4);
    for (auto& job : jobs) {
      job = std::jthread([&] { prepare_data(topology, DataUse::Train, model, {}, {}); });
    }
  }
  const std::vector<std::filesystem::path> entries(
      std::filesystem::directory_iterator(scratch.path() / "cache"), {});
  REQUIRE(entries.size() == 1);

  resize_file(entries[0], file_size(entries[0]) - 8);
  CHECK(ids_of(epoch(), "tokens") == Ids{1, 2, 3, 4, 5, 6, 7});

  const std::string prepared = prepare();
  remove(entries[0]);
  CHECK_SAYS(refusal([&] { const Batches batches(topology, DataUse::Train, model, prepared); }),
             "the cache must be on a shared file system");

  prepare();
  model.vocab_size = 8;
  CHECK_SAYS(refusal([&] { prepare(); }), "a.jsonl:2: token 9");

  const Variable unwritable("ACTORPP_CACHE", scratch.write("a-file", ""));
  CHECK_SAYS(refusal([&] { prepare(); }), "set ACTORPP_CACHE");
}

}  // namespace
}  // namespace actorpp::testing
