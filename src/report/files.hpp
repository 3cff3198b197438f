#pragma once

// What the report keeps in a run's folder.
namespace actorpp::report {

inline constexpr const char* metrics_file = "metrics.jsonl";
inline constexpr const char* profile_file = "profile.json";
inline constexpr const char* operators_file = "operators.json";
inline constexpr const char* page_file = "report.html";
inline constexpr const char* trace_file = "trace.json";
inline constexpr const char* tensorboard_folder = "tensorboard";

// Text by which a file of ours is told from another program's.
inline constexpr const char* page_signature = " · actorpp</title>";
inline constexpr const char* trace_signature = R"({"displayTimeUnit":"ms","traceEvents":[)";
inline constexpr const char* operators_signature = R"("profiled_steps": [)";
inline constexpr const char* events_extension = ".actorpp";

}  // namespace actorpp::report
