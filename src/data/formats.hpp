#pragma once

#include <filesystem>

#include "actorpp/events.hpp"
#include "data/data_file.hpp"
#include "data/part.hpp"
#include "data/record.hpp"
#include "data/tokenizer.hpp"
#include "store/files.hpp"

// Each of these checks a whole file and makes it ready to train on, or throws InputError.
namespace actorpp::data {

Part prepare_text(DataFile& file, const SampleRules& rules, Tokenizer& tokenizer,
                  const Notify& notify);

/// It adds the file's to `summary`.
Part prepare_records(DataFile& file, const SampleRules& rules, Tokenizer& tokenizer,
                     const Notify& notify, Summary& summary);

/// `prefix` is the two files' path without .bin and .idx.
Part prepare_megatron(const std::filesystem::path& prefix, int64_t vocab_size);

/// The .bin or .idx of a Megatron prefix, in whichever letter case exists.
std::filesystem::path megatron_file(const std::filesystem::path& prefix, const char* lower,
                                    const char* upper);

}  // namespace actorpp::data
