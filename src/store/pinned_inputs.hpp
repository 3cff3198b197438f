#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>

namespace actorpp {

/// What a run fixes at its first start, beside its topology. Checkpoints and exports record it;
/// those that are older than it give the defaults.
struct PinnedInputs {
  int conversion = 1;             // the rules that turn records into tokens
  std::string template_date;      // a chat template's today, as YYYY-MM-DD
  std::string revision = "main";  // as it was given; the stored topology has its commit
  bool own_base = false;          // an adapter's base is not model.source as transformers loads it
  uint64_t tokenizer_identity = 0;  // under which conversion 1 cached its tokens
  uint64_t base_identity = 0;       // of model.source's folder, where the run goes back to it
  std::string source_dtype;         // as model.source's config names it
  bool nf4 = false;                 // an adapter was trained on a base that was rounded so
  std::string base_digest;  // of all its weights, where checkpoints or a reference depend on them

  bool recorded() const { return !template_date.empty(); }
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(PinnedInputs, conversion, template_date, revision,
                                                own_base, tokenizer_identity, base_identity,
                                                source_dtype, nf4, base_digest)

}  // namespace actorpp
