#pragma once

namespace actorpp::ops {

/// Makes CPU tensors reuse freed memory, so that a steady step has no page fault. It holds for the
/// whole process: the program calls it once, before it makes tensors or threads.
void use_pooled_cpu_allocator();

}  // namespace actorpp::ops
