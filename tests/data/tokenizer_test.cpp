#include "data/hub.hpp"
#include "tests/data/fixture.hpp"
#include "tests/support/tensor_test.hpp"

namespace actorpp::testing {
namespace {

/// A model folder whose tokenizer knows the words a, b and c, as 1, 2 and 3.
struct Words : DataFixture {
  Words() {
    scratch.write("model/tokenizer.json", R"({
      "version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"},
      "model": {"type": "WordLevel", "unk_token": "</s>",
                "vocab": {"</s>": 0, "a": 1, "b": 2, "c": 3}}})");
    scratch.write("model/tokenizer_config.json",
                  R"({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"})");
    topology.model.source = scratch.path() / "model";
    model.family = "llama";
  }
};

TEST_CASE_FIXTURE(Words, "a tokenizer runs once for the same content") {
  topology.data.train = {
      scratch.write("a.jsonl", R"({"prompt": "a b", "completion": " c"} {"input_ids": [9, 9]}
                                  {"text": "c c b b a"})"),
      scratch.write("a.txt", "b a\r\nc a b")};
  const Ids tokens = {1, 2, 3, 0, 9, 9, 3, 3, 2, 2, 2, 1, 3, 1};
  CHECK(ids_of(epoch(), "tokens") == tokens);
  CHECK(ids_of(open().microbatch({0, 1}), "targets") == Ids{-100, 3, 0, -100});

  const Variable no_python("ACTORPP_PYTHON", scratch.path() / "absent");
  topology.data.train[1] = scratch.write("moved.txt", "b a\r\nc a b");
  CHECK(ids_of(epoch(), "tokens") == tokens);
  CHECK_SAYS(notes, "1 of 3 samples are longer");

  scratch.write("model/chat_template.jinja", "changed");
  CHECK_SAYS(refusal([&] { prepare(); }), "cannot start");
}

TEST_CASE_FIXTURE(Words, "what the script refuses is reported by line") {
  CHECK_SAYS(refused("a.jsonl", R"({"text": "a"}
                                   {"messages": [{"role": "assistant", "content": "a"}]})"),
             "a.jsonl:2: the tokenizer has no chat template");
}

TEST_CASE_FIXTURE(Words, "a tokenizer larger than the vocabulary is refused") {
  model.vocab_size = 3;
  CHECK_SAYS(refused("a.txt", "a a a a"), "has 4 tokens, more than the model's vocabulary of 3");
}

TEST_CASE_FIXTURE(Words, "a Python that fails gives its cause, and has no launcher's variables") {
  const Variable rank("PMI_RANK", "3");
  const Variable script("ACTORPP_DATA_SCRIPT",
                        scratch.write("fails.py", "import os\nos.environ['PMI_RANK']\n"));
  CHECK_SAYS(refusal([&] { TextCodec({topology.model.source}).encode("a"); }),
             "ended early (KeyError: 'PMI_RANK')");
}

TEST_CASE_FIXTURE(Words, "a folder is used as it is") {
  CHECK(fetch_model(topology, Fetch::Everything, {}) == scratch.path() / "model");
  CHECK(fetch_tokenizer(topology, topology.model.source, {}) == scratch.path() / "model");
  CHECK(fetch_tokenizer(topology, scratch.path(), {}).empty());
  topology.data.tokenizer = scratch.path();
  CHECK_SAYS(refusal([&] { fetch_tokenizer(topology, {}, {}); }), "has no tokenizer.json");
  topology.model.source = scratch.path() / "absent";
  CHECK_SAYS(refusal([&] { fetch_model(topology, Fetch::Config, {}); }), "there is no folder");
}

}  // namespace
}  // namespace actorpp::testing
